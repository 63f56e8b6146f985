#pragma once

#include <bit>
#include <chrono>
#include <cmath>
#include <cstring>
#include <random>
#include <type_traits>

#include "stand_in/memory.hpp"
#include "stand_in/ptx.hpp"

// A thread block as it runs.
namespace tokenferry::stand_in {

constexpr std::uint64_t kMillisecond = 1'000'000;  // On a warp's timer.

using Random = std::minstd_rand;
enum class Progress : std::uint8_t { blocked, advanced, done };

/// What the blocks of one launch share.
struct GridState {
  const Program* program;
  Memory* memory;
  int device;
  unsigned blocks;
  unsigned threads;
  std::size_t dynamic_shared_bytes;
  std::vector<std::byte> parameters;
  std::int64_t warp_instructions = 0;
  std::int64_t early_host_reads = 0;
};

class Block;

struct Warp {
  Block* block;
  const Row* constants;
  int index;
  std::vector<Row> registers;
  std::array<std::uint32_t, kLanes> next{};  ///< Each lane's next instruction.
  Lanes live = 0;
  Lanes parked = 0;  ///< At a warp-wide instruction, until the other lanes that it names come.
  Lanes at_barrier = 0;
  std::chrono::steady_clock::time_point last_sleep{};
  /// When each lane last met each other one in `__syncwarp`, on the block's clock.
  std::array<std::array<std::uint32_t, kLanes>, kLanes> met{};
  /// Each lane's asynchronous copies, to and from, that it has not waited for.
  std::array<std::vector<std::pair<std::uint64_t, std::uint64_t>>, kLanes> copies{};

  Row& out(const Instruction& one, int operand) { return registers[one.operands[operand]]; }
  [[nodiscard]] const Row& in(const Instruction& one, int operand) const {
    const int name = one.operands[operand];
    return name >= 0 ? registers[name] : constants[~name];
  }
};

enum class Access : std::uint8_t { read, write, atomic };

class Block {
 public:
  Block(GridState& grid, unsigned index);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  /// Gives every warp a turn, in a random order.
  Progress step(Random& random);
  /// Checks an access by one thread, and finds its bytes.
  std::byte* locate(const Warp& warp, int lane, std::uint64_t address, std::size_t bytes,
                    Access access);
  /// Orders what comes after against what came before.
  std::uint32_t tick() { return ++clock_; }
  std::vector<Warp>& warps() { return warps_; }

 private:
  struct Touch {
    std::uint32_t time = 0;
    std::uint16_t thread = 0;
    bool atomic = false;
  };
  /// Of a byte of shared memory: its last write, and the last reads of two threads.
  struct History {
    Touch write;
    std::array<Touch, 2> reads;
  };

  bool run(Warp& warp, int budget);
  /// Runs lanes that are together until they may part, or reach `end`. Returns how far they went.
  int run_straight(Warp& warp, Lanes lanes, std::uint32_t end, Lanes& asleep);
  void pass_barrier();
  void check_race(const Warp& warp, int lane, std::size_t at, std::size_t bytes, Access access);

  GridState& grid_;
  std::vector<Warp> warps_;
  std::vector<std::byte> shared_;
  std::vector<History> history_;
  std::vector<std::byte> local_;
  const Region* region_ = nullptr;  // The last one touched in this step.
  std::uint32_t clock_ = 1;
  std::uint32_t barrier_time_ = 1;
};

template <class Visit>
void each_lane(Lanes lanes, const Visit& visit) {
  if (lanes == ~Lanes{0}) {
    for (int lane = 0; lane < kLanes; ++lane) visit(lane);
    return;
  }
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

template <class Value>
Value from_bits(std::uint64_t bits) {
  if constexpr (std::is_same_v<Value, float>) {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  } else if constexpr (std::is_same_v<Value, bool>) {
    return (bits & 1) != 0;
  } else {
    return static_cast<Value>(bits);
  }
}

/// A GPU's arithmetic has one NaN.
template <class Value>
std::uint64_t to_bits(Value value) {
  if constexpr (std::is_same_v<Value, float>) {
    return std::isnan(value) ? 0x7fffffff : std::bit_cast<std::uint32_t>(value);
  } else {
    return static_cast<std::uint64_t>(value);  // NOLINT(bugprone-signed-char-misuse)
  }
}

/// An instruction that writes `Function` of up to four operands of one type.
template <class Value, class Function>
void lanewise(const Instruction& one, Warp& warp, Lanes lanes) {
  Row& out = warp.out(one, 0);
  const std::array in{&warp.in(one, 1), &warp.in(one, 2), &warp.in(one, 3), &warp.in(one, 4)};
  each_lane(lanes, [&](int lane) {
    const auto at = [&](int i) { return from_bits<Value>((*in[i])[lane]); };
    if constexpr (std::is_invocable_v<Function, Value>) {
      out[lane] = to_bits(Function{}(at(0)));
    } else if constexpr (std::is_invocable_v<Function, Value, Value>) {
      out[lane] = to_bits(Function{}(at(0), at(1)));
    } else if constexpr (std::is_invocable_v<Function, Value, Value, Value>) {
      out[lane] = to_bits(Function{}(at(0), at(1), at(2)));
    } else {
      out[lane] = to_bits(Function{}(at(0), at(1), at(2), at(3)));
    }
  });
}

template <class Value, class Function>
Handler handler(Function /*function*/) {
  return lanewise<Value, Function>;
}

/// Calls `make` with a value of the integer type that PTX names `type`.
template <class Make>
Handler with_integer(const std::string& type, const Make& make) {
  if (type == "s8") return make(std::int8_t{});
  if (type == "s16") return make(std::int16_t{});
  if (type == "s32") return make(std::int32_t{});
  if (type == "s64") return make(std::int64_t{});
  if (type == "u8" || type == "b8") return make(std::uint8_t{});
  if (type == "u16" || type == "b16") return make(std::uint16_t{});
  if (type == "u32" || type == "b32") return make(std::uint32_t{});
  if (type == "u64" || type == "b64") return make(std::uint64_t{});
  return nullptr;
}

}  // namespace tokenferry::stand_in
