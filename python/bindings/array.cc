#include <stdexcept>

#include "bindings.h"

namespace libatoll::python {
namespace {

DType dtype_from(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  struct Known {
    Code code;
    DType dtype;
  };
  static constexpr Known kKnown[] = {{Code::Float, DType::float32}, {Code::Float, DType::float64},
                                     {Code::Float, DType::float16}, {Code::Bfloat, DType::bfloat16},
                                     {Code::Int, DType::int64},     {Code::Int, DType::int32},
                                     {Code::Int, DType::int16},     {Code::Int, DType::int8},
                                     {Code::UInt, DType::uint8},    {Code::Bool, DType::boolean}};
  for (const auto [code, dtype] : kKnown) {
    if (static_cast<Code>(type.code) == code && type.bits == 8 * size_of(dtype)) return dtype;
  }
  throw nb::type_error("Atoll does not take this dtype");
}

}  // namespace

TensorView view_of(const Array& array, Stream stream) {
  TensorView view{const_cast<void*>(array.data()), dtype_from(array.dtype()),
                  Shape(array.shape_ptr(), array.shape_ptr() + array.ndim())};
  if (array.device_type() == nb::device::cuda::value) {
    view.place = {array.device_id(),
                  reinterpret_cast<void*>(stream)};  // NOLINT(performance-no-int-to-ptr)
  } else if (array.device_type() != nb::device::cpu::value &&
             array.device_type() != nb::device::cuda_host::value) {
    throw nb::type_error("Atoll takes arrays on the CPU or on a CUDA device");
  }

  std::int64_t dense = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0 && array.size() > 0; dense *= view.shape[axis]) {
    if (view.shape[axis] > 1 && array.stride(axis) != dense) {
      throw std::invalid_argument("the array is not contiguous");
    }
  }
  return view;
}

}  // namespace libatoll::python
