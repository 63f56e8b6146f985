#include "fabric/handshake.hpp"

#include <algorithm>
#include <cstring>
#include <random>
#include <sstream>

#include "core/check.hpp"
#include "core/environment.hpp"
#include "fabric/gather.hpp"
#include "fabric/local/process_watch.hpp"

namespace tokenferry::fabric {
namespace {

struct Hello {
  Text settings;
  Text space;
  Text failure;
  Window::Handle box;
  Window::Handle probe;  // Serial 0 if this rank offers no device memory.
  std::uint64_t mark = 0;
  bool sealed = false;
};

struct Verdict {
  Text failure;
  bool read_probes = false;
};

template <class Item>
void throw_first_failure(const char* operation, const std::vector<Item>& all) {
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    const std::string failure = all[rank].failure.str();
    if (!failure.empty()) throw Error(concat(operation, ": on rank ", rank, ": ", failure));
  }
}

void check_agreement(const char* operation, const std::vector<Hello>& all) {
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    std::istringstream first(all[0].settings.str());
    std::istringstream other(all[rank].settings.str());
    for (std::string a, b; first >> a && other >> b;) {
      if (a != b)
        refuse(operation, "ranks must agree, but rank 0 has ", a, " and rank ", rank, " has ", b);
    }
  }
}

/// Passes a number through device memory. A mapping can succeed on a host whose PCIe switches then
/// drop the traffic, so only a read shows that peers reach each other.
class Probe {
 public:
  Probe(device::Backend& backend, Seconds timeout)
      : backend_(backend),
        timeout_(timeout),
        word_(backend.allocate_pinned(kBytes)),
        stream_(backend.make_stream()),
        event_(backend.make_event()) {}

  void write(const Window& window, std::uint64_t mark) {
    std::memcpy(word_.get(), &mark, kBytes);
    run({window.data(), word_.get(), kBytes});
  }

  bool reads(const Hello& peer) {
    if (peer.probe.serial == 0) return false;
    try {
      const auto window = Window::open(backend_, peer.probe);
      run({word_.get(), window->data(), kBytes});
    } catch (const Error&) {
      return false;
    }
    return std::memcmp(word_.get(), &peer.mark, kBytes) == 0;
  }

  static constexpr std::int64_t kBytes = sizeof(std::uint64_t);

 private:
  void run(device::Copy copy) {
    backend_.copy_one(copy, {stream_.get()});
    backend_.record(event_, {stream_.get()});
    backend_.finish(event_, timeout_);
  }

  device::Backend& backend_;
  Seconds timeout_;
  device::Memory word_;
  device::OwnedStream stream_;
  device::Event event_;
};

/// Null where the device has no memory of its own, or cannot share it.
std::shared_ptr<Window> offer_probe(device::Backend& backend, std::uint64_t mark, Seconds timeout) {
  if (backend.peer_memory() == nullptr || !environment::peer_access()) return nullptr;
  try {
    auto window = Window::create(backend, Window::Kind::device, Probe::kBytes);
    Probe(backend, timeout).write(*window, mark);
    return window;
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

Bootstrap handshake(Collective& collective, device::Backend& backend,
                    const HandshakeOptions& options) {
  std::string words = "version=" TF_VERSION;
  for (const auto& [name, value] : options.settings) words += concat(" ", name, "=", value);
  Hello hello;
  hello.settings = Text(words);
  hello.space = Text(concat(process_space(), "/", options.host_name));
  hello.mark = std::random_device()() | 1U;
  hello.sealed = options.sealed;

  std::shared_ptr<Window> box;
  std::shared_ptr<Window> probe;
  try {
    box = Window::create(backend, Window::Kind::control, options.box_bytes);
    hello.box = box->handle();
    if (collective.size() > 1) probe = offer_probe(backend, hello.mark, options.timeout);
    if (probe) hello.probe = probe->handle();
  } catch (const Error& error) {
    hello.failure = Text(error.what());
  }
  const auto hellos = gather(collective, hello);
  check_agreement(options.operation, hellos);
  throw_first_failure(options.operation, hellos);

  std::vector<std::string> spaces;
  spaces.reserve(hellos.size());
  for (const Hello& peer : hellos) spaces.push_back(peer.space.str());
  const plan::Hosts machines(spaces);
  const int self = collective.rank();
  std::vector<std::shared_ptr<Window>> boxes(hellos.size());
  Verdict verdict;
  try {
    for (const int rank : machines.around(self))
      boxes[rank] = Window::open(backend, hellos[rank].box);
    if (probe) {
      Probe reader(backend, options.timeout);
      verdict.read_probes = std::ranges::all_of(
          machines.around(self), [&](int rank) { return reader.reads(hellos[rank]); });
    }
  } catch (const Error& error) {
    verdict.failure = Text(concat(error.what(), " (the ranks of a host must run as one user)"));
  }
  // Also keeps every probe alive until all have let go of it.
  const auto verdicts = gather(collective, verdict);
  throw_first_failure(options.operation, verdicts);

  const auto reach_each_other = [&](int rank) {
    return std::ranges::all_of(machines.around(rank),
                               [&](int other) { return verdicts[other].read_probes; });
  };
  const bool sealed = options.sealed || std::ranges::any_of(hellos, &Hello::sealed);
  for (int rank = 0; sealed && !backend.shares_host_memory() && rank < collective.size(); ++rank) {
    // As hosts of their own they use the network's path, which seals.
    if (!reach_each_other(rank)) spaces[rank] = concat(rank);
  }
  Bootstrap bootstrap{plan::Hosts(spaces), std::move(boxes), Window::Kind::local, sealed,
                      hellos[0].mark,      hello.space};
  for (int rank = 0; rank < collective.size(); ++rank) {
    if (!bootstrap.hosts.together(rank, self)) bootstrap.boxes[rank].reset();
  }
  if (bootstrap.hosts.neighbours(self) > 0) {
    bootstrap.data_kind = reach_each_other(self) ? Window::Kind::device : Window::Kind::host;
  }
  return bootstrap;
}

}  // namespace tokenferry::fabric
