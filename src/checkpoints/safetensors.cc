#include "checkpoints/safetensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#include "atoll/error.h"

namespace libatoll::checkpoints {
namespace {

using nlohmann::json;

constexpr const char* kMetadata = "__metadata__";
constexpr std::size_t kMostAxes = 64;
constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 60;

struct Label {
  std::string_view name;
  std::uint64_t size;
};

// First those of DType, in its order.
constexpr auto kLabels = std::to_array<Label>({{"F16", 2},
                                               {"BF16", 2},
                                               {"F32", 4},
                                               {"F64", 8},
                                               {"I8", 1},
                                               {"U8", 1},
                                               {"I16", 2},
                                               {"I32", 4},
                                               {"I64", 8},
                                               {"BOOL", 1},
                                               {"U16", 2},
                                               {"U32", 4},
                                               {"U64", 8},
                                               {"C64", 8},
                                               {"F8_E4M3", 1},
                                               {"F8_E5M2", 1}});

}  // namespace

std::string label_of(DType dtype) {
  return std::string(kLabels.at(static_cast<std::size_t>(dtype)).name);
}

std::optional<DType> dtype_labelled(std::string_view label) {
  const auto index = std::ranges::find(kLabels, label, &Label::name) - kLabels.begin();
  if (index > static_cast<int>(DType::boolean)) return std::nullopt;
  return static_cast<DType>(index);
}

std::optional<std::uint64_t> bytes_of(std::string_view label, const Shape& shape) {
  const auto* found = std::ranges::find(kLabels, label, &Label::name);
  if (found == kLabels.end() || shape.size() > kMostAxes) return std::nullopt;
  std::uint64_t bytes = found->size;
  for (const std::int64_t length : shape) {
    if (length < 0 || __builtin_mul_overflow(bytes, length, &bytes) || bytes > kMostBytes) {
      return std::nullopt;
    }
  }
  return bytes;
}

bool is_utf8(const std::string& text) {
  try {
    return !json(text).dump().empty();
  } catch (const json::exception&) {
    return false;
  }
}

std::vector<std::string> Header::lay_out() {
  std::vector<std::string> order;
  for (auto& [name, array] : arrays) {
    const auto bytes = bytes_of(array.dtype, array.shape);
    if (!bytes || name == kMetadata) {
      throw std::invalid_argument(fmt::format("safetensors cannot hold {}, which is {} of shape {}",
                                              name, array.dtype, to_string(array.shape)));
    }
    array.bytes = *bytes;
    order.push_back(name);
  }
  std::ranges::sort(order, {}, [this](const std::string& name) {
    return std::pair{~*bytes_of(arrays.at(name).dtype, {}), std::string_view(name)};
  });
  std::uint64_t end = 0;
  for (const std::string& name : order) {
    Array& array = arrays.at(name);
    array.offset = std::exchange(end, end + array.bytes);
  }
  return order;
}

std::uint64_t Header::data_bytes() const {
  std::uint64_t bytes = 0;
  for (const auto& [name, array] : arrays) bytes += array.bytes;
  return bytes;
}

std::string Header::encode() const {
  std::string text(sizeof(std::uint64_t), '\0');
  text += fmt::format(R"({{"{}":{})", kMetadata, json(metadata).dump());
  for (const auto& [name, array] : arrays) {
    text += fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                        json(name).dump(), array.dtype, json(array.shape).dump(), array.offset,
                        array.offset + array.bytes);
  }
  text += '}';
  text.append(-text.size() % sizeof(std::uint64_t), ' ');
  const std::uint64_t length = text.size() - sizeof(length);
  if (length > kMaxHeaderBytes) throw Error("there are more tensors than safetensors can list");
  std::memcpy(text.data(), &length, sizeof(length));
  return text;
}

// Nothing here copies or prints a JSON value, which would recurse as deep as the file nests.
Header Header::decode(std::string_view text, std::uint64_t data_bytes) {
  Header header;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  try {
    const json root = json::parse(text);
    for (const auto& [name, entry] : root.get_ref<const json::object_t&>()) {
      if (name == kMetadata) {
        entry.get_to(header.metadata);
        continue;
      }
      const json& offsets = entry.at("data_offsets");
      const auto [begin, end] = ranges.emplace_back(offsets.at(0).get<std::uint64_t>(),
                                                    offsets.at(1).get<std::uint64_t>());
      Array array{entry.at("dtype").get<std::string>(), entry.at("shape").get<Shape>(), begin,
                  end - begin};
      if (end < begin || bytes_of(array.dtype, array.shape) != array.bytes) {
        throw Error("an array's size does not fit its shape");
      }
      header.arrays.emplace(name, std::move(array));
    }
  } catch (const json::exception& error) {
    throw Error(fmt::format("its header cannot be parsed (JSON error {})", error.id));
  }
  std::ranges::sort(ranges);
  std::uint64_t filled = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != std::exchange(filled, end)) throw Error("its arrays overlap, or leave a gap");
  }
  if (filled != data_bytes) {
    throw Error(fmt::format("it has {} bytes of data, and should have {}", data_bytes, filled));
  }
  return header;
}

}  // namespace libatoll::checkpoints
