#include "checkpoints/file.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "kernels/device.h"

namespace libatoll::checkpoints {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Recipe, name, source, cast, dtype, shape)

namespace {

using nlohmann::json;

constexpr const char* kFormat = "1";
// Every format's header starts with this, and then the checksum of all that follows it. The header
// holds each array's.
constexpr std::string_view kOpening = R"({"__metadata__":{"atoll_checksum":")";
constexpr std::size_t kDigits = 16;
constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);

constexpr std::size_t kPageBytes = 4 << 10;
constexpr std::size_t kStretchBytes = 8 << 20;

std::string checksum_of(std::span<const std::byte> bytes) {
  return fmt::format("{:016x}", hash(bytes));
}

std::string checksum_of_header(std::string_view text) {
  return checksum_of(std::as_bytes(std::span{text.substr(kOpening.size() + kDigits)}));
}

std::string encode(const Manifest& m) {
  return json{{"run", m.at.run},
              {"generation", m.at.generation},
              {"round", m.at.round},
              {"step", m.at.step},
              {"cursor", m.at.cursor},
              {"strategy", m.strategy},
              {"model", json::array_t(m.model.begin(), m.model.end())},
              {"exported", m.exported},
              {"frozen", m.frozen},
              {"fingerprint", m.fingerprint}}
      .dump();
}

Manifest decode_manifest(const std::string& text) {
  const json object = json::parse(text);
  Manifest m;
  object.at("run").get_to(m.at.run);
  object.at("generation").get_to(m.at.generation);
  object.at("round").get_to(m.at.round);
  object.at("step").get_to(m.at.step);
  object.at("cursor").get_to(m.at.cursor);
  object.at("strategy").get_to(m.strategy);
  object.at("model").get_to(m.model);
  object.at("exported").get_to(m.exported);
  object.at("frozen").get_to(m.frozen);
  object.at("fingerprint").get_to(m.fingerprint);
  return m;
}

}  // namespace

void Snapshot::add(const std::string& name, DType dtype, Shape shape, Fill fill) {
  header_.arrays[name] = {label_of(dtype), std::move(shape)};
  fills_[name] = std::move(fill);
}

void Snapshot::add(const std::string& name, const TensorView& view) {
  add(name, view.dtype, view.shape, [data = view.data, place = view.place](auto to) {
    kernels::copy(place, to.data(), static_cast<const std::byte*>(data), to.size());
  });
}

void Snapshot::borrow(const std::string& name, DType dtype, Shape shape, Fill fill) {
  header_.arrays[name] = {label_of(dtype), std::move(shape)};
  borrowed_[name] = std::move(fill);
}

std::span<const std::byte> Snapshot::bytes_of(const std::string& name,
                                              std::vector<std::byte>& room) const {
  const Array& array = header_.arrays.at(name);
  if (array.bytes == 0 || !borrowed_.contains(name))
    return {data_->data() + array.offset, array.bytes};
  room.resize(array.bytes);
  borrowed_.at(name)(room);
  return room;
}

void Snapshot::take(ThreadPool* pool) {
  header_.lay_out();
  const std::size_t bytes = header_.data_bytes();
  data_ = std::make_unique<kernels::cpu::Pages>(bytes);
  // Getting new pages takes longer than filling them, and needs no order.
  if (pool != nullptr && pool->size() > 1 && borrowed_.empty()) {
    pool->run(bytes / kStretchBytes, [this](std::size_t stretch) {
      std::byte* const first = data_->data() + stretch * kStretchBytes;
      for (std::size_t at = 0; at < kStretchBytes; at += kPageBytes) first[at] = {};
    });
  }
  for (const auto& [name, fill] : std::exchange(fills_, {})) {
    const Array& array = header_.arrays.at(name);
    if (array.bytes > 0) fill({data_->data() + array.offset, array.bytes});
  }
}

std::string Snapshot::seal() {
  std::map<std::string, std::string> checksums;
  std::vector<std::byte> room;
  for (const auto& [name, array] : header_.arrays)
    checksums[name] = checksum_of(bytes_of(name, room));
  header_.metadata = {{"atoll_checksum", std::string(kDigits, '0')},
                      {"atoll_checksums", json(checksums).dump()},
                      {"atoll_format", kFormat},
                      {"atoll_manifest", encode(manifest)}};
  encoded_ = header_.encode();
  std::string checksum = checksum_of_header(std::string_view{encoded_}.substr(kLengthBytes));
  encoded_.replace(kLengthBytes + kOpening.size(), kDigits, checksum);
  return checksum;
}

