#include <nanobind/stl/vector.h>

#include "areas.hpp"
#include "device/backend.hpp"
#include "tokenferry/errors.hpp"
#include "torch.hpp"

namespace tokenferry::python {
namespace {

template <class... Details>
void raise(const char* type_name, const Error& error, const Details&... details) {
  const nb::object type = nb::module_::import_("tokenferry.errors").attr(type_name);
  // A path in the message need not be UTF-8.
  const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
  PyErr_SetObject(type.ptr(), type(message, details...).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    raise("InvalidArgument", error);
  } catch (const PeerLost& error) {
    raise("PeerLost", error, error.ranks());
  } catch (const IntegrityError& error) {
    raise("IntegrityError", error, error.pages(), error.group_pages());
  } catch (const AccessDenied& error) {
    raise("AccessDenied", error);
  } catch (const Error& error) {
    raise("Error", error);
  }
}

}  // namespace
}  // namespace tokenferry::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  namespace python = tokenferry::python;
  // Objects that a program still holds at exit are no fault of its own.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(python::translate);
  python::empty_cache_when_out_of_memory();
  module.def("release_cached_memory", tokenferry::device::release_cached_memory, python::kNoGil,
             "What a GPU that is out of memory does before it tries again.");
  python::bind_credentials(module);
  python::bind_experts(module);
  python::bind_router(module);
  python::bind_remote(module);
  python::bind_cache_server(module);
  python::bind_device_requests(module);
  python::bind_keys(module);
  python::bind_kv(module);
  python::bind_observe(module);
  python::bind_plan(module);
  python::bind_replay(module);
  python::bind_system(module);
}
