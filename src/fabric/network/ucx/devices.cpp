#include "fabric/network/ucx/devices.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <sstream>
#include <utility>

#include "core/check.hpp"
#include "core/environment.hpp"

namespace tokenferry::fabric::ucx {
namespace {

struct Setting {
  const char* name;
  std::string value;
  bool forced = false;  ///< Whether it overrules the UCX_ variable of its name.
};

std::vector<std::string> split_list(std::string_view list) {
  std::vector<std::string> items;
  std::istringstream text{std::string(list)};
  for (std::string item; std::getline(text, item, ',');) items.push_back(item);
  return items;
}

/// NCCL's list holds prefixes, or whole names after "=". A leading "^" negates it.
bool nccl_matches(std::string_view list, const Interface& interface) {
  const bool negated = list.starts_with('^');
  list.remove_prefix(negated ? 1 : 0);
  const bool whole = list.starts_with('=');
  list.remove_prefix(whole ? 1 : 0);
  const bool listed = std::ranges::any_of(split_list(list), [&](const std::string& item) {
    return whole ? interface.name == item : interface.name.starts_with(item);
  });
  return negated ? !listed && !interface.loopback : listed;
}

bool same_address(const sockaddr& one, const sockaddr& other) {
  if (one.sa_family != other.sa_family) return false;
  if (one.sa_family == AF_INET) {
    return reinterpret_cast<const sockaddr_in&>(one).sin_addr.s_addr ==
           reinterpret_cast<const sockaddr_in&>(other).sin_addr.s_addr;
  }
  return std::memcmp(&reinterpret_cast<const sockaddr_in6&>(one).sin6_addr,
                     &reinterpret_cast<const sockaddr_in6&>(other).sin6_addr,
                     sizeof(in6_addr)) == 0;
}

/// An entry for each address. Only `resolves` asks for the host's name, which may take a while.
std::vector<Interface> list_interfaces(bool resolves) {
  addrinfo* own = nullptr;
  std::array<char, HOST_NAME_MAX + 1> host{};
  if (resolves && gethostname(host.data(), HOST_NAME_MAX) == 0 &&
      getaddrinfo(host.data(), nullptr, nullptr, &own) != 0) {
    own = nullptr;
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> own_owner(own, freeaddrinfo);
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) fail_system(errno, "cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> all_owner(all, freeifaddrs);

  std::vector<Interface> up;
  for (const ifaddrs* one = all; one != nullptr; one = one->ifa_next) {
    const sockaddr* address = one->ifa_addr;
    if (address == nullptr || (one->ifa_flags & IFF_UP) == 0) continue;
    if (address->sa_family != AF_INET && address->sa_family != AF_INET6) continue;
    Interface& found =
        up.emplace_back(Interface{one->ifa_name, (one->ifa_flags & IFF_LOOPBACK) != 0});
    for (const addrinfo* name = own; name != nullptr; name = name->ai_next)
      found.has_host_address = found.has_host_address || same_address(*name->ai_addr, *address);
  }
  return up;
}

std::shared_ptr<Context> context_with(const Library& ucp, const std::vector<Setting>& settings) {
  Config* config = nullptr;
  ucp.check(ucp.config_read(nullptr, nullptr, &config), "ucp_config_read");
  const std::unique_ptr<Config, void (*)(Config*)> owner(config, ucp.config_release);
  for (const auto& [name, value, forced] : settings) {
    if (forced || environment::text(concat("UCX_", name).c_str()).empty())
      ucp.check(ucp.config_modify(config, name, value.c_str()), "ucp_config_modify");
  }
  const ContextParams params;
  Context* context = nullptr;
  ucp.check(ucp.init_version(kMajorVersion, kOldestMinorVersion, &params, config, &context),
            "ucp_init");
  return {context, ucp.cleanup};
}

/// Those that this UCX can drive: the one on PyPI can drive none.
std::vector<std::string> rdma_devices(const Library& ucp) {
  std::error_code absent;
  if (std::filesystem::is_empty("/sys/class/infiniband", absent) || absent) return {};
  const auto context = context_with(ucp, {});
  char* text = nullptr;
  std::size_t bytes = 0;
  std::FILE* stream = open_memstream(&text, &bytes);
  if (stream == nullptr) fail_system(errno, "cannot list UCX's devices");
  ucp.context_print_info(context.get(), stream);
  std::fclose(stream);
  const std::unique_ptr<char, decltype(&std::free)> owner(text, std::free);
  return rdma_devices_in({text, bytes});
}

}  // namespace

Interface choose_interface(const std::vector<Interface>& up, std::string_view gloo,
                           std::string_view nccl) {
  const auto first = [&](const auto& wanted, const std::string& otherwise) {
    const auto found = std::ranges::find_if(up, wanted);
    if (found == up.end()) throw Error(otherwise);
    return *found;
  };
  if (!gloo.empty()) {
    return first([&](const Interface& one) { return one.name == gloo.substr(0, gloo.find(',')); },
                 concat("GLOO_SOCKET_IFNAME must name an interface that is up, got ", gloo));
  }
  if (!nccl.empty()) {
    return first([&](const Interface& one) { return nccl_matches(nccl, one); },
                 concat("NCCL_SOCKET_IFNAME must match an interface that is up, got ", nccl));
  }
  const bool named = std::ranges::any_of(up, &Interface::has_host_address);
  return first(named ? &Interface::has_host_address : &Interface::loopback,
               "no interface has this host's address; set GLOO_SOCKET_IFNAME");
}

std::vector<std::string> rdma_devices_in(const std::string& info) {
  std::vector<std::string> devices;
  std::istringstream words(info);
  for (std::string word; words >> word;) {  // A resource reads "rc_mlx5/mlx5_0:1".
    const auto slash = word.find('/');
    const bool rdma =
        word.starts_with("rc_") || word.starts_with("dc_") || word.starts_with("srd/");
    if (!rdma || slash == std::string::npos) continue;
    std::string device = word.substr(slash + 1);
    if (std::ranges::find(devices, device) == devices.end()) devices.push_back(std::move(device));
  }
  return devices;
}

Devices find_devices(const Library& ucp) {
  const auto rdma = rdma_devices(ucp);
  Devices devices{environment::text("UCX_NET_DEVICES"), !rdma.empty(), false};
  if (devices.names == "all") devices.names.clear();  // UCX's default, which images often export.
  if (!devices.names.empty()) return devices;
  const std::string gloo = environment::text("GLOO_SOCKET_IFNAME");
  const std::string nccl = environment::text("NCCL_SOCKET_IFNAME");
  const Interface interface =
      choose_interface(list_interfaces(gloo.empty() && nccl.empty()), gloo, nccl);
  for (const std::string& device : rdma) devices.names += device + ",";
  devices.names += interface.name;
  devices.loopback = interface.loopback && rdma.empty();
  return devices;
}

std::shared_ptr<Context> open_context(const Library& ucp, const Devices& devices, bool for_gpu) {
  const Setting net_devices{"NET_DEVICES", devices.names, true};
  // A blocking connect to a filtered port would outlast any deadline.
  const Setting nonblocking{"TCP_CONN_NB", "y"};
  // Shared memory is left out: ranks that count as separate hosts must not meet in it. A link for
  // host memory never gets CUDA's transports, since a proxy thread must not call CUDA.
  if (devices.rdma) {
    // The registration cache registers each buffer once. Only a keepalive finds a dead RDMA peer.
    return context_with(ucp, {net_devices,
                              nonblocking,
                              {"TLS", for_gpu ? "^sm,cuda_ipc" : "^sm,cuda", !for_gpu},
                              {"KEEPALIVE_INTERVAL", "1s"}});
  }
  return context_with(ucp, {net_devices,
                            nonblocking,
                            {"TLS", "tcp", !for_gpu},
                            // TCP registers nothing, and the cache would patch libc's memory calls.
                            {"RCACHE_ENABLE", "n"},
                            // Keepalives would give up on a silent host before the group's timeout.
                            {"TCP_KEEPIDLE", "inf"},
                            {"KEEPALIVE_INTERVAL", "inf"},
                            // A rendezvous would wait behind the rows that go the other way, and
                            // the link would work in one direction at a time.
                            {"RNDV_THRESH", "inf"},
                            // A call's first message takes one system call.
                            {"TCP_RX_SEG_SIZE", "320K"},
                            {"ZCOPY_THRESH", "4K"}});
}

}  // namespace tokenferry::fabric::ucx
