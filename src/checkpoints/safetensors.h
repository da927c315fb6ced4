#pragma once

// A safetensors file is the length of its header in 8 bytes, the header in JSON, and the arrays.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "atoll/tensor.h"

namespace libatoll::checkpoints {

/// The format's own limit.
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;

struct Array {
  std::string dtype;  ///< As safetensors names it.
  Shape shape;
  std::uint64_t offset = 0;  ///< From the end of the header.
  std::uint64_t bytes = 0;
};

struct Header {
  std::map<std::string, std::string> metadata;
  std::map<std::string, Array> arrays;

  /// Gives the arrays their sizes and offsets, each aligned, and returns their names in that order.
  /// Throws std::invalid_argument.
  std::vector<std::string> lay_out();
  std::uint64_t data_bytes() const;

  /// With its length in front. The metadata comes first, in the order of its keys.
  std::string encode() const;
  /// Takes the JSON alone. Throws Error unless the arrays fill `data_bytes` exactly.
  static Header decode(std::string_view text, std::uint64_t data_bytes);
};

std::string label_of(DType dtype);
std::optional<DType> dtype_labelled(std::string_view label);
/// Nothing for a dtype or shape that cannot be.
std::optional<std::uint64_t> bytes_of(std::string_view label, const Shape& shape);
/// Whether JSON can hold it.
bool is_utf8(const std::string& text);

}  // namespace libatoll::checkpoints
