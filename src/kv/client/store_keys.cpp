#include "kv/client/store_keys.hpp"

#include <cstdio>
#include <utility>

#include "observe/hooks.hpp"

namespace tokenferry::kv {
namespace {

record::KeyRing read_store_ring(const char* operation, const std::string& path) {
  auto ring = record::KeyRing::read(operation, path);
  if (ring.role() == KeyRole::auditor)
    throw AccessDenied(
        concat(operation, ": key_file ", path, " is an auditor's, which opens no KV"));
  return ring;
}

record::KeyRing ring_for(const KVStoreOptions& options, bool tiered) {
  if (options.key_file) return read_store_ring("KVStore", *options.key_file);
  return tiered ? record::KeyRing::blank() : record::KeyRing::random();
}

}  // namespace

StoreKeys::StoreKeys(const KVStoreOptions& options, bool tiered)
    : ring_(std::make_shared<const record::KeyRing>(ring_for(options, tiered))),
      audit_(*ring_),
      log_(options.log) {
  std::error_code ignored;
  if (options.key_file && std::filesystem::is_regular_file(*options.key_file, ignored))
    file_ = std::filesystem::absolute(*options.key_file, ignored);
}

void StoreKeys::reload(const char* operation) try {
  if (!file_) return;
  if (std::error_code ignored; !std::filesystem::is_regular_file(*file_, ignored)) {
    const auto line = concat(operation, ": key_file ", file_->string(),
                             " is gone, so the store keeps the keys that it has");
    if (log_) {
      log_(line);
    } else {
      std::fputs(concat("tokenferry: ", line, "\n").c_str(), stderr);
    }
    return;
  }
  auto read = std::make_shared<const record::KeyRing>(read_store_ring(operation, *file_));
  const std::scoped_lock lock(mutex_);
  if (read->id() != ring_->id()) {
    throw AccessDenied(concat(operation, ": key_file ", file_->string(),
                              " is now of another key ring; make the store again"));
  }
  if (read->generation() != ring_->generation() && observe::on())
    observe::post(
        {observe::KeyEvent{"use", std::nullopt, record::to_hex(read->id()).substr(0, 16)}});
  ring_ = std::move(read);
} catch (const Error&) {
  observe::post_refusal(operation, nullptr, "its key file");  // A path may name a tenant.
  throw;
}

}  // namespace tokenferry::kv
