#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <unistd.h>

#include <cstdint>

#include "atoll/call.h"

namespace libatoll::python {

namespace nb = nanobind;

/// Anything that DLPack or the buffer protocol describes. Arguments are marked noconvert, so that a
/// result never lands in a temporary copy.
using Array = nb::ndarray<nb::ro>;
/// A cudaStream_t, or 0.
using Stream = std::uintptr_t;

/// Python before 3.14 ends a daemon thread that asks for the GIL during exit, by unwinding it,
/// which would abort the process from within a binding. Such a thread sleeps through the exit
/// instead.
template <class Take>
auto take_gil(Take take) noexcept {
  try {
    return take();
  } catch (const abi::__forced_unwind&) {
    while (true) ::pause();
  }
}

/// Lets go of the GIL for as long as it lives.
class WithoutGil {
 public:
  WithoutGil() = default;
  ~WithoutGil() {
    take_gil([this] { PyEval_RestoreThread(state_); });
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};
using Unlocked = nb::call_guard<WithoutGil>;

/// Throws for a dtype, device or layout that the core does not take.
TensorView view_of(const Array& array, Stream stream);
std::vector<TensorView> views_of(const nb::list& arrays, Stream stream);
/// Readies an array for a result. Filling a large new one in small pages takes longer than a
/// collective does.
void* destination(const TensorView& view);
/// `allocate` takes each array's dtype and shape, the form and the rows, and gives the arrays and
/// their stream. The caller keeps it and them alive.
std::function<void(const Arrival&)> allocator(nb::handle allocate);

/// Runs Python's signal handlers, and throws what they raise.
void check_signals();

void bind_group(nb::module_& module);
void bind_island(nb::module_& module);
void bind_robust(nb::module_& module);
void bind_recycling(nb::module_& module);
void bind_runs(nb::module_& module);
void bind_window(nb::module_& module);
void bind_topology(nb::module_& module);

}  // namespace libatoll::python
