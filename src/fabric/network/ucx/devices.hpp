#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "fabric/network/ucx/library.hpp"

// Which network devices UCX may use. By itself it would listen on every interface.
namespace tokenferry::fabric::ucx {

struct Interface {
  std::string name;
  bool loopback = false;
  bool has_host_address = false;  ///< Whether the host's name resolves to it.
};

/// The interface that the job uses, of those that are `up`: the first that Gloo's variable names,
/// or else that NCCL's matches, or else the one with the host's address, or else the loopback.
/// Throws an Error if a variable matches none.
Interface choose_interface(const std::vector<Interface>& up, std::string_view gloo,
                           std::string_view nccl);

/// The devices of RDMA transports in the text of `ucp_context_print_info`.
std::vector<std::string> rdma_devices_in(const std::string& info);

/// What UCX will use on this host.
struct Devices {
  std::string names;  ///< As in UCX_NET_DEVICES.
  bool rdma = false;
  bool loopback = false;  ///< Whether they reach only this network namespace.
};

Devices find_devices(const Library& ucp);

/// It opens no socket yet. Each UCX_ variable that is set overrules the setting of its name, except
/// UCX_NET_DEVICES, which `find_devices` reads, and UCX_TLS unless `for_gpu`.
std::shared_ptr<Context> open_context(const Library& ucp, const Devices& devices, bool for_gpu);

}  // namespace tokenferry::fabric::ucx
