#pragma once

#include <bit>
#include <cstring>
#include <map>
#include <optional>
#include <tuple>
#include <type_traits>

#include "kv/cache/chunk.hpp"
#include "kv/cache/server/socket.hpp"

// Values as bytes. A number is little-endian, a list or a text comes after its length, and a struct
// is its members in order.
namespace tokenferry::kv {

static_assert(std::endian::native == std::endian::little);

/// How many members a struct in a message has. If one is added or removed, the build fails.
template <class Struct>
inline constexpr int kMembers = Struct::kMembers;

template <class Struct>
auto members_of(Struct& value) {
  constexpr int kCount = kMembers<std::remove_const_t<Struct>>;
  if constexpr (kCount == 0) {
    return std::tie();
  } else if constexpr (kCount == 1) {
    auto& [a] = value;
    return std::tie(a);
  } else if constexpr (kCount == 2) {
    auto& [a, b] = value;
    return std::tie(a, b);
  } else if constexpr (kCount == 3) {
    auto& [a, b, c] = value;
    return std::tie(a, b, c);
  } else if constexpr (kCount == 4) {
    auto& [a, b, c, d] = value;
    return std::tie(a, b, c, d);
  } else if constexpr (kCount == 5) {
    auto& [a, b, c, d, e] = value;
    return std::tie(a, b, c, d, e);
  } else if constexpr (kCount == 6) {
    auto& [a, b, c, d, e, f] = value;
    return std::tie(a, b, c, d, e, f);
  } else if constexpr (kCount == 7) {
    auto& [a, b, c, d, e, f, g] = value;
    return std::tie(a, b, c, d, e, f, g);
  } else {
    auto& [a, b, c, d, e, f, g, h] = value;
    return std::tie(a, b, c, d, e, f, g, h);
  }
}

/// Any bytes of its size are a value. An enumeration's must still be checked.
template <class Value>
concept AnyBytes = (std::is_integral_v<Value> && !std::is_same_v<Value, bool>) ||
                   std::is_enum_v<Value> || std::is_same_v<Value, Key> ||
                   std::is_same_v<Value, Extent> || std::is_same_v<Value, ChunkFormat::Bounds>;

template <class Value>
concept ListOrText = requires(Value list) { list.resize(0); };

class Encoder {
 public:
  template <class... Values>
  static Message of(const Values&... values) {
    Encoder encoder;
    (encoder.put(values), ...);
    return std::move(encoder.message_);
  }

 private:
  template <class Value>
  void put(const Value& value) {
    if constexpr (AnyBytes<Value> || std::is_same_v<Value, bool>) {
      append(std::as_bytes(std::span(&value, 1)));
    } else if constexpr (ListOrText<Value>) {
      put(static_cast<std::uint32_t>(value.size()));
      if constexpr (AnyBytes<typename Value::value_type>) {
        append(std::as_bytes(std::span(value)));
      } else {
        for (const auto& item : value) put(item);
      }
    } else {
      std::apply([&](const auto&... members) { (put(members), ...); }, members_of(value));
    }
  }

  template <class Value>
  void put(const std::optional<Value>& value) {
    put(value.has_value());
    if (value) put(*value);
  }

  template <class Value>
  void put(const std::map<std::string, Value>& map) {
    put(static_cast<std::uint32_t>(map.size()));
    for (const auto& [name, value] : map) {
      put(name);
      put(value);
    }
  }

  void append(std::span<const std::byte> bytes) {
    const std::size_t end = message_.size();
    message_.resize(end + bytes.size());
    if (!bytes.empty()) std::memcpy(&message_[end], bytes.data(), bytes.size());
  }

  Message message_;
};

/// Throws Disconnected for bytes that no `Encoder` has made. It allocates for what a message holds,
/// and not for what a length in it claims.
class Decoder {
 public:
  explicit Decoder(std::span<const std::byte> message) : left_(message) {}

  template <class Value>
  Value next() {
    Value value{};  // NOLINT(misc-const-correctness): `get` fills it.
    get(value);
    return value;
  }

  template <class Value>
  Value last() {
    auto value = next<Value>();  // NOLINT(misc-const-correctness): the return moves it.
    if (!left_.empty()) throw Disconnected("a message goes on after its end");
    return value;
  }

 private:
  template <class Value>
  void get(Value& value) {
    if constexpr (AnyBytes<Value>) {
      std::memcpy(&value, take(sizeof value), sizeof value);
    } else if constexpr (ListOrText<Value>) {
      using Item = std::remove_reference_t<decltype(value[0])>;
      const std::size_t count = next<std::uint32_t>();
      if constexpr (AnyBytes<Item>) {
        const std::byte* items = take(count * sizeof(Item));
        value.resize(count);
        if (count > 0) std::memcpy(value.data(), items, count * sizeof(Item));
      } else {
        while (value.size() < count) value.push_back(next<Item>());
      }
    } else {
      std::apply([&](auto&... members) { (get(members), ...); }, members_of(value));
    }
  }

  void get(bool& value) { value = next<std::uint8_t>() != 0; }

  template <class Value>
  void get(std::optional<Value>& value) {
    if (next<bool>()) value = next<Value>();
  }

  template <class Value>
  void get(std::map<std::string, Value>& map) {
    for (auto left = next<std::uint32_t>(); left > 0; --left) get(map[next<std::string>()]);
  }

  const std::byte* take(std::size_t bytes) {
    if (bytes > left_.size()) throw Disconnected("a message ends too soon");
    const std::byte* taken = left_.data();
    left_ = left_.subspan(bytes);
    return taken;
  }

  std::span<const std::byte> left_;
};

}  // namespace tokenferry::kv
