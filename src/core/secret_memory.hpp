#pragma once

#include <cstddef>
#include <vector>

// Where keys live. docs/guides/security.md says what this does and does not keep from a dump.
namespace tokenferry {

/// Memory on a cache line's bound that core dumps leave out, and that is locked against swapping
/// as far as `ulimit -l` allows. Any thread may call these two.
void* allocate_secret(std::size_t bytes);
/// Wipes it first.
void free_secret(void* data, std::size_t bytes) noexcept;

/// Has core dumps leave out every page that these bytes touch.
void hide_from_dumps(void* data, std::size_t bytes);

template <class Item>
struct SecretAllocator {
  using value_type = Item;

  SecretAllocator() = default;
  template <class Other>
  explicit SecretAllocator(const SecretAllocator<Other>& /*other*/) {}

  Item* allocate(std::size_t count) {
    return static_cast<Item*>(allocate_secret(count * sizeof(Item)));
  }
  void deallocate(Item* data, std::size_t count) { free_secret(data, count * sizeof(Item)); }
  bool operator==(const SecretAllocator&) const = default;
};

template <class Item>
using SecretVector = std::vector<Item, SecretAllocator<Item>>;

/// Wipes what the functions that the caller has called left on the stack.
void wipe_stack() noexcept;

/// Calls `body`, and then wipes the copies of keys that it left on the stack.
template <class Body>
auto with_wiped_stack(const Body& body) {
  struct Frame {
    ~Frame() { wipe_stack(); }
    // Inlined, its variables would lie above the part that is wiped.
    [[gnu::noinline]] static auto call(const Body& inner) { return inner(); }
  };
  const Frame frame;
  return Frame::call(body);
}

}  // namespace tokenferry
