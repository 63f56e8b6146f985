#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include "record/format.hpp"
#include "record/key_ring.hpp"

namespace tokenferry::record {

struct Subject {
  Digest chunk_key;
  std::uint32_t layer;
  std::uint32_t raw_bytes;
};

/// Issues the seal contexts of one transfer, on one thread.
///
/// A writer seals under a key of its own, derived from a fresh random salt, and counts its nonces.
/// One lasts for a single save, so no key meets a nonce twice across threads, forks or restarts.
class SealContexts {
 public:
  /// It writes with `cipher`. Unless that is none, it reads records of either cipher.
  SealContexts(TenantKeys keys, Codec codec, Cipher cipher)
      : keys_(std::move(keys)), codec_(codec), cipher_(cipher) {}
  /// A copy, or what a move leaves behind, would issue the same nonces again.
  SealContexts(const SealContexts&) = delete;
  SealContexts& operator=(const SealContexts&) = delete;
  ~SealContexts() = default;

  /// Its `record_bytes` is for the writer to fill in.
  SealContext to_write(const Subject& subject);

  /// `record_bytes` is 0 if the header does not fit, so that every segment fails. Whether a record
  /// must be sealed is the reader's choice and never the header's.
  SealContext to_read(const Subject& subject, std::span<const std::byte> record);

 private:
  SealContext issue(const Subject& subject, const Header& header);

  TenantKeys keys_;
  Codec codec_;
  Cipher cipher_;
  Digest salt_{};
  std::uint64_t serial_ = 0;
  // By key id, salt and cipher.
  std::map<std::tuple<std::uint32_t, Digest, Cipher>, SecretKey> writer_keys_;
};

}  // namespace tokenferry::record
