#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ep/engine.hpp"
#include "ep/hosted/itinerary.hpp"
#include "ep/hosted/reporter.hpp"
#include "fabric/handshake.hpp"

namespace tokenferry::ep {

/// One call of a `Router`, from its arguments until the ranks have agreed on it.
struct Errand : Operation {
  Errand() = default;
  Errand(const Errand&) = delete;
  Errand& operator=(const Errand&) = delete;
  ~Errand() { Reporter::finished(*this); }

  std::shared_ptr<Itinerary> itinerary;  ///< A dispatch's, to be filled in.
  std::vector<std::byte> note;
  std::vector<Slot> slots;
  std::vector<std::int32_t> leg_rows;
  std::vector<std::int32_t> by_legs;  ///< As in `Findings`.
  BadId first_bad{};
};

/// The host's half of a group whose rows someone else moves: it checks arguments, routes, keeps the
/// ranks in step, and lists what the device must do. It reads no row, so their views need no data.
///
/// One thread at a time may call `agree`; any thread may call the rest beside it.
class Router {
 public:
  struct Mover {
    std::string device;  ///< Such as "npu:3". All ranks must share its kind.
    bool through_host = false;
    std::int64_t piece_terms = 1;  ///< As in `Findings`.

    [[nodiscard]] std::string kind() const { return device.substr(0, device.find(':')); }
  };

  /// `collective` must carry host memory.
  Router(ExpertGroupOptions options, std::shared_ptr<Collective> collective, Tuning tuning,
         Mover mover);

  // These two check the arguments. A call counts once the reporter is told that it has started.
  std::shared_ptr<Errand> dispatch(const DispatchRequest& request) const;
  std::shared_ptr<Errand> follow(Call call, const Followup& request) const;

  /// Numbers a dispatch's slots, from copies in host memory.
  void route(Errand& errand, const TensorView& ids, const TensorView& weights) const;
  void check_ids(const Errand& errand) const;
  /// Collective. It throws InvalidArgument on all ranks or on none; anything else ends the group.
  void agree(Errand& errand);

  [[nodiscard]] std::shared_ptr<const Seating> seat(
      const std::vector<std::vector<std::int64_t>>& placement) const;
  [[nodiscard]] int parts(std::int64_t tokens) const;
  [[nodiscard]] const plan::Hosts& hosts() const { return hosts_; }
  Reporter& reporter() { return reporter_; }
  void choose(std::vector<Choice> choices);
  std::vector<std::int64_t> expert_counts(bool reset);
  ExpertGroupStats stats();

 private:
  using Parts = std::vector<Collective::Part>;

  void trade(const Parts& sends, const Parts& receives);
  void plan(Errand& errand, Notes notes);
  /// Returns, by origin, the slots of the tokens that it sends to this rank or through its gateway.
  std::vector<std::vector<Slot>> trade_slots(const Errand& errand, Notes notes);
  [[nodiscard]] const std::int32_t* legs(bool relayed) const;

  ExpertGroupOptions options_;
  Mover mover_;
  Shape shape_;
  std::shared_ptr<Collective> collective_;
  std::shared_ptr<device::Backend> backend_;
  std::unique_ptr<Kernels> kernels_;
  fabric::Meeting meeting_;
  const plan::Hosts& hosts_ = meeting_.hosts;
  Reporter reporter_;
  std::vector<std::int32_t> legs_;  // The `leg_table`.
  std::shared_ptr<const void> identity_ = std::make_shared<char>();
  std::int64_t copy_bytes_;
  std::int64_t batches_ = 0;
  std::chrono::nanoseconds waited_{};  // For the notes of the last call.

  mutable std::mutex mutex_;  // Guards what follows.
  Tuning tuning_;
  std::vector<std::int64_t> counts_;
  ExpertGroupStats stats_;
};

}  // namespace tokenferry::ep
