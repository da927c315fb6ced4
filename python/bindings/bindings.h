#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>

#include "atoll/tensor.h"

namespace libatoll::python {

namespace nb = nanobind;

/// Anything that DLPack or the buffer protocol describes. Arguments are marked noconvert, so that a
/// result never lands in a temporary copy.
using Array = nb::ndarray<nb::ro>;
/// A cudaStream_t, or 0.
using Stream = std::uintptr_t;

/// Throws for a dtype, device or layout that the core does not take.
TensorView view_of(const Array& array, Stream stream);

void bind_group(nb::module_& module);
void bind_diloco(nb::module_& module);

}  // namespace libatoll::python
