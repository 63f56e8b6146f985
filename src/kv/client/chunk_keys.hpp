#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kv/client/layout.hpp"
#include "tokenferry/kv_store.hpp"

namespace tokenferry::kv {

/// Names chunks. The length of every field that can vary comes before it; numbers are
/// little-endian:
///
///   root   = HMAC(the tenant's naming key, model, layout, token counts, shard, groups, tenant)
///   key[i] = SHA-256(root, key[i - 1], chunk i's tokens, the extras that start in it)
///
/// The root is in every link, so knowing one key does not let anyone test a guess at the next
/// chunk. docs/reference/formats.md is the specification.
class ChunkKeys {
 public:
  ChunkKeys(const KVStoreOptions& options, const Layout& layout);

  /// One key for each whole chunk. Refuses negative tokens and positions.
  [[nodiscard]] std::vector<Key> of(const char* operation, const record::Digest& naming_key,
                                    std::span<const std::int32_t> tokens,
                                    const KeyScope& scope) const;

 private:
  [[nodiscard]] std::vector<Key> chain(const char* operation, const record::Digest& naming_key,
                                       std::span<const std::int32_t> tokens,
                                       const KeyScope& scope) const;

  std::int64_t chunk_tokens_;
  std::vector<std::byte> common_;  // The root's fields before the tenant.
};

}  // namespace tokenferry::kv
