#pragma once

#include <array>
#include <cstring>
#include <string>
#include <vector>

#include "tokenferry/collective.hpp"

// What ranks tell each other while they make their group.
namespace tokenferry::fabric {

/// Text of a fixed size, so that it can travel as bytes.
class Text {
 public:
  Text() = default;
  explicit Text(const std::string& text) { text.copy(characters_.data(), characters_.size()); }
  [[nodiscard]] std::string str() const {
    return {characters_.data(), strnlen(characters_.data(), characters_.size())};
  }

 private:
  std::array<char, 384> characters_{};
};

/// Every rank's `mine`, in rank order.
template <class Item>
std::vector<Item> gather(Collective& collective, const Item& mine) {
  std::vector<Item> all(collective.size());
  collective.all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

}  // namespace tokenferry::fabric
