#include "fabric/fabric.hpp"

#include <unistd.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "core/check.hpp"
#include "core/fork_guard.hpp"
#include "core/worker.hpp"

namespace tokenferry::fabric {
namespace {

using namespace std::chrono_literals;

/// The windows of a closed group that a peer may still map. CUDA forbids freeing those.
struct Parked {
  Mailboxes mailboxes;
  Windows windows;
};

/// Adds `more`, if any, and frees the windows whose peers have all gone by now.
void park(std::optional<Parked> more) {
  std::list<Parked> done;  // Freeing device memory may block, so it comes after the guard.
  const ForkGuard guard;
  static std::mutex mutex;
  static auto* const parked = new std::list<Parked>();  // Not freed at exit: peers may outlive it.
  const std::scoped_lock lock(mutex);
  if (more) parked->push_back(std::move(*more));
  for (auto next = parked->begin(); next != parked->end();) {
    const auto one = next++;
    if (one->mailboxes.all_let_go()) done.splice(done.end(), *parked, one);
  }
}

}  // namespace

Fabric::Fabric(const Bootstrap& bootstrap, int rank, std::shared_ptr<device::Backend> backend,
               std::int64_t message_bytes, WaitPolicy wait_policy)
    : backend_(std::move(backend)),
      hosts_(bootstrap.hosts),
      rank_(rank),
      kind_(bootstrap.data_kind),
      mailboxes_(bootstrap.boxes, rank, message_bytes,
                 {wait_policy.timeout,
                  [this, interrupt = std::move(wait_policy.interrupt)] {
                    health_.check("exchange");
                    if (interrupt && !Worker::inside()) interrupt();
                  }}),
      apart_(std::ranges::any_of(
          bootstrap.boxes, [](auto& box) { return box && box->handle().process != getpid(); })) {
  park(std::nullopt);
}

Fabric::~Fabric() {
  flags_.reset();
  mailboxes_.let_go();
  if (kind_ != Window::Kind::device || !apart_) return;
  // Ranks mostly close together, so a short wait mostly frees the windows at once.
  const Deadline deadline(ended() ? 0ms : 500ms);
  while (!mailboxes_.all_let_go() && !deadline.passed()) std::this_thread::sleep_for(1ms);
  park(Parked{std::move(mailboxes_), std::move(retired_)});
}

Windows Fabric::share(const char* operation, Window::Kind kind, std::int64_t bytes) {
  Windows windows(hosts_.ranks());
  windows[rank_] = Window::create(*backend_, kind, bytes);
  retire(windows[rank_]);
  std::vector<Window::Handle> handles(windows.size());
  gather(operation, std::as_bytes(std::span(&windows[rank_]->handle(), 1)),
         std::as_writable_bytes(std::span(handles)));
  for (const int rank : hosts_.around(rank_)) {
    if (rank != rank_) windows[rank] = map(operation, rank, handles[rank]);
  }
  gather(operation, {}, {});  // Afterwards the owner of one may exit.
  return windows;
}

void Fabric::share_flags(const char* operation) {
  flags_ = std::make_unique<SignalFlags>(
      *backend_, share(operation, Window::Kind::host, sizeof(FlagPage)), rank_, mailboxes_,
      [this](const PeerLost& why) { leave(why); });
}

void Fabric::await(const char* operation, const std::function<bool(int)>& done) {
  const Deadline deadline(wait_policy().timeout);
  std::vector<int> late = hosts_.around(rank_);
  std::erase(late, rank_);
  for (std::erase_if(late, done); !late.empty();) {
    bool hopeless = false;
    if (deadline.waited() < 2ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(100us);
      wait_policy().interrupt();
      // In this order: a rank may do its part and go at once, which is no loss.
      hopeless = deadline.passed() || std::ranges::any_of(late, [&](int rank) {
                   return mailboxes_.gone(rank) && !done(rank);
                 });
    }
    std::erase_if(late, done);
    if (hopeless && !late.empty()) throw mailboxes_.loss(operation, late);
  }
}

std::shared_ptr<Window> Fabric::map(const char* operation, int rank, const Window::Handle& handle) {
  try {
    return Window::open(*backend_, handle);
  } catch (const Error& error) {
    // A dying process loses its memory a moment before it shows as ended.
    std::this_thread::sleep_for(100ms);
    if (mailboxes_.gone(rank)) throw mailboxes_.loss(operation, {rank});
    throw Error(concat(operation, ": cannot map rank ", rank, "'s rows: ", error.what()));
  }
}

void Fabric::leave(const PeerLost& why) {
  health_.end(why);
  mailboxes_.leave(why.ranks().empty() ? -1 : why.ranks().front());
}

void Fabric::end(const PeerLost& why) {
  leave(why);
  if (flags_) flags_->release();
}

void Fabric::end_on_failure(const char* operation) {
  try {
    throw;
  } catch (const PeerLost& lost) {
    end(lost);
  } catch (...) {
    end({concat(operation, ": this rank broke off in mid-call"), {rank_}});
  }
}

void Fabric::check(const char* operation) {
  if (flags_) flags_->notice_losses();
  health_.check(operation);
}

std::string Fabric::cause_of_end() {
  try {
    check("close");
  } catch (const PeerLost& lost) {
    return lost.what();
  }
  return {};
}

}  // namespace tokenferry::fabric
