#include "ep/engine.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

#include "core/environment.hpp"
#include "device/cpu/block_cache.hpp"
#include "ep/arguments.hpp"
#include "ep/dynamic_exchange.hpp"
#include "ep/static_exchange.hpp"
#include "ep/stream_order.hpp"
#include "ep/tracer.hpp"

namespace tokenferry::ep {
namespace {

Allocator default_allocator(std::shared_ptr<device::Backend> backend) {
  return [backend = std::move(backend), cache = device::BlockCache()](
             const std::vector<std::int64_t>& shape, DType dtype) mutable {
    Tensor tensor{TensorView::contiguous(nullptr, dtype, shape, backend->device()), nullptr};
    const auto bytes = std::max<std::int64_t>(1, tensor.elements() * dtype.bytes());
    const bool cached = backend->shares_host_memory() && bytes >= device::BlockCache::kSmallest;
    tensor.owner = cached ? cache.allocate(bytes) : backend->allocate(bytes);
    tensor.data = tensor.owner.get();
    return tensor;
  };
}

/// Null where the collective carries the rows.
std::shared_ptr<fabric::ucx::Link> connect_ucx(Collective& collective,
                                               const ExpertGroupOptions& options,
                                               const Tuning& tuning, bool sealed) {
  using fabric::ucx::Use;
  const bool on_gpu = options.device.kind != DeviceKind::cpu;
  fabric::ucx::BootstrapOptions wanted{.operation = "ExpertGroup",
                                       .use = tuning.ucx,
                                       .library = tuning.ucx_library,
                                       .for_gpu = on_gpu && !options.static_shapes,
                                       .timeout = options.timeout,
                                       .interrupt = options.interrupt};
  if (tuning.borrowed) {
    wanted.needed_by = "a group on several hosts whose collective is not a shared_ptr";
  } else if (options.static_shapes && on_gpu && tuning.ucx != Use::never) {
    // A thread that holds Python's lock while it waits for the GPU would starve the proxy.
    wanted.needed_by = "static=True on the GPUs of several hosts";
  }
  if (wanted.needed_by != nullptr) wanted.use = Use::if_present;
  // UCX trusts whoever reaches its port with the process's memory, which credentials are meant to
  // guard. So only TOKENFERRY_TRANSPORT gives such a group UCX.
  if (sealed) wanted.use = Use::never;
  return fabric::ucx::bootstrap(collective, wanted);
}

std::unique_ptr<fabric::Network> admit_ranks(const std::shared_ptr<Collective>& collective,
                                             std::shared_ptr<device::Backend> backend, int threads,
                                             const ExpertGroupOptions& options,
                                             fabric::NetworkOptions network) {
  // A static group's proxy moves only host memory, and never calls the device.
  if (options.static_shapes) backend = device::open_cpu();
  network.credentials = options.credentials;
  network.timeout = options.timeout;
  if (options.device.kind == DeviceKind::cpu) network.cipher = record::Cipher::aes256_gcm;
  auto coder = fabric::open_coder(backend->device(), options.static_shapes ? 1 : threads);
  try {
    return std::make_unique<fabric::Network>("ExpertGroup", collective, std::move(backend),
                                             std::move(coder), network);
  } catch (const Error&) {
    observe::post_refusal("ExpertGroup");
    throw;
  }
}

}  // namespace

struct Engine::Resources {
  Resources(Engine& engine, const fabric::Bootstrap& bootstrap, std::int64_t message_bytes,
            const std::shared_ptr<device::Backend>& backend, std::unique_ptr<Kernels> made)
      : kernels(std::move(made)),
        fabric(bootstrap, engine.shape_.rank, backend, message_bytes,
               {engine.options_.timeout, engine.options_.interrupt}),
        context{engine.options_, engine.tuning_, engine.shape_, fabric, *kernels},
        launches(context),
        order(fabric.backend()),
        tracer({concat(std::hex, bootstrap.id), engine.shape_.rank, bootstrap.hosts.members(),
                to_string(backend->device()), engine.options_.num_experts,
                bootstrap.data_kind == fabric::Window::Kind::host, bootstrap.sealed},
               backend) {}

