#include "fabric/fabric.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "core/check.hpp"
#include "device/scratch.hpp"

namespace tokenferry::fabric {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kHandleBytes = sizeof(Window::Handle);

std::int64_t letter_bytes(const FabricOptions& options) {
  return kHandleBytes + round_up(options.note_bytes, 8);
}

/// The windows of a closed group that a peer may still map. CUDA forbids freeing those.
struct Parked {
  Mailboxes mailboxes;
  std::vector<std::shared_ptr<Window>> windows;
};

/// Adds `more`, if any, and frees the windows whose peers have all gone by now.
void park(std::optional<Parked> more) {
  static std::mutex mutex;
  static auto* const parked = new std::list<Parked>();  // Not freed at exit: peers may outlive it.
  const std::scoped_lock lock(mutex);
  if (more) parked->push_back(std::move(*more));
  parked->remove_if([](const Parked& one) { return one.mailboxes.all_gone(); });
}

}  // namespace

Fabric::Fabric(Collective& collective, const std::shared_ptr<device::Backend>& backend,
               const FabricOptions& options)
    : Fabric(handshake(options.operation, collective, *backend, options.settings,
                       Mailboxes::box_bytes(letter_bytes(options)), options.patience.timeout),
             collective.rank(), backend, options) {}

Fabric::Fabric(const Meeting& meeting, int rank, const std::shared_ptr<device::Backend>& backend,
               const FabricOptions& options)
    : backend_(backend),
      rank_(rank),
      ranks_(static_cast<int>(meeting.boxes.size())),
      kind_(meeting.data_kind),
      letter_(letter_bytes(options)),
      letters_(letter_.size() * ranks_),
      mailboxes_(meeting.boxes, rank, letter_bytes(options), options.patience),
      apart_(std::ranges::any_of(meeting.boxes,
                                 [](auto& box) { return box->handle().process != getpid(); })) {
  for (auto& side : mapped_) side.resize(ranks_);
  park(std::nullopt);
}

Fabric::~Fabric() {
  leave(-1);
  if (kind_ != Window::Kind::device || !apart_) return;
  // Ranks mostly close together, so a short wait mostly frees the windows at once.
  const Deadline deadline(end_ ? 0ms : 500ms);
  while (!mailboxes_.all_gone() && !deadline.passed()) std::this_thread::sleep_for(1ms);
  park(Parked{std::move(mailboxes_), {own_[0], own_[1], mapped_[0][rank_], mapped_[1][rank_]}});
}

std::int64_t Fabric::window_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& window : own_) bytes += window ? window->bytes() : 0;
  return bytes;
}

std::byte* Fabric::outbox(std::int64_t bytes) {
  auto& window = own_[side_];
  if (!window || window->bytes() < bytes) {
    window =
        Window::create(*backend_, kind_, device::with_headroom(std::max<std::int64_t>(bytes, 1)));
  }
  return window->data();
}

void Fabric::exchange(const char* operation, std::span<const std::byte> note) {
  std::memcpy(letter_.data(), &own_[side_]->handle(), kHandleBytes);
  std::ranges::copy(note, letter_.begin() + kHandleBytes);
  try {
    mailboxes_.exchange(operation, letter_, letters_);
    map_new_windows(operation);
  } catch (const PeerLost& lost) {
    end_ = lost;
    leave(lost.ranks().empty() ? -1 : lost.ranks().front());
    throw;
  } catch (...) {
    end_ = PeerLost(concat(operation, ": this rank broke off in mid-call"), {rank_});
    leave(-1);
    throw;
  }
  side_ ^= 1;
}

void Fabric::map_new_windows(const char* operation) {
  bool any = false;
  for (int rank = 0; rank < ranks_; ++rank) {
    auto& window = mapped_[side_][rank];
    const auto handle = handle_of(rank);
    if (window && window->handle().serial == handle.serial) continue;
    any = true;
    if (rank == rank_) continue;
    try {
      window.reset();
      window = Window::open(*backend_, handle);
    } catch (const Error& error) {
      // A dying process loses its memory a moment before it shows as ended.
      std::this_thread::sleep_for(100ms);
      const auto message = concat(operation, ": cannot map rank ", rank, "'s rows: ", error.what());
      if (mailboxes_.gone(rank)) throw PeerLost(message, {mailboxes_.cause_of_leaving(rank)});
      throw Error(message);
    }
  }
  if (!any) return;
  // Every rank saw the same handles and so comes here. Afterwards an old window can be freed, and
  // the owner of a new one may exit.
  mailboxes_.exchange(operation, {}, {});
  mapped_[side_][rank_] = own_[side_];
}

Window::Handle Fabric::handle_of(int rank) const {
  Window::Handle handle;
  std::memcpy(&handle, &letters_[rank * letter_.size()], kHandleBytes);
  return handle;
}

const std::byte* Fabric::note_of(int rank) const {
  return &letters_[rank * letter_.size()] + kHandleBytes;
}

const std::byte* Fabric::outbox_of(int rank) const { return mapped_[side_ ^ 1][rank]->data(); }

void Fabric::check(const char* operation) const {
  if (end_)
    throw PeerLost(concat(operation, ": the group has ended (", end_->what(), ")"), end_->ranks());
}

void Fabric::leave(int blamed) {
  for (auto& side : mapped_) {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank != rank_) side[rank].reset();
    }
  }
  mailboxes_.leave(blamed);
}

}  // namespace tokenferry::fabric
