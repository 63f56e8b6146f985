#pragma once

#include "ep/context.hpp"
#include "ep/exchange.hpp"

namespace tokenferry::ep {

/// [2, ranks]: `RouteArgs::destinations` without and with relays.
std::vector<std::int32_t> destination_table(const plan::Hosts& hosts, int self);

/// The kernels of each call, the same for every device and kind of exchange.
class Launches {
 public:
  explicit Launches(const Context& context);

  // At the start.
  void send_tokens(Operation& operation, const DispatchRequest& request, const Outbox& outbox,
                   Stream stream) const;
  void send_rows(const Operation& operation, const Outbox& outbox, Stream stream) const;
  void send_replies(Operation& operation, const Outbox& outbox, Stream stream) const;

  /// Between hosts: adds up this host's replies for the ranks whose tokens this one passed on.
  void add_relays(const Operation& operation, const Peer* peers, std::byte* out,
                  Stream stream) const;

  // At the finish. They allocate and fill the outcome.
  void receive_rows(Operation& operation, const Peer* peers, Stream stream) const;
  void add_totals(Operation& operation, const Peer* peers, Stream stream) const;

 private:
  [[nodiscard]] const std::int32_t* destinations(const Routing& routing) const;
  [[nodiscard]] RouteArgs routing_arguments(const Operation& operation,
                                            const DispatchRequest& request,
                                            const Outbox& outbox) const;
  /// Where the host needs the counts.
  void route(const Operation& operation, RouteArgs args, const Outbox& outbox, Stream stream) const;
  /// Writes sums as rows that are sent.
  void sum_into(const Operation& operation, SumArgs args, const Peer* peers, std::byte* out,
                Stream stream) const;
  void allocate_batch(Operation& operation) const;

  const Context& context_;
  device::Memory destinations_;  // The `destination_table`.
};

}  // namespace tokenferry::ep
