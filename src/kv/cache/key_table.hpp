#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "record/digest.hpp"

namespace tokenferry::kv {

/// Keys are keyed digests, so any part of one is a good hash.
inline std::uint64_t name_of(const record::Digest& key) {
  std::uint64_t name = 0;
  std::memcpy(&name, key.data(), sizeof name);
  return name;
}

/// Finds items, which it does not own, by their member `key`. One flat array with linear probing:
/// a table of nodes takes several times as long to fill with a million.
template <class Item>
class KeyTable {
 public:
  [[nodiscard]] std::int64_t size() const { return static_cast<std::int64_t>(size_); }

  /// Null if there is none.
  [[nodiscard]] Item* find(const record::Digest& key) const { return slots_[place(key)].item; }
  void prefetch(const record::Digest& key) const {
    __builtin_prefetch(&slots_[home(name_of(key))]);
  }

  /// Its key must be new.
  void insert(Item& item) {
    reserve(++size_);
    slots_[place(item.key)] = {name_of(item.key), &item};
  }

  /// It must be in the table.
  void erase(const Item& item) {
    std::size_t hole = place(item.key);
    for (std::size_t at = next(hole); slots_[at].item != nullptr; at = next(at)) {
      // A slot moves into the hole unless that would put it ahead of its home.
      if (((at - home(slots_[at].name)) & mask()) >= ((at - hole) & mask()))
        slots_[std::exchange(hole, at)] = slots_[at];
    }
    slots_[hole] = {};
    --size_;
  }

  void reserve(std::size_t items) {
    if (2 * items <= slots_.size()) return;
    for (const Slot slot : std::exchange(slots_, std::vector<Slot>(std::bit_ceil(2 * items)))) {
      if (slot.item == nullptr) continue;
      std::size_t at = home(slot.name);
      while (slots_[at].item != nullptr) at = next(at);
      slots_[at] = slot;
    }
  }

 private:
  struct Slot {
    std::uint64_t name = 0;
    Item* item = nullptr;
  };

  [[nodiscard]] std::size_t mask() const { return slots_.size() - 1; }
  [[nodiscard]] std::size_t next(std::size_t at) const { return (at + 1) & mask(); }
  /// Spreads names that merely count, as those of a replay do.
  [[nodiscard]] std::size_t home(std::uint64_t name) const {
    return (name * 0x9e3779b97f4a7c15) >> std::countl_zero(mask());
  }
  /// The slot that has the key, or the empty one where it belongs.
  [[nodiscard]] std::size_t place(const record::Digest& key) const {
    const std::uint64_t name = name_of(key);
    std::size_t at = home(name);
    while (slots_[at].item != nullptr && (slots_[at].name != name || slots_[at].item->key != key))
      at = next(at);
    return at;
  }

  std::vector<Slot> slots_ = std::vector<Slot>(16);  // A power of two, at most half in use.
  std::size_t size_ = 0;
};

}  // namespace tokenferry::kv
