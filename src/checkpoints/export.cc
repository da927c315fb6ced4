#include "checkpoints/export.h"

#include <fmt/core.h>

#include "checkpoints/folder.h"
#include "kernels/convert.h"

namespace libatoll::checkpoints {
namespace {

void append_cooked(Reader& reader, const Recipe& recipe, net::Files::Output& output) {
  const TensorView source = reader.describe(recipe.source);
  const DType cast = dtype_labelled(recipe.cast).value_or(source.dtype);
  if (bytes_of(recipe.dtype, recipe.shape) != bytes_of(recipe.cast, source.shape) ||
      label_of(cast) != recipe.cast ||
      (cast != source.dtype && !(source.dtype == DType::float32 && is_floating(cast)))) {
    reader.fail(recipe.source + " is not what the manifest says");
  }
  const auto values = reader.read(recipe.source);
  if (cast == source.dtype) return output.append(values);
  std::vector<std::byte> converted(source.count() * size_of(cast));
  kernels::convert(source.dtype, values.data(), cast, converted.data(), source.count());
  output.append(converted);
}

void write_model(const Folder& folder, Reader& shared, Draft& draft) {
  const Manifest& manifest = shared.manifest();
  if (manifest.strategy.empty()) {
    throw Error(fmt::format("{} is only a part of a checkpoint; name its folder", shared.path()));
  }
  shared.verify();
  // Hugging Face's loaders look for `format`.
  Header header{.metadata = {{"format", "pt"},
                             {"run", manifest.at.run},
                             {"round", std::to_string(manifest.at.round)},
                             {"step", std::to_string(manifest.at.step)}}};
  std::map<std::string, const Recipe*> recipes;
  for (const Recipe& recipe : manifest.exported) {
    header.arrays[recipe.name] = {recipe.dtype, recipe.shape};
    recipes[recipe.name] = &recipe;
  }
  const std::vector<std::string> order = header.lay_out();
  const std::string encoded = header.encode();
  draft.output().append(std::as_bytes(std::span{encoded}));

  std::optional<Reader> frozen;
  for (const std::string& name : order) {
    const Recipe& recipe = *recipes.at(name);
    if (!shared.has(recipe.source) && !frozen) frozen = folder.open_frozen(shared);
    append_cooked(shared.has(recipe.source) ? shared : *frozen, recipe, draft.output());
  }
  draft.publish();
}

}  // namespace

coordinator::Standing export_model(const std::shared_ptr<net::Files>& files,
                                   const std::string& checkpoint, const std::string& out,
                                   const std::string& token) {
  if (Folder::is_own_name(split_path(out).second)) {
    throw Error(fmt::format("{} is the name of a checkpoint; choose another for the model", out));
  }
  const bool whole_folder = files->list(checkpoint).has_value();
  Folder folder(files, whole_folder ? checkpoint : split_path(checkpoint).first);
  coordinator::Standing at;
  const auto use = [&](Reader& shared) {
    Draft draft(*files, out, token);
    write_model(folder, shared, draft);
    at = shared.manifest().at;
  };

  if (whole_folder) {
    if (!folder.use_newest({}, {}, use)) throw Error(checkpoint + " holds no checkpoint");
  } else {
    if (!files->inspect(checkpoint)) throw Error("there is no file or folder " + checkpoint);
    Reader shared(*files, checkpoint);
    use(shared);
  }
  return at;
}

}  // namespace libatoll::checkpoints
