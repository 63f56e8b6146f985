#include "record/seal_contexts.hpp"

#include <bit>
#include <cstring>

namespace tokenferry::record {

SealContext SealContexts::to_write(const Subject& subject) {
  Header header{};
  header.version = version_for(cipher_);
  header.codec = codec_;
  header.cipher = cipher_;
  header.raw_bytes = subject.raw_bytes;
  if (cipher_ != Cipher::none) {
    if (serial_ == 0) salt_ = random_key();
    header.key_id = keys_.sealing.rbegin()->first;
    header.serial = serial_++;
    std::memcpy(header.salt, salt_.data(), sizeof header.salt);
  }
  return issue(subject, header);
}

SealContext SealContexts::to_read(const Subject& subject, std::span<const std::byte> record) {
  Header header{};
  if (record.size() < sizeof header) return {};
  std::memcpy(&header, record.data(), sizeof header);
  const bool sealed =
      (header.cipher == Cipher::chacha20_poly1305 || header.cipher == Cipher::aes256_gcm) &&
      keys_.sealing.contains(header.key_id);
  const bool fits = header.version == version_for(header.cipher) &&
                    header.record_bytes == record.size() && header.raw_bytes == subject.raw_bytes &&
                    (cipher_ == Cipher::none ? header.cipher == Cipher::none : sealed);
  return fits ? issue(subject, header) : SealContext{};
}

SealContext SealContexts::issue(const Subject& subject, const Header& header) {
  SealContext context{};
  context.identity.header = header;
  context.identity.layer = subject.layer;
  std::memcpy(context.identity.chunk_key, subject.chunk_key.data(), subject.chunk_key.size());
  if (!context.sealed()) return context;
  const auto salt = std::bit_cast<Digest>(header.salt);
  const std::tuple writer(header.key_id, salt, header.cipher);
  auto known = writer_keys_.find(writer);
  if (known == writer_keys_.end()) {
    // No key serves two ciphers, whatever a header claims.
    const char* purpose =
        header.cipher == Cipher::aes256_gcm ? "tokenferry record 2" : "tokenferry record";
    const Digest key = hkdf_sha256(keys_.sealing.at(header.key_id), salt, purpose);
    known = writer_keys_.emplace(writer, key).first;
  }
  std::memcpy(context.key, known->second.bytes().data(), sizeof context.key);
  return context;
}

}  // namespace tokenferry::record
