#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <stdexcept>

#include "atoll/error.h"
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

std::string describe(const TensorView& view) {
  return std::string(to_string(view.dtype)) + " of shape " + to_string(view.shape);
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

void* destination(const TensorView& view) {
  constexpr std::size_t kHugePage = 2 << 20;
  void* start = view.data;
  std::size_t bytes = view.bytes();
  if (view.place.on_host() && bytes >= 2 * kHugePage &&
      std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    ::madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return view.data;
}

std::vector<TensorView> views_of(const nb::list& arrays, Stream stream) {
  std::vector<TensorView> views;
  views.reserve(arrays.size());
  for (const nb::handle array : arrays)
    views.push_back(view_of(nb::cast<Array>(array, false), stream));
  return views;
}

std::function<void(const Arrival&)> allocator(nb::handle allocate) {
  return [allocate](const Arrival& arrival) {
    const auto lock = take_gil([] { return std::make_unique<nb::gil_scoped_acquire>(); });
    nb::list wanted;
    for (const TensorView& array : arrival.arrays) {
      wanted.append(nb::make_tuple(to_string(array.dtype), array.shape));
    }
    const nb::object made = allocate(wanted, nb::bytes(arrival.form.data(), arrival.form.size()),
                                     Shape(arrival.rows.begin(), arrival.rows.end()));
    const auto views = views_of(nb::cast<nb::list>(made[0]), nb::cast<Stream>(made[1]));
    for (std::size_t i = 0; i < arrival.arrays.size(); ++i) {
      TensorView& array = arrival.arrays[i];
      if (views.at(i).dtype != array.dtype || views[i].shape != array.shape) {
        throw Mismatch("the message has " + describe(array) + ", and out has " +
                       describe(views[i]));
      }
      array.data = destination(views[i]);
      array.place = views[i].place;
    }
  };
}

}  // namespace libatoll::python