  std::unique_ptr<Kernels> kernels;
  fabric::Fabric fabric;
  Context context;
  Launches launches;
  StreamOrder order;
  Tracer tracer;
  std::vector<Handle> open;
  std::unique_ptr<Exchange> exchange;
};

Engine::Engine(ExpertGroupOptions options, const std::shared_ptr<Collective>& collective,
               Tuning tuning)
    : options_(std::move(options)),
      tuning_(std::move(tuning)),
      shape_(checked_shape(options_, tuning_.expert_rows, *collective)) {
  const auto backend = device::open_backend(options_.device);
  if (!options_.allocator) options_.allocator = default_allocator(backend);
  const std::int64_t message_bytes =
      fabric::LocalExchange::message_bytes(Agreement::header_bytes(shape_));
  const fabric::Bootstrap bootstrap =
      fabric::handshake(*collective, *backend,
                        {"ExpertGroup", shared_settings(options_, tuning_.expert_rows),
                         fabric::Mailboxes::box_bytes(message_bytes), options_.timeout,
                         options_.credentials.has_value(), tuning_.host_name});
  const bool spans = bootstrap.hosts.count() > 1;
  if (options_.static_shapes && bootstrap.sealed) {
    refuse("ExpertGroup", "static=True needs ranks without credentials, got some with them");
  }
  if (tuning_.choices.empty()) tuning_.choices = {{0, options_.relay, options_.pack}};
  const int threads = environment::threads(bootstrap.hosts.neighbours(shape_.rank) + 1);
  auto kernels = open_kernels(options_.device, threads);

  std::unique_ptr<fabric::Network> network;
  if (spans || (bootstrap.sealed && shape_.ranks() > 1)) {
    // On one host it only admits the ranks.
    const auto link =
        spans ? connect_ucx(*collective, options_, tuning_, bootstrap.sealed) : nullptr;
    ucx_ = link;
    network = admit_ranks(
        link ? link : collective, backend, threads, options_,
        {.peers = bootstrap.hosts.remote(shape_.rank), .eager_bytes = tuning_.eager_bytes});
  }
  held_ = std::make_unique<Resources>(*this, bootstrap, message_bytes, backend, std::move(kernels));
  if (options_.static_shapes) {
    held_->exchange = std::make_unique<StaticExchange>(held_->context, std::move(network));
  } else {
    held_->exchange = std::make_unique<DynamicExchange>(held_->context, held_->launches,
                                                        spans ? std::move(network) : nullptr);
  }
  held_->tracer.join();
}

Engine::~Engine() {
  try {
    close();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): only `close` can report a lost device.
  }
}

std::shared_ptr<Routing> Engine::make_routing(std::int64_t tokens) const {
  auto routing = std::make_shared<Routing>();
  routing->group = identity_;
  routing->shape = shape_;
  routing->tokens = tokens;
  return routing;
}

Engine::Handle Engine::dispatch(const DispatchRequest& request, Start start) {
  const std::scoped_lock lock(mutex_);
  Resources& held = usable("dispatch");
  auto handle = std::make_shared<Operation>();
  Operation& operation = *handle;
  operation.new_routing = make_routing(0);
  read_dispatch(options_, request, operation);
  if (request.padded) check_padded(options_, tuning_.expert_rows, shape_.local(), request);
  observe::admit("dispatch");
  begin(handle, std::move(start), [&](const Outbox& outbox, Stream stream) {
    held.launches.send_tokens(operation, request, outbox, stream);
  });
  return handle;
}

Engine::Handle Engine::follow(Call call, const Followup& request, Start start) {
  const std::scoped_lock lock(mutex_);
  Resources& held = usable(name_of(call));
  auto handle = std::make_shared<Operation>();
  Operation& operation = *handle;
  read_followup(options_, identity_.get(), call, request, operation);
  if (request.late_weights) check_late_weights(options_, tuning_.expert_rows, request);
  begin(handle, std::move(start), [&](const Outbox& outbox, Stream stream) {
    operation.to_experts() ? held.launches.send_rows(operation, outbox, stream)
                           : held.launches.send_replies(operation, outbox, stream);
  });
  return handle;
}

