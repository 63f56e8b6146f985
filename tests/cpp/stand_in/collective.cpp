// PTX's warp-wide instructions, barriers, sleep and exit.
#include <map>
#include <utility>

#include "stand_in/block.hpp"

namespace tokenferry::stand_in {
namespace {

using U32 = std::uint32_t;

Lanes members(const Instruction& one, const Warp& warp, Lanes lanes, int lane) {
  return lanes & static_cast<Lanes>(warp.in(one, one.count - 1)[lane]);
}

template <char kMode>
void shuffle(const Instruction& one, Warp& warp, Lanes lanes) {
  const Row values = warp.in(one, one.written);
  each_lane(lanes, [&](int lane) {
    const auto by = static_cast<int>(warp.in(one, one.written + 1)[lane] & 31);
    const auto bounds = static_cast<int>(warp.in(one, one.written + 2)[lane]);
    const int segment = bounds >> 8 & 31;
    const int limit = (lane & segment) | (bounds & 31 & ~segment);
    int from = (lane & segment) | (by & ~segment);
    if (kMode == 'u') from = lane - by;
    if (kMode == 'd') from = lane + by;
    if (kMode == 'b') from = lane ^ by;
    const bool inside = kMode == 'u' ? from >= limit : from <= limit;
    if (!inside) from = lane;
    const bool defined = (members(one, warp, lanes, lane) >> from & 1) != 0;
    warp.out(one, 0)[lane] = defined ? values[from] : 0x7b7b7b7b;
    if (one.written == 2) warp.out(one, 1)[lane] = inside ? 1 : 0;
  });
}

/// Each lane folds `Function(result, own value, member's value, member)` over its members.
template <class Value, U32 kStart, class Function>
void fold(const Instruction& one, Warp& warp, Lanes lanes) {
  const Row values = warp.in(one, 1);
  each_lane(lanes, [&](int lane) {
    U32 result = kStart;
    each_lane(members(one, warp, lanes, lane), [&](int other) {
      result = Function{}(result, from_bits<Value>(values[lane]), from_bits<Value>(values[other]),
                          other);
    });
    warp.out(one, 0)[lane] = result;
  });
}

template <class Value, U32 kStart = 0, class Function>
Handler folding(Function /*function*/) {
  return fold<Value, kStart, Function>;
}

void meet(const Instruction& one, Warp& warp, Lanes lanes) {
  const U32 now = warp.block->tick();
  each_lane(lanes, [&](int lane) {
    each_lane(members(one, warp, lanes, lane), [&](int other) { warp.met[lane][other] = now; });
  });
}

// For its first millisecond only sleep moves a warp's timer, so that short waits are the same in
// every run. After that it follows the host's clock, as a timeout must.
void sleep_warp(const Instruction& one, Warp& warp, Lanes lanes) {
  const auto now = std::chrono::steady_clock::now();
  const std::uint64_t timer = warp.registers[kTimer][0];
  const std::chrono::nanoseconds passed = now - std::exchange(warp.last_sleep, now);
  const auto asked = static_cast<U32>(warp.in(one, 0)[std::countr_zero(lanes)]);
  warp.registers[kTimer].fill(timer + (timer < kMillisecond ? asked : passed.count()));
}

Handler warp_wide(const std::string& name) {
  using S32 = std::int32_t;
  static const std::map<std::string, Handler> handlers{
      {"shfl.sync.up b32", shuffle<'u'>},
      {"shfl.sync.down b32", shuffle<'d'>},
      {"shfl.sync.bfly b32", shuffle<'b'>},
      {"shfl.sync.idx b32", shuffle<'i'>},
      {"vote.sync.ballot b32", folding<bool>([](U32 r, bool, U32 p, int i) { return r | p << i; })},
      {"vote.sync.any pred", folding<bool>([](U32 r, bool, U32 p, int) { return r | p; })},
      {"vote.sync.all pred", folding<bool, 1>([](U32 r, bool, U32 p, int) { return r & p; })},
      {"match.any.sync b32",
       folding<U32>([](U32 r, U32 mine, U32 v, int i) { return v == mine ? r | 1U << i : r; })},
      {"redux.sync.add u32", folding<U32>([](U32 r, U32, U32 v, int) { return r + v; })},
      {"redux.sync.add s32", folding<U32>([](U32 r, U32, U32 v, int) { return r + v; })},
      {"redux.sync.or b32", folding<U32>([](U32 r, U32, U32 v, int) { return r | v; })},
      {"redux.sync.xor b32", folding<U32>([](U32 r, U32, U32 v, int) { return r ^ v; })},
      {"redux.sync.and b32", folding<U32, ~0U>([](U32 r, U32, U32 v, int) { return r & v; })},
      {"redux.sync.max u32", folding<U32>([](U32 r, U32, U32 v, int) { return std::max(r, v); })},
      {"redux.sync.min u32",
       folding<U32, ~0U>([](U32 r, U32, U32 v, int) { return std::min(r, v); })},
      {"redux.sync.max s32", folding<S32, 1U << 31>([](U32 r, S32, S32 v, int) {
         return std::max(static_cast<S32>(r), v);
       })},
      {"redux.sync.min s32", folding<S32, ~0U / 2>([](U32 r, S32, S32 v, int) {
         return std::min(static_cast<S32>(r), v);
       })},
      {"bar.warp.sync", meet}};
  return handlers.contains(name) ? handlers.at(name) : nullptr;
}

/// `bar.red`, which runs once for the whole block.
template <char kOperation>
void reduce_block(const Instruction& one, Warp& first, Lanes /*lanes*/) {
  U32 threads = 0;
  U32 count = 0;
  for (const Warp& warp : first.block->warps()) {
    threads += std::popcount(warp.live);
    each_lane(warp.live, [&](int lane) { count += warp.in(one, 2)[lane] & 1; });
  }
  if (kOperation == '|') count = count > 0 ? 1 : 0;
  if (kOperation == '&') count = count == threads ? 1 : 0;
  for (Warp& warp : first.block->warps()) warp.out(one, 0).fill(count);
}

}  // namespace

Handler decode_collective(const Opcode& opcode, Instruction& instruction) {
  const std::string& name = opcode.name;
  if (name == "bar.warp.sync" || name == "bar.sync" || name == "nanosleep") instruction.written = 0;
  const auto with = [&](Flow flow, Handler run) {
    instruction.flow = flow;
    return run;
  };
  if (const Handler found = warp_wide(opcode.types.empty() ? name : name + " " + opcode.types[0])) {
    return with(Flow::warp_wide, found);
  }
  // A barrier for a part of the block has one operand more.
  if (name == "bar.sync" && instruction.count == 1)
    return with(Flow::barrier, [](const Instruction&, Warp&, Lanes) {});
  if (instruction.count == 3) {
    if (name == "bar.red.popc") return with(Flow::barrier, reduce_block<'+'>);
    if (name == "bar.red.or") return with(Flow::barrier, reduce_block<'|'>);
    if (name == "bar.red.and") return with(Flow::barrier, reduce_block<'&'>);
  }
  if (name == "nanosleep") return with(Flow::sleep, sleep_warp);
  if (name == "ret" || name == "exit") {
    return with(Flow::exit, [](const Instruction&, Warp& warp, Lanes lanes) {
      warp.live &= ~lanes;
      warp.parked = 0;
    });
  }
  if (name == "trap") return [](const Instruction&, Warp&, Lanes) { throw Fault("a trap"); };
  return nullptr;
}

}  // namespace tokenferry::stand_in
