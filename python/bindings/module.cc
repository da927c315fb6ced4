#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "atoll/error.h"
#include "bindings.h"

namespace libatoll::python {
namespace {

void raise(const char* type, const Error& error, const std::vector<std::string>* peers = nullptr) {
  const std::string text = error.what();
  const auto message = nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
  const nb::object kind = nb::module_::import_("atoll.errors").attr(type);
  const nb::object instance = peers != nullptr ? kind(message, *peers) : kind(message);
  PyErr_SetObject(kind.ptr(), instance.ptr());
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PeerLost& error) {
    raise("PeerLost", error, &error.peers());
  } catch (const Mismatch& error) {
    raise("Mismatch", error);
  } catch (const Refused& error) {
    raise("Refused", error);
  } catch (const Timeout& error) {
    raise("Timeout", error);
  } catch (const Error& error) {
    raise("Error", error);
  }
}

}  // namespace
}  // namespace libatoll::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  // A daemon thread or a forked child may rightly hold a group when the interpreter ends.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(libatoll::python::translate);
  libatoll::python::bind_topology(module);
  libatoll::python::bind_group(module);
  libatoll::python::bind_island(module);
  libatoll::python::bind_robust(module);
  libatoll::python::bind_runs(module);
  libatoll::python::bind_recycling(module);
  libatoll::python::bind_window(module);
}
