#include "kv/client/torch/hardware.hpp"

#include <utility>

#include "device/cpu/backend.hpp"
#include "kv/client/torch/mover.hpp"

namespace tokenferry::kv::torch {
namespace {

/// The host, but with the framework's events and pins.
class TorchBackend final : public device::CpuBackend {
 public:
  TorchBackend(const Workers& workers, Seconds timeout)
      : queue_(workers.queues.at(0)), numa_node_(workers.numa_node), timeout_(timeout) {}

  /// Whether the device can reach all of the pool.
  [[nodiscard]] bool reaches_pool() const { return reaches_pool_; }

  [[nodiscard]] int numa_node() const override { return numa_node_; }

  device::Memory pin(std::byte* host, std::int64_t bytes) override {
    const auto ask = [queue = queue_, timeout = timeout_,
                      memory = std::span(host, bytes)](DeviceRequest::Kind kind) {
      const auto request = std::make_shared<DeviceRequest>(kind);
      request->memory = {memory};
      return queue->run(request, timeout)->number != 0;
    };
    reaches_pool_ = reaches_pool_ && ask(DeviceRequest::Kind::pin);
    if (!reaches_pool_) return CpuBackend::pin(host, bytes);
    return {host, [ask](std::byte* /*host*/) {
              try {
                ask(DeviceRequest::Kind::unpin);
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
    return !mark.finish || mark.finish->answered();
  }

 private:
  std::shared_ptr<DeviceQueue> queue_;
  int numa_node_;
  Seconds timeout_;
  bool reaches_pool_ = true;
};

}  // namespace

Hardware hardware(const Workers& workers, const KVStoreOptions& options) {
  const auto backend = std::make_shared<TorchBackend>(workers, options.timeout);
  return {.open_backend = [opened = std::shared_ptr<device::Backend>(backend)](
                              Device /*device*/) { return opened; },
          .make_mover =
              [backend, queues = workers.queues, sealed = options.seal,
               made = std::size_t{0}](const MoverOptions& mover) mutable {
                return std::make_unique<TorchMover>(mover, queues.at(made++),
                                                    backend->reaches_pool() && !sealed);
              },
          .device_name = workers.device};
}

}  // namespace tokenferry::kv::torch
