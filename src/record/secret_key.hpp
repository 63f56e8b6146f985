#pragma once

#include <memory>

#include "core/secret_memory.hpp"
#include "record/digest.hpp"

namespace tokenferry::record {

/// A key in secret memory, which its copies share. Make one within `with_wiped_stack`.
class SecretKey {
 public:
  explicit SecretKey(const Digest& key = {})
      : key_(std::allocate_shared<Digest>(SecretAllocator<Digest>(), key)) {}

  [[nodiscard]] const Digest& bytes() const { return *key_; }
  // NOLINTNEXTLINE(misc-explicit-constructor): it stands in for a key, without a copy.
  operator const Digest&() const { return *key_; }
  bool operator==(const SecretKey& other) const { return *key_ == *other.key_; }

 private:
  std::shared_ptr<const Digest> key_;
};

}  // namespace tokenferry::record