void Snapshot::write(net::Files::Output& output) const {
  output.append(std::as_bytes(std::span{encoded_}));
  if (borrowed_.empty()) return output.append({data_->data(), header_.data_bytes()});
  std::map<std::uint64_t, std::string> in_order;
  for (const auto& [name, array] : header_.arrays) {
    if (array.bytes > 0) in_order[array.offset] = name;
  }
  std::vector<std::byte> room;
  for (const auto& [offset, name] : in_order) output.append(bytes_of(name, room));
}

Reader::Reader(net::Files& files, std::string path) : path_(std::move(path)) {
  try {
    const std::string text = read_header(files);
    header_ = Header::decode(text, input_->size() - data_start_);
  } catch (const Error& error) {
    fail(error.what());
  }
  if (const std::string& format = header_.metadata["atoll_format"]; format != kFormat) {
    throw Error(
        fmt::format("{} has format {:.20}, and this version of Atoll reads format {}; upgrade",
                    path_, format, kFormat));
  }
  try {
    json::parse(header_.metadata["atoll_checksums"]).get_to(checksums_);
    manifest_ = decode_manifest(header_.metadata["atoll_manifest"]);
  } catch (const json::exception& error) {
    fail(fmt::format("its manifest cannot be parsed (JSON error {})", error.id));
  }
}

std::string Reader::read_header(net::Files& files) {
  input_ = files.open(path_);
  if (!input_) throw Error("it is missing");
  std::uint64_t length = 0;
  if (input_->size() >= kLengthBytes)
    input_->read(0, std::as_writable_bytes(std::span{&length, 1}));
  if (length < kOpening.size() + kDigits || length > kMaxHeaderBytes ||
      length > input_->size() - kLengthBytes) {
    throw Error("it has no whole header");
  }
  std::string text(length, '\0');
  input_->read(kLengthBytes, std::as_writable_bytes(std::span{text}));
  if (!text.starts_with(kOpening)) throw Error("its header is not that of a checkpoint");
  checksum_ = text.substr(kOpening.size(), kDigits);
  if (checksum_ != checksum_of_header(text)) throw Error("its header fails its checksum");
  data_start_ = kLengthBytes + length;
  return text;
}

void Reader::fail(std::string_view why) const {
  throw Damaged(fmt::format("{} is damaged ({})", path_, why));
}

const Array& Reader::find(const std::string& name) const {
  const auto found = header_.arrays.find(name);
  if (found == header_.arrays.end()) fail("it lacks " + name);
  return found->second;
}

TensorView Reader::describe(const std::string& name) const {
  const Array& array = find(name);
  const std::optional<DType> dtype = dtype_labelled(array.dtype);
  if (!dtype) fail(name + " has an unknown dtype");
  return {nullptr, *dtype, array.shape};
}

void Reader::require(const std::string& name, DType dtype, const Shape& shape) const {
  const Array& array = find(name);
  if (array.dtype != label_of(dtype) || array.shape != shape) {
    fail(name + " has another dtype or shape than the manifest says");
  }
}

std::span<const std::byte> Reader::read(const std::string& name) {
  const Array& array = find(name);
  if (buffer_.size() < array.bytes) {
    buffer_ = std::vector<std::byte>();
    buffer_.resize(array.bytes);
  }
  const std::span bytes{buffer_.data(), array.bytes};
  try {
    input_->read(data_start_ + array.offset, bytes);
  } catch (const Error& error) {
    fail(error.what());
  }
  if (checksum_of(bytes) != checksums_[name]) fail(name + " fails its checksum");
  return bytes;
}

// A constant is not written, so it may be in read-only memory.
void Reader::read_into(const std::string& name, const TensorView& view) {
  require(name, view.dtype, view.shape);
  const auto bytes = read(name);
  if (bytes.empty()) return;
  if (view.place.on_host() && std::memcmp(view.data, bytes.data(), bytes.size()) == 0) return;
  kernels::copy(view.place, static_cast<std::byte*>(view.data), bytes.data(), bytes.size());
}

void Reader::verify() {
  for (const auto& [name, array] : header_.arrays) read(name);
}

}  // namespace libatoll::checkpoints
