#include "tokenferry/kv_store.hpp"

#include <numeric>
#include <utility>

#include "kv/client/store.hpp"

namespace tokenferry {

std::vector<std::int64_t> Hit::stops() const {
  std::vector<std::int64_t> stops =
      stops_ ? *stops_ : std::vector<std::int64_t>(tokens_ / chunk_tokens_);
  if (!stops_) std::iota(stops.begin(), stops.end(), 1);
  for (std::int64_t& stop : stops) stop *= chunk_tokens_;
  return stops;
}

Transfer::Transfer(std::shared_ptr<kv::Job> job) : job_(std::move(job)) {}
void Transfer::wait_layer(std::int64_t layer, Stream stream) const {
  job_->wait_layer(layer, stream);
}
void Transfer::wait() const { job_->wait(); }
bool Transfer::done() const { return job_->done(); }
void Transfer::cancel() const { job_->cancel(); }

KVStore::KVStore(const Pages& pages, const KVStoreOptions& options)
    : store_(std::make_unique<kv::Store>(pages, options, kv::Hardware{})) {}

KVStore::KVStore(KVStore&&) noexcept = default;
KVStore& KVStore::operator=(KVStore&&) noexcept = default;
KVStore::~KVStore() = default;

Transfer KVStore::save(std::span<const std::int32_t> tokens, std::span<const std::int32_t> page_ids,
                       const KeyScope& scope, Stream stream) {
  return store_->save(tokens, page_ids, scope, stream);
}

Transfer KVStore::save_groups(std::span<const std::int32_t> tokens, const GroupPageIds& page_ids,
                              const KeyScope& scope, Stream stream) {
  return store_->save_groups(tokens, page_ids, scope, stream);
}

Hit KVStore::lookup(std::span<const std::int32_t> tokens, const KeyScope& scope) {
  return store_->lookup(tokens, scope);
}

Transfer KVStore::load(const Hit& hit, std::span<const std::int32_t> page_ids,
                       const LoadOptions& options) {
  return store_->load(hit, page_ids, options);
}

Transfer KVStore::load_groups(const Hit& hit, const GroupPageIds& page_ids,
                              const LoadOptions& options) {
  return store_->load_groups(hit, page_ids, options);
}

std::int64_t KVStore::pin(std::span<const std::int32_t> tokens, std::chrono::duration<double> time,
                          const KeyScope& scope) {
  return store_->pin(tokens, time, scope);
}

std::map<std::string, Erased> KVStore::drop(const std::string& tenant, bool unattributed) {
  std::map<std::string, Erased> all;
  for (const auto& [tier, one] : store_->drop(tenant, unattributed))
    all[tier] = {one.chunks, one.bytes};
  return all;
}

bool KVStore::flush() { return store_->flush(); }
void KVStore::rebind(const Pages& pages) { store_->rebind(pages); }
void KVStore::reset() { store_->reset(); }
KVStoreStats KVStore::stats() const { return store_->stats(); }
void KVStore::close() { store_->close(); }

}  // namespace tokenferry
