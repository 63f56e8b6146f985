#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/deadline.hpp"

namespace tokenferry::observe {

/// At most `most` bytes of UTF-8, cut between characters.
inline std::string_view shortened(std::string_view text, std::size_t most) {
  if (text.size() <= most) return text;
  while (most > 0 && (static_cast<unsigned char>(text[most]) & 0xc0U) == 0x80U) --most;
  return text.substr(0, most);
}

/// For a message, which may quote a path or a peer in any encoding.
inline std::string ascii_only(std::string text) {
  for (char& letter : text) letter = static_cast<unsigned char>(letter) < 0x80 ? letter : '?';
  return text;
}

/// Writes the members of one JSON object, on one line. Texts must be UTF-8.
class Members {
 public:
  /// `name` needs no escapes.
  template <class Value>
  Members& add(std::string_view name, const Value& value) {
    if (text_.empty()) text_.reserve(256);
    text_.append(text_.empty() ? "\"" : ",\"").append(name).append("\":");
    put(value);
    return *this;
  }

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  void put(std::string_view text) {
    text_ += '"';
    for (const char letter : text) {
      const auto code = static_cast<unsigned char>(letter);
      if (code < 0x20 || code == 0x7f || letter == '"' || letter == '\\') {
        constexpr std::string_view kDigits = "0123456789abcdef";
        text_.append("\\u00").append({kDigits[code / 16], kDigits[code % 16]});
      } else {
        text_ += letter;
      }
    }
    text_ += '"';
  }

  template <std::integral Number>
  void put(Number number) {
    if constexpr (std::same_as<Number, bool>) {
      text_ += number ? "true" : "false";
    } else {
      std::array<char, 24> digits{};
      text_.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
    }
  }

  /// In microseconds, to the nanosecond, which a double could not hold of a date.
  void put(std::chrono::nanoseconds time) {
    const std::int64_t count = std::max<std::int64_t>(0, time.count());
    put(count / 1000);
    put(1000 + (count % 1000));
    text_[text_.size() - 4] = '.';
  }
  void put(Seconds time) { put(std::chrono::round<std::chrono::nanoseconds>(time)); }

  void put(const Members& object) { text_.append("{").append(object.text_).append("}"); }

  template <class Item>
  void put(const std::vector<Item>& items) {
    text_ += '[';
    for (const Item& item : items) {
      if (&item != items.data()) text_ += ',';
      put(item);
    }
    text_ += ']';
  }

  std::string text_;
};

}  // namespace tokenferry::observe
