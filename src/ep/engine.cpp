#include "ep/engine.hpp"

#include <utility>

#include "core/check.hpp"
#include "ep/arguments.hpp"

namespace tokenferry::ep {
namespace {

constexpr std::int64_t kInt = sizeof(std::int32_t);

Choices choices(const TensorView& tensor) {
  return {tensor.data, tensor.dtype, tensor.strides[0], tensor.strides[1]};
}

template <class Item>
Item* as(const TensorView& tensor) {
  return static_cast<Item*>(tensor.data);
}

}  // namespace

/// Orders one call's device work after the last call's, whichever stream that used and however it
/// ended. Calls share windows and tables.
class Engine::Turn {
 public:
  Turn(Engine& engine, Stream stream) : engine_(engine), stream_(stream) {
    engine.backend_->wait(stream, engine.held_->idle);
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    try {
      engine_.backend_->record(engine_.held_->idle, stream_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost device fails the next wait.
    }
  }

 private:
  Engine& engine_;
  Stream stream_;
};

Engine::Engine(ExpertGroupOptions options, Collective& collective,
               std::shared_ptr<device::Backend> backend, std::unique_ptr<Kernels> kernels)
    : options_(std::move(options)),
      shape_{{static_cast<int>(options_.num_experts), collective.size()},
             collective.rank(),
             static_cast<int>(options_.top_k),
             options_.invariant,
             options_.dtype,
             options_.hidden * options_.dtype.bytes()},
      backend_(std::move(backend)),
      held_(std::make_unique<Resources>()),
      notes_(collective.size()) {
  held_->kernels = std::move(kernels);
  held_->idle = backend_->make_event();
  held_->note = backend_->allocate_pinned(std::int64_t{sizeof(BadId)} + Note::bytes(shape_));
  held_->host_tables = backend_->allocate_pinned(HostTables::bytes(shape_));
  held_->device_tables = backend_->allocate(HostTables::bytes(shape_));
  held_->fabric = std::make_unique<fabric::Fabric>(
      collective, backend_,
      fabric::FabricOptions{"ExpertGroup",
                            shared_settings(options_),
                            Note::bytes(shape_),
                            {options_.timeout, options_.interrupt}});
}

Engine::~Engine() {
  try {
    close();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): only `close` can report a lost device.
  }
}

Batch Engine::dispatch(const TensorView& x, const TensorView& ids, const TensorView& weights,
                       Stream stream) {
  const std::scoped_lock lock(mutex_);
  Resources& held = open("dispatch");
  check_dispatch(options_, x, ids, weights);
  const Turn turn(*this, stream);
  const std::int64_t tokens = x.shape[0];
  send_tokens(x, ids, weights, stream);

  // These sizes are known already, so the device works while they are allocated.
  Batch batch;
  const std::int64_t local = shape_.placement.count(shape_.rank);
  batch.offsets = options_.allocator({local + 1}, kInt32);
  batch.counts = options_.allocator({local}, kInt32);

  drain(stream);
  if (note()->counts()[shape_.bad_bin()] > 0) {
    const BadId bad = *first_bad();
    refuse("dispatch", "topk_ids must be from -1 to ", options_.num_experts - 1, ", got ", bad.id,
           " at [", bad.position / shape_.top_k, ", ", bad.position % shape_.top_k, "]");
  }
  trade_notes("dispatch", {Call::dispatch, batches_ + 1, tokens});

  const auto routing = std::make_shared<Routing>();
  const Census& census = routing->census =
      take_census(shape_, options_.expert_alignment, notes_, {shape_, held.host_tables.get()});
  routing->group = identity_;
  routing->batch = ++batches_;
  routing->tokens = tokens;
  const std::int64_t terms = (tokens * shape_.top_k) + (census.replies_out * shape_.reply_width());
  routing->lists = options_.allocator({terms, sizeof(Term)}, kUInt8);
  batch.x = options_.allocator({census.rows, options_.hidden}, options_.dtype);
  batch.weights = options_.allocator({census.rows}, kFloat32);
  batch.group_tokens = census.group_tokens;
  batch.routing = routing;
  held.in_use.insert(routing);
  receive_tokens(x, batch, stream);
  return batch;
}

/// Numbers the slots, and puts them and the rows that other ranks need in the outbox.
void Engine::send_tokens(const TensorView& x, const TensorView& ids, const TensorView& weights,
                         Stream stream) {
  Resources& held = *held_;
  const std::int64_t tokens = x.shape[0];
  const bool alone = shape_.placement.ranks == 1;
  const std::int64_t rows_at = shape_.outbox_rows_at(tokens);
  std::byte* outbox = held.fabric->outbox(rows_at + (alone ? 0 : tokens * shape_.outbox_stride()));

  const std::int64_t scratch_bytes = (tokens + held.kernels->route_scratch(shape_, tokens)) * kInt;
  if (!held.route_scratch.holds(scratch_bytes)) drain(stream);
  auto* exported = held.route_scratch.reserve<std::int32_t>(*backend_, scratch_bytes);
  held.kernels->route({.shape = shape_,
                       .tokens = tokens,
                       .ids = choices(ids),
                       .weights = choices(weights),
                       .scratch = exported + tokens,
                       .slots = reinterpret_cast<Slot*>(outbox),
                       .exported = exported,
                       .counts = reinterpret_cast<std::int32_t*>(note() + 1),
                       .first_bad = first_bad()},
                      stream);
  if (alone) return;
  held.kernels->spread({.sources = sources(x),
                        .ranks = 1,
                        .arrivals = tokens,
                        .targets = exported,
                        .width = 1,
                        .out = outbox + rows_at,
                        .out_stride = shape_.outbox_stride(),
                        .out_rows = tokens,
                        .row_bytes = shape_.row_bytes},
                       stream);
}

/// Reads this rank's rows from `x` and the peers' outboxes straight into the batch.
void Engine::receive_tokens(const TensorView& x, const Batch& batch, Stream stream) {
  Resources& held = *held_;
  const Routing& routing = *batch.routing;
  const int ranks = shape_.placement.ranks;
  const HostTables host(shape_, held.host_tables.get());
  for (int rank = 0; rank < ranks; ++rank) {
    const std::byte* outbox = held.fabric->outbox_of(rank);
    host.peers[rank].slots = reinterpret_cast<const Slot*>(outbox);
    host.peers[rank].rows = outbox + shape_.outbox_rows_at(host.peers[rank].tokens);
  }
  const std::int64_t arrivals = ranks * routing.census.most_tokens;
  auto* targets = held.targets.reserve<std::int32_t>(*backend_, arrivals * shape_.top_k * kInt);
  upload_tables(stream);

  const HostTables tables(shape_, held.device_tables.get());
  held.kernels->resolve({.shape = shape_,
                         .arrivals = arrivals,
                         .tokens = routing.tokens,
                         .peers = tables.peers,
                         .first_rows = tables.first_rows,
                         .offsets = tables.offsets,
                         .counts = tables.counts,
                         .targets = targets,
                         .replies = routing.replies(shape_.top_k),
                         .totals = routing.totals(),
                         .batch_weights = as<float>(batch.weights),
                         .batch_offsets = as<std::int32_t>(batch.offsets),
                         .batch_counts = as<std::int32_t>(batch.counts)},
                        stream);
  held.kernels->spread({.sources = sources(x),
                        .ranks = ranks,
                        .arrivals = arrivals,
                        .targets = targets,
                        .width = shape_.top_k,
                        .out = as<std::byte>(batch.x),
                        .out_stride = shape_.row_bytes,
                        .out_rows = routing.census.rows,
                        .row_bytes = shape_.row_bytes},
                       stream);
  if (routing.census.padding > 0) {
    held.kernels->pad({shape_.placement.count(shape_.rank), tables.offsets, tables.counts,
                       as<std::byte>(batch.x), shape_.row_bytes, as<float>(batch.weights)},
                      stream);
  }
}

Tensor Engine::combine(const TensorView& expert_out, const Batch& batch, CombineOptions options) {
  const std::scoped_lock lock(mutex_);
  Resources& held = open("combine");
  if (!batch.routing || batch.routing->group != identity_) {
    refuse("combine", "batch must come from this group's dispatch");
  }
  const Routing& routing = *batch.routing;
  check_combine(options_, expert_out, routing.census.rows);
  Tensor y = options_.allocator({routing.tokens, options_.hidden}, options_.dtype);

  const Turn turn(*this, options.stream);
  if (shape_.placement.ranks > 1) trade_replies(expert_out, routing, options);
  held.in_use.insert(batch.routing);
  held.kernels->sum({.sources = sources(expert_out),
                     .terms = routing.totals(),
                     .width = shape_.top_k,
                     .weighted = options.weighted,
                     .dtype = shape_.dtype,
                     .out = as<std::byte>(y),
                     .out_stride = shape_.row_bytes,
                     .out_rows = routing.tokens,
                     .row_bytes = shape_.row_bytes},
                    options.stream);
  return y;
}

/// Sums what goes back to other ranks into the outbox, and finds their replies to this one.
void Engine::trade_replies(const TensorView& expert_out, const Routing& routing,
                           CombineOptions options) {
  Resources& held = *held_;
  const Census& census = routing.census;
  const std::int64_t stride = shape_.outbox_stride();
  held.kernels->sum({.sources = sources(expert_out),
                     .terms = routing.replies(shape_.top_k),
                     .width = shape_.reply_width(),
                     .weighted = options.weighted,
                     .dtype = shape_.dtype,
                     .out = held.fabric->outbox(census.replies_out * stride),
                     .out_stride = stride,
                     .out_rows = census.replies_out,
                     .row_bytes = shape_.row_bytes},
                    options.stream);
  drain(options.stream);
  const Call call = options.weighted ? Call::combine : Call::unweighted_combine;
  trade_notes("combine", {call, routing.batch, routing.tokens});

  const HostTables host(shape_, held.host_tables.get());
  for (int rank = 0; rank < shape_.placement.ranks; ++rank) {
    host.peers[rank].rows = held.fabric->outbox_of(rank) + (census.first_reply_at[rank] * stride);
  }
  upload_tables(options.stream);
  stats_.replies_sent += census.replies_out;
  stats_.replies_received += census.replies_in;
}

void Engine::trade_notes(const char* operation, const Note& mine) {
  *note() = mine;
  held_->fabric->exchange(operation, {reinterpret_cast<const std::byte*>(note()),
                                      static_cast<std::size_t>(Note::bytes(shape_))});
  for (int rank = 0; rank < shape_.placement.ranks; ++rank) {
    notes_[rank] = reinterpret_cast<const Note*>(held_->fabric->note_of(rank));
  }
  check_same_call(operation, notes_);
}

void Engine::upload_tables(Stream stream) {
  held_->kernels->upload(
      {held_->device_tables.get(), held_->host_tables.get(), HostTables::bytes(shape_)}, stream);
}

/// Waits until the device has done all that this group has queued.
void Engine::drain(Stream stream) {
  backend_->record(held_->idle, stream);
  backend_->finish(held_->idle, options_.timeout);
  held_->in_use.clear();
}

Sources Engine::sources(const TensorView& own) const {
  return {shape_.rank, as<std::byte>(own), own.strides[0] * shape_.dtype.bytes(),
          HostTables(shape_, held_->device_tables.get()).peers, shape_.outbox_stride()};
}

BadId* Engine::first_bad() const { return reinterpret_cast<BadId*>(held_->note.get()); }

Note* Engine::note() const { return reinterpret_cast<Note*>(first_bad() + 1); }

Engine::Resources& Engine::open(const char* operation) {
  if (!held_) refuse(operation, "the group is closed");
  held_->fabric->check(operation);
  return *held_;
}

void Engine::check() {
  const std::scoped_lock lock(mutex_);
  backend_->finish(open("check").idle, options_.timeout);
}

ExpertGroupStats Engine::stats() {
  const std::scoped_lock lock(mutex_);
  if (!held_) refuse("stats", "the group is closed");
  stats_.buffer_bytes = held_->fabric->window_bytes() + held_->route_scratch.bytes() +
                        held_->targets.bytes() + HostTables::bytes(shape_);
  stats_.through_host = held_->fabric->kind() == fabric::Window::Kind::host;
  return stats_;
}

void Engine::close() {
  const std::scoped_lock lock(mutex_);
  const auto held = std::move(held_);
  options_.allocator = nullptr;
  if (held) backend_->finish(held->idle, options_.timeout);
}

}  // namespace tokenferry::ep