template <class Send>
void Engine::begin(const Handle& handle, Start start, const Send& send) {
  Resources& held = *held_;
  const StreamOrder::Scope scope(held.order, start.stream);
  make_room(*handle, start.stream);
  const observe::Range range(handle->name, " start");
  held.tracer.start(*handle, start.stream);
  handle->stream = start.stream;
  handle->captured = held.fabric.backend().capture(start.stream) != 0;
  handle->deferred = start.deferred;
  handle->inputs = std::move(start.inputs);
  try {
    send(held.exchange->prepare(*handle, start.stream), start.stream);
    held.exchange->post(*handle, start.stream);
  } catch (const InvalidArgument&) {
    throw;
  } catch (...) {  // For lack of memory, say. The peers would wait for this call until the timeout.
    if (shape_.ranks() > 1) {
      held.fabric.end_on_failure(handle->name);
      held.exchange->abort();
    }
    throw;
  }
  held.open.push_back(handle);
  held.tracer.started(*handle, start.stream);
  // Nothing travels, and a graph that replayed meanwhile would overwrite the call's buffers.
  if (options_.static_shapes && shape_.ranks() == 1) conclude(handle, start.stream, true);
}

/// Finishes the open calls that `operation` displaces, and those that nobody will wait for.
void Engine::make_room(const Operation& operation, Stream stream) {
  Resources& held = *held_;
  for (std::size_t i = 0; i < held.open.size();) {
    const Handle other = held.open[i];
    const bool wanted = other.use_count() > 2;  // This copy, the list's, and a caller's.
    const bool full = held.open.size() >= fabric::kMostOpen;
    if (held.exchange->displaces(operation, *other) ||
        (!wanted && (full || held.exchange->ready(*other)))) {
      conclude(other, stream, wanted);
    } else {
      ++i;
    }
  }
  if (held.open.size() >= fabric::kMostOpen) {
    refuse(operation.name, "at most ", fabric::kMostOpen, " calls may be under way; wait for one");
  }
}

void Engine::conclude(const Handle& handle, Stream stream, bool wanted) {
  Resources& held = *held_;
  Operation& operation = *handle;
  if (operation.captured != (held.fabric.backend().capture(stream) != 0)) {
    if (operation.captured && !wanted) {  // Its capture has failed, so it never runs.
      std::erase(held.open, handle);
      return;
    }
    refuse(operation.name, "a call must start and finish both inside CUDA graphs, or both outside;",
           " wait for every handle before a capture begins, and before it ends");
  }
  const observe::Range range(operation.name, " finish");
  held.tracer.finish(operation, stream);
  held.exchange->wait(operation, stream);
  try {
    if (wanted && !operation.failure) {
      if (operation.new_routing) {
        operation.new_routing->lists =
            held.context.allocate_routing({operation.routing->parts().bytes}, kUInt8);
      }
      const Peer* peers = held.exchange->locate_rows(operation, stream);
      operation.to_experts() ? held.launches.receive_rows(operation, peers, stream)
                             : held.launches.add_totals(operation, peers, stream);
    }
  } catch (...) {
    operation.failure = std::current_exception();  // No room for a result; the others go on.
  }
  held.exchange->release(operation, stream);
  // An allocator reuses memory in the order of the stream that made it. Fixed shapes keep no more
  // than that needs, since PyTorch's graph trees refuse live tensors that are not results.
  if (operation.new_routing)
    operation.new_routing->streams = {operation.stream.handle, stream.handle};
  const auto& made_on = operation.routing->streams;
  if (!options_.static_shapes || std::ranges::count(made_on, stream.handle) < std::ssize(made_on)) {
    held.order.keep(operation.routing, stream);
  }
  if (operation.stream.handle != stream.handle) held.order.keep(operation.inputs, stream);
  operation.finished = true;
  operation.inputs.reset();
  std::erase(held.open, handle);
  held.tracer.finished(operation, stream);
}

