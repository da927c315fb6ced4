#include "atoll/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <stdexcept>

namespace libatoll {
namespace {

using Name = std::string_view;
constexpr auto kDTypes = std::to_array<Name>({"float16", "bfloat16", "float32", "float64", "int8",
                                              "uint8", "int16", "int32", "int64", "bool"});
constexpr auto kSizes = std::to_array<std::size_t>({2, 2, 4, 8, 1, 1, 2, 4, 8, 1});
constexpr auto kOps = std::to_array<Name>({"sum", "mean", "min", "max", "prod"});
constexpr auto kCompressions =
    std::to_array<Name>({"none", "fp16", "bf16", "int8", "int4", "topk"});
constexpr auto kAlgorithms = std::to_array<Name>(
    {"auto", "one-hop", "direct", "ring", "halving", "tree", "two-level", "native"});

// The value may come from another peer, so it may be out of range.
template <class Enum>
Name name_of(std::span<const Name> names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "unknown";
}

template <class Enum>
Enum parse(std::span<const Name> names, Name what, Name name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    throw std::invalid_argument(
        fmt::format("unknown {} {:?}; choose from {}", what, name, fmt::join(names, ", ")));
  }
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::size_t size_of(DType dtype) { return kSizes.at(static_cast<std::size_t>(dtype)); }

std::string_view to_string(DType dtype) { return name_of(kDTypes, dtype); }
std::string_view to_string(Op op) { return name_of(kOps, op); }
std::string_view to_string(Compression compression) { return name_of(kCompressions, compression); }
std::string_view to_string(Algorithm algorithm) { return name_of(kAlgorithms, algorithm); }

Op parse_op(std::string_view name) { return parse<Op>(kOps, "op", name); }

Compression parse_compression(std::string_view name) {
  return parse<Compression>(kCompressions, "compression", name);
}

Algorithm parse_algorithm(std::string_view name) {
  return parse<Algorithm>(kAlgorithms, "algorithm", name);
}

std::string to_string(const Shape& shape) {
  return fmt::format("({}{})", fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
}

std::size_t TensorView::count() const {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>{});
}

}  // namespace libatoll
