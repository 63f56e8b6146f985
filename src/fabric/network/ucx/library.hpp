#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>

// The part of UCX's stable ABI that the transport uses, declared here so that a build needs no UCX.
// UCX reads only the fields that a struct's mask names, so each struct ends with the last of those.
// tests/python/project/test_ucx_abi.py compares all of it with UCX's own headers.
namespace tokenferry::fabric::ucx {

struct Config;
struct Context;
struct Worker;
struct Endpoint;

enum class Status : std::int8_t { ok = 0, in_progress = 1, truncated = -9, last = -100 };

/// A call that may take time returns null if it is done, a status if it failed, or else a request.
inline Status status_of(const void* result) {
  const auto value = reinterpret_cast<std::intptr_t>(result);
  const bool is_status = value <= 0 && value >= static_cast<std::intptr_t>(Status::last);
  return is_status ? static_cast<Status>(value) : Status::in_progress;
}

inline constexpr std::uint64_t kFeatureTag = 1U << 0U;
inline constexpr std::uint64_t kFeatureWakeup = 1U << 4U;
inline constexpr std::uint64_t kCudaMemory = 1U << 1U;

struct ContextParams {
  std::uint64_t field_mask = 1U << 0U;
  std::uint64_t features = kFeatureTag | kFeatureWakeup;
};

struct ContextAttributes {
  std::uint64_t field_mask = 1U << 2U;
  std::size_t request_size = 0;
  int thread_mode = 0;
  std::uint64_t memory_types = 0;
};

struct WorkerParams {
  std::uint64_t field_mask = 1U << 0U;
  int thread_mode = 1;  ///< Any thread, but one at a time.
};

struct EndpointParams {
  std::uint64_t field_mask = 0b111;
  const void* address = nullptr;
  int err_mode = 1;  ///< Reports a peer's failure.
  void (*on_error)(void* argument, Endpoint*, Status) = nullptr;
  void* argument = nullptr;
};

struct RequestParams {
  std::uint32_t op_attr_mask = 0;
  std::uint32_t flags = 0;
};

/// For closing an endpoint without its peer's help.
inline constexpr RequestParams kForce{1U << 4U, 1U << 0U};
/// For a receive that returns a request even if it is done, since only that tells its length.
inline constexpr RequestParams kAlwaysRequest{1U << 16U, 0};

using Tag = std::uint64_t;

struct MessageInfo {
  Tag tag = 0;
  std::size_t bytes = 0;
};

/// UCX's functions, without the prefix `ucp_`.
struct Library {
  std::string path;
  std::string version;

  void (*get_version)(unsigned* major, unsigned* minor, unsigned* release);
  const char* (*status_string)(Status);
  Status (*config_read)(const char* prefix, const char* file, Config**);
  Status (*config_modify)(Config*, const char* name, const char* value);
  void (*config_release)(Config*);
  Status (*init_version)(unsigned major, unsigned minor, const ContextParams*, const Config*,
                         Context**);
  void (*cleanup)(Context*);
  Status (*context_query)(Context*, ContextAttributes*);
  void (*context_print_info)(Context*, std::FILE*);
  Status (*worker_create)(Context*, const WorkerParams*, Worker**);
  void (*worker_destroy)(Worker*);
  Status (*worker_get_address)(Worker*, void** address, std::size_t* bytes);
  void (*worker_release_address)(Worker*, void* address);
  unsigned (*worker_progress)(Worker*);
  Status (*worker_get_efd)(Worker*, int* descriptor);
  Status (*worker_arm)(Worker*);
  Status (*ep_create)(Worker*, const EndpointParams*, Endpoint**);
  void* (*ep_close_nbx)(Endpoint*, const RequestParams*);
  void* (*tag_send_nbx)(Endpoint*, const void*, std::size_t, Tag, const RequestParams*);
  void* (*tag_send_sync_nbx)(Endpoint*, const void*, std::size_t, Tag, const RequestParams*);
  void* (*tag_recv_nbx)(Worker*, void*, std::size_t, Tag, Tag mask, const RequestParams*);
  void* (*tag_probe_nb)(Worker*, Tag, Tag mask, int remove, MessageInfo*);
  void* (*tag_msg_recv_nbx)(Worker*, void*, std::size_t, void* message, const RequestParams*);
  Status (*tag_recv_request_test)(void* request, MessageInfo*);
  Status (*request_check_status)(void* request);
  void (*request_cancel)(Worker*, void* request);
  void (*request_free)(void* request);

  /// Throws an Error that names `call` unless it succeeded.
  void check(Status status, const char* call) const;
};

inline constexpr unsigned kMajorVersion = 1;
inline constexpr unsigned kOldestMinorVersion = 19;

/// The UCX that this process has loaded already, or else the one at `preferred` if that is not
/// empty, or else the dynamic loader's. It stays loaded. Throws an Error that says why there is
/// none.
const Library& load(const std::string& preferred);

}  // namespace tokenferry::fabric::ucx
