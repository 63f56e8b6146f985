#include "kv/hosted/hardware.hpp"

#include <utility>

#include "kv/hosted/mover.hpp"
#include "kv/hosted/orders.hpp"

namespace tokenferry::kv::hosted {
namespace {

/// The host, but with the framework's events and pins.
class HostedBackend final : public device::Backend {
 public:
  HostedBackend(const Porters& porters, Seconds timeout)
      : orders_(porters.orders.at(0)), numa_node_(porters.numa_node), timeout_(timeout) {}

  /// Whether the device can reach all of the pool.
  [[nodiscard]] bool reaches_pool() const { return reaches_pool_; }

  [[nodiscard]] int numa_node() const override { return numa_node_; }

  device::Memory pin(std::byte* host, std::int64_t bytes) override {
    Order order(Order::Kind::pin);
    order.memory.emplace_back(host, bytes);
    reaches_pool_ = reaches_pool_ && orders_->run(order, timeout_).number != 0;
    if (!reaches_pool_) return host_->pin(host, bytes);
    order.kind = Order::Kind::unpin;
    return {host, [orders = orders_, order, timeout = timeout_](std::byte* /*host*/) {
              try {
                orders->run(order, timeout);
              } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the device is lost.
              }
            }};
  }

  device::Event make_event() override { return std::make_shared<Mark>(); }
  void record(const device::Event& event, Stream stream) override {
    mark_of(event).event = *static_cast<Handle*>(stream.handle);
  }
  void wait(Stream stream, const device::Event& event) override {
    *static_cast<Handle*>(stream.handle) = mark_of(event).event;
  }
  bool passed(const device::Event& event) override {
    const Mark& mark = mark_of(event);
    return !mark.finish || mark.orders->answered(mark.finish);
  }

  [[nodiscard]] Device device() const override { return host_->device(); }
  device::PeerMemory* peer_memory() override { return host_->peer_memory(); }
  device::Memory allocate(std::int64_t bytes) override { return host_->allocate(bytes); }
  device::Memory allocate_pinned(std::int64_t bytes) override {
    return host_->allocate_pinned(bytes);
  }
  device::OwnedStream make_stream() override { return host_->make_stream(); }
  device::Event stamp(Stream stream) override { return host_->stamp(stream); }
  Seconds between(const device::Event& first, const device::Event& second) override {
    return host_->between(first, second);
  }
  void copy(std::span<const device::Copy> copies, Stream stream) override {
    host_->copy(copies, stream);
  }
  void signal(std::uint32_t* flag, std::uint32_t value, Stream stream) override {
    host_->signal(flag, value, stream);
  }
  void await(const std::uint32_t* flag, std::uint32_t value, Stream stream) override {
    host_->await(flag, value, stream);
  }
  std::uint64_t capture(Stream stream) override { return host_->capture(stream); }
  void finish_all() override { host_->finish_all(); }

 private:
  std::shared_ptr<device::Backend> host_ = device::open_cpu();
  std::shared_ptr<Orders> orders_;
  int numa_node_;
  Seconds timeout_;
  bool reaches_pool_ = true;
};

}  // namespace

Hardware hardware(const KVStoreOptions& options) {
  const auto backend = std::make_shared<HostedBackend>(*options.porters, options.timeout);
  return {.open_backend = [opened = std::shared_ptr<device::Backend>(backend)](
                              Device /*device*/) { return opened; },
          .make_mover =
              [backend, porters = options.porters, sealed = options.seal,
               made = std::size_t{0}](const MoverOptions& mover) mutable {
                return std::make_unique<HostedMover>(mover, porters->orders.at(made++),
                                                     backend->reaches_pool() && !sealed);
              },
          .device_name = options.porters->device};
}

}  // namespace tokenferry::kv::hosted
