#include "fabric/network/ucx/bootstrap.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/environment.hpp"
#include "fabric/gather.hpp"
#include "fabric/local/process_watch.hpp"
#include "fabric/network/ucx/devices.hpp"

namespace tokenferry::fabric::ucx {
namespace {

constexpr const char* kAsked = "TOKENFERRY_TRANSPORT=ucx";
constexpr std::uint32_t kLongestAddress = 64 << 10;
// A firewall that drops packets gives no other sign.
constexpr Seconds kLongestGreeting{10};

struct Offer {
  Text failure;  // Why this rank has no link.
  Text refusal;  // Of its variable.
  Text space;
  std::uint32_t address_bytes = 0;
  bool asked = false;
  bool loopback = false;
  bool carries_gpu = false;
};

std::shared_ptr<Link> open_link(const Collective& collective, const BootstrapOptions& options,
                                Offer& offer) {
  const auto chosen = environment::transport();
  offer.asked = chosen == environment::Transport::ucx;
  if (chosen == environment::Transport::collective) throw Error("TOKENFERRY_TRANSPORT=collective");
  if (options.use == Use::never && !offer.asked) throw Error(concat(kAsked, " is not set"));
  const Library& ucp = load(options.library);
  const Devices devices = find_devices(ucp);
  auto context = open_context(ucp, devices, options.for_gpu);
  ContextAttributes attributes;
  ucp.check(ucp.context_query(context.get(), &attributes), "ucp_context_query");
  // Over TCP, UCX would copy a GPU's memory in small pieces, and wait for each.
  offer.carries_gpu =
      options.for_gpu && devices.rdma && (attributes.memory_types & kCudaMemory) != 0;
  offer.loopback = devices.loopback;
  return std::make_shared<Link>(
      ucp, std::move(context),
      LinkOptions{collective.rank(), collective.size(), options.timeout, options.interrupt});
}

/// Empty if the ranks can go on to connect.
std::string first_obstacle(const std::vector<Offer>& offers) {
  for (std::size_t rank = 0; rank < offers.size(); ++rank) {
    const Offer& offer = offers[rank];
    std::string why = offer.failure.str();
    const auto elsewhere = [&](const Offer& other) {
      return other.space.str() != offer.space.str();
    };
    if (why.empty() && offer.loopback && std::ranges::any_of(offers, elsewhere))
      why = "the job's interface is the loopback; set GLOO_SOCKET_IFNAME";
    if (why.empty() && offer.address_bytes > kLongestAddress) why = "its address is too long";
    if (!why.empty()) return concat("on rank ", rank, ": ", why);
  }
  return {};
}

/// Every rank takes the step. Returns the first obstacle.
std::string attempt(Collective& collective, Offer mine, const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    mine.failure = Text(error.what());
  }
  return first_obstacle(gather(collective, mine));
}

/// Returns the first obstacle too.
std::string reach_all(Collective& collective, Link& link, std::vector<std::byte> address,
                      const std::vector<Offer>& offers) {
  address.resize(std::ranges::max(offers, {}, &Offer::address_bytes).address_bytes);
  std::vector<std::byte> addresses(address.size() * offers.size());
  collective.all_gather(address, addresses);
  return attempt(collective, offers[link.rank()], [&] {
    for (int rank = 0; rank < link.size(); ++rank) {
      if (rank != link.rank()) link.reach(rank, &addresses[rank * address.size()]);
    }
  });
}

}  // namespace

std::shared_ptr<Link> bootstrap(Collective& collective, const BootstrapOptions& options) {
  Offer offer;
  offer.space = Text(process_space());
  std::shared_ptr<Link> link;
  std::vector<std::byte> address;
  try {
    link = open_link(collective, options, offer);
    address = link->address();
    offer.address_bytes = static_cast<std::uint32_t>(address.size());
  } catch (const InvalidArgument& error) {
    offer.refusal = Text(error.what());
  } catch (const Error& error) {
    offer.failure = Text(error.what());
  }
  const auto offers = gather(collective, offer);
  for (std::size_t rank = 0; rank < offers.size(); ++rank) {
    if (const std::string refusal = offers[rank].refusal.str(); !refusal.empty())
      refuse(options.operation, "on rank ", rank, ": ", refusal);
  }
  std::string obstacle = first_obstacle(offers);
  if (obstacle.empty()) obstacle = reach_all(collective, *link, std::move(address), offers);
  if (obstacle.empty()) {
    // Ranks that are done wait for the others in the collective, which has the same timeout.
    const Seconds patience = std::min(kLongestGreeting, options.timeout / 2);
    obstacle = attempt(collective, offer, [&] { link->greet(patience); });
  }
  if (obstacle.empty()) {
    if (std::ranges::all_of(offers, &Offer::carries_gpu)) link->carry(DeviceKind::cuda);
    return link;
  }
  if (link) link->cancel();
  const char* needs = std::ranges::any_of(offers, &Offer::asked) ? kAsked : options.needed_by;
  if (needs != nullptr)
    refuse(options.operation, needs, " needs UCX on every rank, but ", obstacle);
  return nullptr;
}

}  // namespace tokenferry::fabric::ucx
