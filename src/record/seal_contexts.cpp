#include "record/seal_contexts.hpp"

#include <bit>
#include <cstring>

namespace tokenferry::record {

SealContext SealContexts::to_write(const Subject& subject) {
  Header header{};
  header.version = kVersion;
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
  const bool fits = header.version == kVersion && header.cipher == cipher_ &&
                    header.record_bytes == record.size() && header.raw_bytes == subject.raw_bytes &&
                    (cipher_ == Cipher::none || keys_.sealing.contains(header.key_id));
  return fits ? issue(subject, header) : SealContext{};
}

SealContext SealContexts::issue(const Subject& subject, const Header& header) {
  SealContext context{};
  context.identity.header = header;
  context.identity.layer = subject.layer;
  std::memcpy(context.identity.chunk_key, subject.chunk_key.data(), subject.chunk_key.size());
  if (!context.sealed()) return context;
  const std::pair writer(header.key_id, std::bit_cast<Digest>(header.salt));
  auto known = writer_keys_.find(writer);
  if (known == writer_keys_.end()) {
    const Digest key =
        hkdf_sha256(keys_.sealing.at(writer.first), writer.second, "tokenferry record");
    known = writer_keys_.emplace(writer, key).first;
  }
  std::memcpy(context.key, known->second.bytes().data(), sizeof context.key);
  return context;
}

}  // namespace tokenferry::record
