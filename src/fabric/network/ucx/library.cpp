#include "fabric/network/ucx/library.hpp"

#include <dlfcn.h>

#include <array>
#include <csignal>
#include <mutex>

#include "core/check.hpp"

namespace tokenferry::fabric::ucx {
namespace {

constexpr const char* kSoname = "libucp.so.0";

/// As it loads, UCX takes over these signals to print backtraces. SIGHUP would no longer end a
/// rank.
void* open_keeping_signals(const char* name) {
  constexpr std::array kSignals{SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> before{};
  for (std::size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &before[i]);
  void* handle = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  for (std::size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &before[i], nullptr);
  return handle;
}

Library bind_functions(void* handle) {
  Library ucp{};
  const auto bind = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    if (function == nullptr) throw Error(concat("this UCX lacks ", name));
  };
  bind(ucp.get_version, "ucp_get_version");
  Dl_info file{};
  if (dladdr(reinterpret_cast<void*>(ucp.get_version), &file) != 0) ucp.path = file.dli_fname;
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  ucp.get_version(&major, &minor, &release);
  ucp.version = concat(major, ".", minor, ".", release);
  if (major != kMajorVersion || minor < kOldestMinorVersion) {
    throw Error(concat("UCX must be ", kMajorVersion, ".", kOldestMinorVersion, " or later, but ",
                       ucp.path, " is ", ucp.version));
  }
  bind(ucp.status_string, "ucs_status_string");
  bind(ucp.config_read, "ucp_config_read");
  bind(ucp.config_modify, "ucp_config_modify");
  bind(ucp.config_release, "ucp_config_release");
  bind(ucp.init_version, "ucp_init_version");
  bind(ucp.cleanup, "ucp_cleanup");
  bind(ucp.context_query, "ucp_context_query");
  bind(ucp.context_print_info, "ucp_context_print_info");
  bind(ucp.worker_create, "ucp_worker_create");
  bind(ucp.worker_destroy, "ucp_worker_destroy");
  bind(ucp.worker_get_address, "ucp_worker_get_address");
  bind(ucp.worker_release_address, "ucp_worker_release_address");
  bind(ucp.worker_progress, "ucp_worker_progress");
  bind(ucp.worker_get_efd, "ucp_worker_get_efd");
  bind(ucp.worker_arm, "ucp_worker_arm");
  bind(ucp.ep_create, "ucp_ep_create");
  bind(ucp.ep_close_nbx, "ucp_ep_close_nbx");
  bind(ucp.tag_send_nbx, "ucp_tag_send_nbx");
  bind(ucp.tag_send_sync_nbx, "ucp_tag_send_sync_nbx");
  bind(ucp.tag_recv_nbx, "ucp_tag_recv_nbx");
  bind(ucp.tag_probe_nb, "ucp_tag_probe_nb");
  bind(ucp.tag_msg_recv_nbx, "ucp_tag_msg_recv_nbx");
  bind(ucp.tag_recv_request_test, "ucp_tag_recv_request_test");
  bind(ucp.request_check_status, "ucp_request_check_status");
  bind(ucp.request_cancel, "ucp_request_cancel");
  bind(ucp.request_free, "ucp_request_free");
  return ucp;
}

}  // namespace

void Library::check(Status status, const char* call) const {
  if (status != Status::ok) throw Error(concat(call, " failed: ", status_string(status)));
}

const Library& load(const std::string& preferred) {
  static std::mutex mutex;
  static const Library* loaded = nullptr;  // Not freed at exit: a group may close later.
  const std::scoped_lock lock(mutex);
  if (loaded != nullptr) return *loaded;
  // A second copy would bind to the first one's libucs and libuct, whatever their version.
  void* handle = dlopen(kSoname, RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr)
    handle = open_keeping_signals(preferred.empty() ? kSoname : preferred.c_str());
  if (handle == nullptr) throw Error(dlerror());  // NOLINT(concurrency-mt-unsafe): glibc's is safe.
  loaded = new Library(bind_functions(handle));
  return *loaded;
}

}  // namespace tokenferry::fabric::ucx