Outcome Engine::finish(const Handle& handle, Stream stream) {
  const std::scoped_lock lock(mutex_);
  if (!handle || handle->routing->group != identity_) {
    refuse("wait", "the call must have begun in this group");
  }
  if (!handle->finished || held_) {
    const StreamOrder::Scope scope(held(handle->name).order, stream);
    if (!handle->finished) conclude(handle, stream, true);
  }
  if (handle->failure) std::rethrow_exception(handle->failure);
  return handle->outcome;
}

std::shared_ptr<const PlacementMap> Engine::map_placement(
    const std::vector<std::vector<std::int64_t>>& placement) {
  const std::scoped_lock lock(mutex_);
  Resources& held = usable("dispatch");
  if (options_.static_shapes) refuse("dispatch", "a static group takes no placement");
  return std::make_shared<PlacementMap>(placement, shape_, held.fabric.backend(), *held.kernels,
                                        held.fabric.device_timeout());
}

std::shared_ptr<const Routing> Engine::rebuild_routing(std::int64_t tokens, Tensor exports,
                                                       Tensor lists) {
  const std::scoped_lock lock(mutex_);
  const auto routing = make_routing(tokens);
  routing->layout = StaticExchange::layout(usable("combine").context);
  if (!options_.static_shapes || tokens > options_.max_tokens ||
      lists.elements() != routing->parts().bytes ||
      exports.elements() != tokens * routing->export_width()) {
    refuse("combine", "batch must come from this group's dispatch");
  }
  routing->exports = std::move(exports);
  routing->lists = std::move(lists);
  return routing;
}

std::pair<std::int64_t, std::int64_t> Engine::fixed_sizes() {
  const std::scoped_lock lock(mutex_);
  const auto routing = make_routing(0);
  routing->layout = StaticExchange::layout(held("ExpertGroup").context);
  return {routing->layout.rows, routing->parts().bytes};
}

int Engine::parts(std::int64_t tokens) {
  const std::scoped_lock lock(mutex_);
  return usable("apply").exchange->parts(tokens);
}

void Engine::choose(std::vector<Choice> choices) {
  const std::scoped_lock lock(mutex_);
  tuning_.choices = std::move(choices);
}

void Engine::abandon(const std::string& why) {
  const std::scoped_lock lock(mutex_);
  if (!held_ || shape_.ranks() == 1) return;
  held_->fabric.end({why, {shape_.rank}});
  held_->exchange->abort();
}

Engine::Resources& Engine::held(const char* operation) {
  if (!held_) refuse(operation, "the group is closed");
  return *held_;
}

Engine::Resources& Engine::usable(const char* operation) {
  held(operation).fabric.check(operation);
  return *held_;
}

void Engine::check() {
  const std::scoped_lock lock(mutex_);
  Resources& held = usable("check");
  held.order.finish(held.fabric.device_timeout());
  held.exchange->check();
}

ExpertGroupStats Engine::stats() {
  const std::scoped_lock lock(mutex_);
  ExpertGroupStats stats;
  held("stats").exchange->add_stats(stats);
  stats.through_host = held_->fabric.kind() == fabric::Window::Kind::host;
  return stats;
}

std::vector<std::int64_t> Engine::expert_counts(bool reset) {
  const std::scoped_lock lock(mutex_);
  return held("expert_counts").exchange->expert_counts(reset);
}

std::vector<std::vector<int>> Engine::hosts() {
  const std::scoped_lock lock(mutex_);
  return held("hosts").fabric.hosts().members();
}

std::vector<Flight> Engine::flights() {
  const std::scoped_lock lock(mutex_);
  return held("flights").exchange->flights();
}

void Engine::close() {
  if (mutex_.held_here()) {  // By the call that a signal handler has interrupted.
    if (!held_) return;
    held_->fabric.end({"close: a signal handler closed the group", {shape_.rank}});
    held_->exchange->abort();
    return;
  }
  const std::scoped_lock lock(mutex_);
  const auto held = std::move(held_);
  if (!held) return;
  if (observe::on()) held->tracer.leave(held->fabric.cause_of_end());
  held->exchange->close();
  held->order.finish(held->fabric.device_timeout());
  options_.allocator = nullptr;
}

}  // namespace tokenferry::ep
