#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "atoll/namespace.h"

namespace libatoll {

/// The values of these enumerations travel between peers: add to the end only.
enum class DType : std::uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  int8,
  uint8,
  int16,
  int32,
  int64,
  boolean
};
enum class Op : std::uint8_t { sum, mean, min, max, prod };
enum class Compression : std::uint8_t { none, fp16, bf16, int8, int4, topk };
enum class Algorithm : std::uint8_t {
  automatic,
  one_hop,
  direct,
  ring,
  halving,
  tree,
  two_level,
  native
};

std::size_t size_of(DType dtype);
constexpr bool is_floating(DType dtype) { return dtype <= DType::float64; }

std::string_view to_string(DType dtype);
std::string_view to_string(Op op);
std::string_view to_string(Compression compression);
std::string_view to_string(Algorithm algorithm);

/// These throw std::invalid_argument with the list of valid names.
Op parse_op(std::string_view name);
Compression parse_compression(std::string_view name);
Algorithm parse_algorithm(std::string_view name);

template <class T>
constexpr DType dtype_of() {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<U, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<U, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<U, std::uint8_t>) {
    return DType::uint8;
  } else {
    static_assert(std::is_integral_v<U> && std::is_signed_v<U>, "Atoll has no dtype for this type");
    return sizeof(U) == 1   ? DType::int8
           : sizeof(U) == 2 ? DType::int16
           : sizeof(U) == 4 ? DType::int32
                            : DType::int64;
  }
}

using Shape = std::vector<std::int64_t>;

/// As NumPy prints it: "(2, 3)", "(4,)" or "()".
std::string to_string(const Shape& shape);

namespace kernels {
class Elsewhere;
}

/// Where a tensor lives. Work on a GPU tensor is ordered on `stream`, a cudaStream_t.
struct Place {
  int gpu = -1;  ///< The CUDA device's index, or -1 for host memory.
  void* stream = nullptr;
  kernels::Elsewhere* elsewhere = nullptr;  ///< Atoll's own, for the tensors of an island.

  bool on_host() const { return gpu < 0 && elsewhere == nullptr; }
};

/// A dense row-major array that someone else owns.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::float32;
  Shape shape;
  Place place;

  TensorView() = default;
  TensorView(void* first, DType type, Shape dimensions, Place where = {})
      : data(first), dtype(type), shape(std::move(dimensions)), place(where) {}

  /// A one-dimensional view of host memory.
  template <class T, std::size_t N>
    requires(!std::is_const_v<T>)
  TensorView(std::span<T, N> values)
      : data(values.data()), dtype(dtype_of<T>()), shape{std::ssize(values)} {}

  std::size_t count() const;
  std::size_t bytes() const { return count() * size_of(dtype); }
};

}  // namespace libatoll
