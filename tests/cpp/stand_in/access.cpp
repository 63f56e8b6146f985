// PTX's loads, stores and atomics. Each takes effect at once and for all: memory is not reordered.
#include <algorithm>
#include <atomic>
#include <map>
#include <set>
#include <sstream>

#include "stand_in/block.hpp"

namespace tokenferry::stand_in {
namespace {

std::byte* locate(const Instruction& one, Warp& warp, int lane, std::size_t bytes, Access access) {
  std::uint64_t address = warp.in(one, one.written)[lane] + one.offset;
  if (one.space != Space::host) address = base_of(one.space) + static_cast<std::uint32_t>(address);
  return warp.block->locate(warp, lane, address, bytes, access);
}

// Another process's GPU, or the host, may use the same word meanwhile.
template <class Value>
std::atomic_ref<Value> word_at(std::byte* data, int index = 0) {
  return std::atomic_ref(reinterpret_cast<Value*>(data)[index]);
}

template <class Value>
void load(const Instruction& one, Warp& warp, Lanes lanes) {
  each_lane(lanes, [&](int lane) {
    std::byte* data = locate(one, warp, lane, sizeof(Value) * one.written, Access::read);
    for (int i = 0; i < one.written; ++i) {
      warp.out(one, i)[lane] = to_bits(word_at<Value>(data, i).load(std::memory_order_acquire));
    }
  });
}

template <class Value>
void store(const Instruction& one, Warp& warp, Lanes lanes) {
  each_lane(lanes, [&](int lane) {
    std::byte* data = locate(one, warp, lane, sizeof(Value) * (one.count - 1), Access::write);
    for (int i = 1; i < one.count; ++i) {
      word_at<Value>(data, i - 1).store(Value(warp.in(one, i)[lane]), std::memory_order_release);
    }
  });
}

template <class Value, class Function>
void atomic(const Instruction& one, Warp& warp, Lanes lanes) {
  each_lane(lanes, [&](int lane) {
    const auto word = word_at<Value>(locate(one, warp, lane, sizeof(Value), Access::atomic));
    const auto a = Value(warp.in(one, one.written + 1)[lane]);
    const auto b = Value(warp.in(one, one.written + 2)[lane]);
    Value old = word.load();
    while (!word.compare_exchange_weak(old, Value(Function{}(old, a, b)))) {
    }
    if (one.written == 1) warp.out(one, 0)[lane] = to_bits(old);
  });
}

/// `cp.async` of 16 bytes. They land only when their thread waits, with rubbish until then.
void start_copy(const Instruction& one, Warp& warp, Lanes lanes) {
  each_lane(lanes, [&](int lane) {
    const auto& copy = warp.copies[lane].emplace_back(
        base_of(Space::shared) + static_cast<std::uint32_t>(warp.in(one, 0)[lane]),
        warp.in(one, 1)[lane]);
    std::fill_n(warp.block->locate(warp, lane, copy.first, 16, Access::write), 16, kRubbish);
  });
}

void finish_copies(const Instruction& /*one*/, Warp& warp, Lanes lanes) {
  each_lane(lanes, [&](int lane) {
    for (const auto& [to, from] : warp.copies[lane]) {
      std::memcpy(warp.block->locate(warp, lane, to, 16, Access::write),
                  warp.block->locate(warp, lane, from, 16, Access::read), 16);
    }
    warp.copies[lane].clear();
  });
}

template <class V>
Handler atomic_named(const std::string& name) {
  const auto of = []<class Function>(Function) { return atomic<V, Function>; };
  if (name == "add") return of([](V old, V a, V) { return to_bits(old) + to_bits(a); });
  if (name == "inc") return of([](V old, V a, V) { return old >= a ? 0 : old + 1; });
  if (name == "min") return of([](V old, V a, V) { return std::min(old, a); });
  if (name == "max") return of([](V old, V a, V) { return std::max(old, a); });
  if (name == "and") return of([](V old, V a, V) { return old & a; });
  if (name == "or") return of([](V old, V a, V) { return old | a; });
  if (name == "xor") return of([](V old, V a, V) { return old ^ a; });
  if (name == "exch") return of([](V, V a, V) { return a; });
  if (name == "cas") return of([](V old, V a, V b) { return old == a ? b : old; });
  return nullptr;
}

}  // namespace

Handler decode_copy(const Opcode& opcode, Instruction& instruction) {
  if (!opcode.name.starts_with("cp.async")) return nullptr;
  instruction.written = 0;
  if (opcode.name == "cp.async.wait_all") return finish_copies;
  const bool plain = instruction.count == 3 && instruction.text.find('+') == std::string::npos;
  return opcode.name == "cp.async.cg.shared.global" && plain ? start_copy : nullptr;
}

Handler decode_access(const Opcode& opcode, Instruction& instruction) {
  static const std::map<std::string, Space> spaces{{"global", Space::host},
                                                   {"shared", Space::shared},
                                                   {"local", Space::local},
                                                   {"param", Space::parameter},
                                                   {"const", Space::constant}};
  static const std::set<std::string> hints{"v2",      "v4",      "nc",       "ca",
                                           "cg",      "cs",      "cv",       "wb",
                                           "wt",      "acquire", "release",  "acq_rel",
                                           "relaxed", "sc",      "volatile", "cta",
                                           "gl",      "gpu",     "sys",      "L1::no_allocate"};
  std::vector<std::string> words;
  std::istringstream name(opcode.name);
  for (std::string word; std::getline(name, word, '.');) {
    if (spaces.contains(word)) {
      instruction.space = spaces.at(word);
    } else if (!hints.contains(word)) {
      words.push_back(word);
    }
  }
  const std::string& verb = words.at(0);
  if (verb == "st" || verb == "red" || verb == "membar" || verb == "fence") instruction.written = 0;
  if (words.size() == 1 && (verb == "membar" || verb == "fence")) {
    return [](const Instruction&, Warp&, Lanes) {};
  }
  if (opcode.types.size() != 1) return nullptr;
  const std::string& type = opcode.types[0];
  const bool floating = type == "f32" || type == "f64";
  return with_integer(floating ? "b" + type.substr(1) : type, [&]<class Value>(Value) -> Handler {
    if (words.size() == 1 && verb == "ld") return load<Value>;
    if (words.size() == 1 && verb == "st") return store<Value>;
    if constexpr (sizeof(Value) >= 4) {
      if (words.size() == 2 && !floating && (verb == "atom" || verb == "red"))
        return atomic_named<Value>(words[1]);
    }
    return nullptr;
  });
}

}  // namespace tokenferry::stand_in
