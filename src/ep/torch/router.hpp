#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ep/agreement.hpp"
#include "ep/context.hpp"
#include "ep/torch/gather_plan.hpp"
#include "ep/tracer.hpp"
#include "fabric/handshake.hpp"
#include "fabric/network/network.hpp"

namespace tokenferry::ep {

/// One call of a `Router`, from its arguments until the ranks have agreed on it.
struct PendingCall : Operation {
  PendingCall(std::shared_ptr<Tracer> owner, const Shape& shape)
      : tracer(std::move(owner)), header_block(Agreement::header_bytes(shape)) {}
  PendingCall(const PendingCall&) = delete;
  PendingCall& operator=(const PendingCall&) = delete;
  ~PendingCall();

  Header& header() { return *reinterpret_cast<Header*>(header_block.data()); }
  /// Adds to the trace that the rows of `plan` have arrived.
  void arrived(const GatherPlan& plan, Seconds network, std::int64_t network_bytes);

  std::shared_ptr<Tracer> tracer;
  std::shared_ptr<GatherPlan> gather_plan;  ///< A dispatch's, to be filled in.
  std::vector<std::byte> header_block;
  std::vector<Slot> slots;
  std::vector<std::int32_t> destination_rows;
  std::vector<std::int32_t> by_destination;  ///< As in `PlanInputs`.
  BadId first_bad{};
};

/// The host's half of a group whose rows someone else moves: it checks arguments, routes, keeps the
/// ranks in step, and lists what the device must do. It reads no row, so their views need no data.
///
/// One thread at a time may call `agree`, `move_rows` or `close`; any may call the rest beside it.
class Router {
 public:
  struct DeviceInfo {
    std::string device;  ///< Such as "npu:3". All ranks must share its kind.
    bool through_host = false;
    std::int64_t tile_terms = 1;  ///< As in `PlanInputs`.

    [[nodiscard]] std::string kind() const { return device.substr(0, device.find(':')); }
  };

  using Parts = std::vector<Collective::Part>;

  /// `collective` must carry host memory. With credentials, the ranks admit each other here.
  Router(ExpertGroupOptions options, std::shared_ptr<Collective> collective, Tuning tuning,
         DeviceInfo device);

  // These two check the arguments. A call counts once the tracer is told that it has started.
  std::shared_ptr<PendingCall> dispatch(const DispatchRequest& request) const;
  std::shared_ptr<PendingCall> follow(Call call, const Followup& request) const;

  /// Numbers a dispatch's slots, from copies in host memory.
  void route(PendingCall& pending, const TensorView& ids, const TensorView& weights) const;
  void check_ids(PendingCall& pending) const;
  /// Collective. It throws InvalidArgument on all ranks or on none; anything else ends the group.
  void agree(PendingCall& pending);
  /// Moves host memory for the call that was last agreed on, sealed if the ranks have credentials.
  void move_rows(const Parts& sends, const Parts& receives);
  /// Disconnects sealed channels, and wipes their keys.
  void close();

  [[nodiscard]] std::shared_ptr<const PlacementMap> map_placement(
      const std::vector<std::vector<std::int64_t>>& placement) const;
  [[nodiscard]] int parts(std::int64_t tokens) const;
  [[nodiscard]] const plan::Hosts& hosts() const { return hosts_; }
  Tracer& tracer() { return *tracer_; }
  Agreement& agreement() { return agreement_; }
  void choose(std::vector<Choice> choices);

 private:
  /// Rows for this host's ranks are not sealed, and the handshake that found those ranks was not
  /// authenticated. So they name their hosts again, on the sealed channels.
  void confirm_hosts();
  void all_to_all(const Parts& sends, const Parts& receives);
  /// `block` starts with the `Tables`, and grows to hold all `Lists`.
  void plan(PendingCall& pending, std::vector<std::byte>& block);
  /// Returns, by origin, the slots of the tokens that it sends to this rank or through its gateway.
  std::vector<std::vector<Slot>> exchange_slots(const PendingCall& pending);
  [[nodiscard]] const std::int32_t* destinations(bool relayed) const;

  ExpertGroupOptions options_;
  DeviceInfo device_;
  Shape shape_;
  std::shared_ptr<Collective> collective_;
  std::shared_ptr<device::Backend> backend_;
  std::unique_ptr<Kernels> kernels_;
  fabric::Bootstrap bootstrap_;
  const plan::Hosts& hosts_ = bootstrap_.hosts;
  std::shared_ptr<Tracer> tracer_;
  Agreement agreement_;
  std::unique_ptr<fabric::Network> sealed_;  // Only with credentials.
  const char* operation_ = "ExpertGroup";
  std::vector<std::int32_t> destinations_;  // The `destination_table`.
  std::shared_ptr<const void> identity_ = std::make_shared<char>();
  std::int64_t copy_bytes_;
  mutable std::mutex tuning_mutex_;
  Tuning tuning_;
};

}  // namespace tokenferry::ep
