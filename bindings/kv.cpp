#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

#include "areas.hpp"
#include "core/check.hpp"
#include "core/interrupt.hpp"
#include "device_requests.hpp"
#include "integers.hpp"
#include "kv/cache/tiers/remote_queue.hpp"
#include "kv/client/drop.hpp"
#include "kv/client/shared_cache.hpp"
#include "kv/client/store.hpp"
#include "kv/client/torch/hardware.hpp"
#include "process_owned.hpp"
#include "tokenferry/kv_store.hpp"
#include "torch.hpp"

namespace tokenferry::python {
namespace {

using namespace nb::literals;

using PageObjects = std::vector<std::vector<nb::object>>;
using Extra = std::map<std::int64_t, nb::bytes>;

/// With what only the Python package can give a store.
struct StoreOptions : KVStoreOptions {
  std::shared_ptr<kv::RemoteQueue> remote;
  std::optional<kv::torch::Workers> workers;  ///< Those of the torch back end.
  bool moves_kv = true;
};

/// `rows` is a `Rows` of the torch back end, by whose address its workers will know the tensor.
TensorView view_of_rows(const char* operation, const char* name, nb::handle rows) {
  const auto shape = nb::cast<std::vector<std::int64_t>>(rows.attr("shape"));
  const auto strides = nb::cast<std::vector<std::int64_t>>(rows.attr("strides"));
  if (shape.size() > TensorView::kMaxDims) {
    refuse(operation, name, " must have at most ", TensorView::kMaxDims, " dimensions, got ",
           shape.size());
  }
  TensorView view{rows.ptr(), view_of(operation, name, rows.attr("blank")).dtype, Device{},
                  static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  std::ranges::copy(strides, view.strides.begin());
  return view;
}

Pages views_of(const char* operation, const PageObjects& layers, bool as_rows) {
  const auto view = as_rows ? view_of_rows : view_of;
  Pages pages;
  for (const auto& tensors : layers) {
    const auto name = concat("pages[", pages.size(), "]");
    auto& views = pages.emplace_back();
    for (const auto& tensor : tensors) views.push_back(view(operation, name.c_str(), tensor));
  }
  return pages;
}

kv::PageCheck watch(const PageObjects& layers, bool as_rows) {
  const auto watches = std::make_shared<std::vector<std::vector<StorageWatch>>>();
  for (const auto& tensors : layers) {
    auto& own = watches->emplace_back();
    for (const auto& tensor : tensors)
      own.emplace_back(as_rows ? nb::object(tensor.attr("tensor")) : tensor);
  }
  return [watches](std::size_t layer) {
    return std::ranges::all_of((*watches)[layer], &StorageWatch::in_place);
  };
}

KeyScope scope_of(const nb::bytes& tenant, const Extra& extra) {
  KeyScope scope{text_of(tenant)};
  for (const auto& [position, bytes] : extra) scope.extra[position] = text_of(bytes);
  return scope;
}

/// The ids of each layer group.
class PageIds {
 public:
  PageIds(const char* operation, const std::vector<nb::handle>& lists) {
    for (const nb::handle list : lists)
      values.push_back(owners_.emplace_back(operation, "page_ids", list).values());
  }

  GroupPageIds values;

 private:
  std::deque<Integers> owners_;
};

/// The caller's stream. A store with workers has no `device`, and trades events instead.
Stream stream_of(std::optional<Device> device, kv::torch::Handle& event) {
  return device ? current_stream(*device) : Stream{&event};
}

/// Python runs signal handlers on the main thread alone, so no other needs the GIL for this.
void run_signal_handlers() {
  if (gettid() != getpid()) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// Makes a call that may wait: other threads run meanwhile, and Ctrl-C ends it.
template <class Call>
auto waiting(const Call& call) {
  const InterruptScope scope(run_signal_handlers);
  return without_gil(call);
}

struct OwnedHit {
  explicit OwnedHit(Hit found) : hit("Hit", std::make_unique<Hit>(std::move(found))) {}

  ProcessOwned<Hit> hit;
};

struct DeviceTransfer {
  DeviceTransfer(Transfer started, std::optional<Device> device)
      : transfer("Transfer", std::make_unique<Transfer>(std::move(started))), device(device) {}

  ProcessOwned<Transfer> transfer;
  std::optional<Device> device;

  /// Returns the event that the caller must still make its stream wait for, or None.
  [[nodiscard]] nb::object wait_layer(std::int64_t layer) const {
    const Transfer& own = *transfer;
    kv::torch::Handle event;
    const Stream stream = stream_of(device, event);
    waiting([&] { own.wait_layer(layer, stream); });
    return take_back(event);
  }
};

/// Lines for Python's log. The store's threads never take the GIL, so they wait here for a call.
class Warnings {
 public:
  void add(const std::string& line) {
    const std::scoped_lock lock(mutex_);
    if (lines_.size() < kMost) lines_.push_back(line);
  }

  std::vector<nb::bytes> take() {
    const std::scoped_lock lock(mutex_);
    std::vector<nb::bytes> lines;
    for (const auto& line : std::exchange(lines_, {})) lines.emplace_back(line.data(), line.size());
    return lines;
  }

 private:
  static constexpr std::size_t kMost = 100;
  std::mutex mutex_;
  std::vector<std::string> lines_;
};

class Store {
 public:
  Store(PageObjects pages, const StoreOptions& options)
      : pages_(std::move(pages)),
        store_(make(views_of("KVStore", pages_, options.workers.has_value()), options)) {
    if (!options.workers) device_ = view_of("KVStore", "pages", pages_[0][0]).device;
    rebind(pages_);  // The store has accepted them, so they have memory to watch.
  }

  DeviceTransfer save(nb::handle tokens, const std::vector<nb::handle>& page_ids,
                      const nb::bytes& tenant, const Extra& extra, nb::handle ready) {
    const Integers token_values("save", "tokens", tokens);
    const PageIds ids("save", page_ids);
    const KeyScope scope = scope_of(tenant, extra);
    auto event = hand_over(ready);
    const Stream stream = stream_of(device_, event);
    return {waiting([&] {
              return store_->save_groups(token_values.values(), ids.values, scope, stream);
            }),
            device_};
  }

  OwnedHit lookup(nb::handle tokens, const nb::bytes& tenant, const Extra& extra) {
    const Integers token_values("lookup", "tokens", tokens);
    const KeyScope scope = scope_of(tenant, extra);
    return OwnedHit(waiting([&] { return store_->lookup(token_values.values(), scope); }));
  }

  std::int64_t pin(nb::handle tokens, double seconds, const nb::bytes& tenant, const Extra& extra) {
    const Integers token_values("pin", "tokens", tokens);
    const KeyScope scope = scope_of(tenant, extra);
    return waiting([&] { return store_->pin(token_values.values(), Seconds(seconds), scope); });
  }

  std::map<std::string, std::int64_t> drop(const nb::bytes& tenant, bool unattributed) {
    const std::string name = text_of(tenant);
    return kv::counts_of(waiting([&] { return store_->drop(name, unattributed); }));
  }

  DeviceTransfer load(const OwnedHit& hit, const std::vector<nb::handle>& page_ids,
                      std::int64_t start, std::optional<std::int64_t> stop, nb::handle ready,
                      std::vector<std::int64_t> group_starts) {
    const PageIds ids("load", page_ids);
    auto event = hand_over(ready);
    const LoadOptions options{start, stop, stream_of(device_, event), std::move(group_starts)};
    // The copy is made under the GIL: another thread may release the hit.
    return {
        waiting([&, held = *hit.hit] { return store_->load_groups(held, ids.values, options); }),
        device_};
  }

  void rebind(PageObjects pages) {
    const Pages views = views_of("rebind", pages, !device_);
    const auto in_place = watch(pages, !device_);
    waiting([&] {
      const std::scoped_lock lock(binding_);
      store_->rebind(views, in_place);
      pages_.swap(pages);
    });
  }

  void close() {
    PageObjects released;
    waiting([&] {
      const std::scoped_lock lock(binding_);
      store_->close();
      pages_.swap(released);
    });
    free_dropped();
  }

  kv::Store* operator->() { return store_.get(); }
  std::vector<nb::bytes> take_warnings() { return warnings_.take(); }

 private:
  std::unique_ptr<kv::Store> make(const Pages& pages, StoreOptions options) {
    options.log = [this](const std::string& line) { warnings_.add(line); };
    auto hardware =
        options.workers ? kv::torch::hardware(*options.workers, options) : kv::Hardware{};
    if (!options.moves_kv) hardware.make_mover = nullptr;
    return without_gil(
        [&] { return std::make_unique<kv::Store>(pages, options, hardware, options.remote); });
  }

  Warnings warnings_;
  InterruptibleMutex binding_;  // Keeps `pages_` the tensors that the store uses.
  PageObjects pages_;           // Before `store_`, so that they outlive its transfers.
  std::unique_ptr<kv::Store> store_;
  std::optional<Device> device_;
};

std::map<std::string, std::int64_t> stats_of(Store& store) {
  const auto stats = waiting([&] { return store->stats(); });
  std::map<std::string, std::int64_t> all{{"pool_bytes", stats.pool_bytes},
                                          {"raw_bytes", stats.raw_bytes},
                                          {"stored_bytes", stats.stored_bytes},
                                          {"staging_bytes", stats.staging_bytes},
                                          {"chunks", stats.chunks},
                                          {"leased_chunks", stats.leased_chunks},
                                          {"saved_chunks", stats.saved_chunks},
                                          {"skipped_chunks", stats.skipped_chunks},
                                          {"evicted_chunks", stats.evicted_chunks},
                                          {"lookup_tokens", stats.lookup_tokens},
                                          {"hit_tokens", stats.hit_tokens},
                                          {"pinned", stats.pinned}};
  const auto add = [&](const std::string& name, const TierStats& tier) {
    all[name + "_written_chunks"] = tier.written_chunks;
    all[name + "_unwritten_chunks"] = tier.unwritten_chunks;
    all[name + "_loaded_chunks"] = tier.loaded_chunks;
    all[name + "_errors"] = tier.errors;
  };
  if (stats.connected) all["connected"] = *stats.connected ? 1 : 0;
  if (stats.remote) add("remote", *stats.remote);
  if (stats.disk) {
    add("disk", *stats.disk);
    all["disk_chunks"] = stats.disk->chunks;
    all["disk_capacity_bytes"] = stats.disk->capacity_bytes;
    all["disk_bytes"] = stats.disk->stored_bytes;
    all["disk_evicted_chunks"] = stats.disk->evicted_chunks;
  }
  return all;
}

}  // namespace

void bind_kv(nb::module_& module) {
  using Options = StoreOptions;
  nb::class_<Options>(module, "KVStoreOptions")
      .def(nb::init<>())
      .def_rw("model", &Options::model)
      .def_rw("shard_index", &Options::shard_index)
      .def_rw("shard_count", &Options::shard_count)
      .def_rw("page_tokens", &Options::page_tokens)
      .def_rw("chunk_tokens", &Options::chunk_tokens)
      .def_rw("capacity", &Options::capacity)
      .def_rw("pack", &Options::pack)
      .def_rw("seal", &Options::seal)
      .def_rw("disk_capacity", &Options::disk_capacity)
      .def_rw("short_loads_pass", &Options::short_loads_pass)
      .def_rw("remote", &Options::remote)
      .def_rw("workers", &Options::workers)
      .def_rw("moves_kv", &Options::moves_kv)
      .def(
          "set_cache", [](Options& self, const nb::bytes& path) { self.cache = text_of(path); },
          "path"_a)
      .def(
          "add_group",
          [](Options& self, std::vector<std::int64_t> layers,
             std::optional<std::int64_t> page_tokens, std::optional<std::int64_t> window,
             bool state) {
            self.groups.push_back({std::move(layers), page_tokens, window, state});
          },
          "layers"_a, "page_tokens"_a.none(), "window"_a.none(), "state"_a)
      .def(
          "set_quota",
          [](Options& self, const nb::bytes& tenant, std::optional<std::int64_t> pool,
             std::optional<std::int64_t> rate, std::optional<std::int64_t> reserved) {
            self.quotas[text_of(tenant)] = {pool, rate, reserved};
          },
          "tenant"_a, "pool"_a.none(), "rate"_a.none(), "reserved"_a.none())
      .def(
          "set_disk", [](Options& self, const nb::bytes& path) { self.disk = text_of(path); },
          "path"_a)
      .def(
          "set_key_file",
          [](Options& self, const nb::bytes& path) { self.key_file = text_of(path); }, "path"_a);

  nb::class_<OwnedHit>(module, "Hit")
      .def("tokens", [](const OwnedHit& self) { return self.hit->tokens(); })
      .def("stops", [](const OwnedHit& self) { return self.hit->stops(); })
      .def("shared_tokens", [](const OwnedHit& self) { return self.hit->shared_tokens(); })
      .def("pooled_tokens",
           [](const OwnedHit& self) { return kv::Store::pooled_tokens(*self.hit); })
      .def("release", [](const OwnedHit& self) {
        if (!self.hit.inherited()) self.hit->release();
      });

  nb::class_<DeviceTransfer>(module, "Transfer")
      .def("wait_layer", &DeviceTransfer::wait_layer, "layer"_a)
      .def("wait", [](const DeviceTransfer& self) { waiting([&] { self.transfer->wait(); }); })
      .def("done", [](const DeviceTransfer& self) { return self.transfer->done(); })
      .def("tier_bytes",
           [](const DeviceTransfer& self) { return kv::Store::tier_bytes(*self.transfer); })
      .def("cancel", [](const DeviceTransfer& self) { waiting([&] { self.transfer->cancel(); }); });

  nb::class_<Store>(module, "KVStore")
      .def(nb::init<PageObjects, const Options&>(), "pages"_a, "options"_a)
      .def("save", &Store::save, "tokens"_a, "page_ids"_a, "tenant"_a, "extra"_a,
           "ready"_a.none() = nb::none())
      .def("lookup", &Store::lookup, "tokens"_a, "tenant"_a, "extra"_a)
      .def("pin", &Store::pin, "tokens"_a, "seconds"_a, "tenant"_a, "extra"_a)
      .def("drop", &Store::drop, "tenant"_a, "unattributed"_a)
      .def("load", &Store::load, "hit"_a, "page_ids"_a, "start"_a, "stop"_a.none(),
           "ready"_a.none(), "group_starts"_a)
      .def("rebind", &Store::rebind, "pages"_a)
      .def("flush", [](Store& self) { return waiting([&] { return self->flush(); }); })
      .def("reset", [](Store& self) { waiting([&] { self->reset(); }); })
      .def("reload_keys", [](Store& self) { waiting([&] { self->reload_keys(); }); })
      .def("hurry", [](Store& self) { self->hurry(); })
      .def(
          "abort",
          [](Store& self, const std::string& cause, bool with_saves) {
            self->abort(cause, with_saves);
          },
          "cause"_a, "with_saves"_a)
      .def("salt", [](Store& self) { return self->shared_cache().salt(); })
      .def(
          "set_salt", [](Store& self, std::uint64_t salt) { self->shared_cache().set_salt(salt); },
          "salt"_a)
      .def("stats", stats_of)
      .def("take_warnings", &Store::take_warnings)
      .def("close", &Store::close);
}

}  // namespace tokenferry::python
