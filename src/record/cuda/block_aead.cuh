#pragma once

#include "record/cuda/block.cuh"
#include "record/cuda/rfc8439.cuh"

namespace tokenferry::record {

/// One ChaCha20-Poly1305 message of whole units, in a block's shared memory.
///
/// Poly1305 is a polynomial in r. Each thread evaluates a run of kRun units and scales it by a
/// power of r^kRun, and the sum is the very tag of the serial algorithm. The last warp has the
/// least of the text, so it works out r, the powers and the tag while the others are at the text.
template <int kTextBytes>
class BlockAead {
 public:
  // The caller fills these in. The nonce and the text's size come from the binding.
  uint4 key[2];
  Binding binding;
  uint4 text[kTextBytes / kUnit];

  __device__ __forceinline__ static bool is_tag_warp() { return device::warp() == kBlockWarps - 1; }
  __device__ __forceinline__ std::uint32_t text_units() const { return binding.form.bytes / kUnit; }

  /// Comes before a barrier and `encrypt` or `decrypt`, while the text is still being written.
  __device__ __forceinline__ void derive_mac_key() {
    if (!is_tag_warp()) return;
    const int block = device::lane() / 4;
    const std::uint32_t counter = block == 0 ? 0 : main_blocks() + block;
    const uint4 column =
        key_stream_column(ChaChaBlock::input(key, nonce_of(binding.identity), counter));
    std::uint32_t* words = &early_[block].rows[0].x + (device::lane() % 4);
    words[0] = column.x;
    words[4] = column.y;
    words[8] = column.z;
    words[12] = column.w;
  }

  // Both work in place, overwrite up to 48 bytes behind the text, and end with a barrier.
  __device__ __forceinline__ void encrypt() {
    apply_key_stream();
    if (is_tag_warp()) tabulate_powers();
    __syncthreads();
    add_up_warp(evaluate_run());
    __syncthreads();
  }

  __device__ __forceinline__ void decrypt() {
    if (is_tag_warp()) tabulate_powers();
    const Residue run = evaluate_run();
    __syncthreads();
    add_up_warp(run);
    apply_key_stream();
    __syncthreads();
  }

  /// By a whole warp, after `encrypt` or `decrypt`: the tag of the encrypted text.
  __device__ __forceinline__ uint4 tag() const {
    const int warp = device::lane() % kBlockWarps;
    const Residue sum = device::lane() < kBlockWarps ? warp_sums_[warp] : Residue{};
    const Residue lengths = Residue::of({sizeof(Binding), 0, binding.form.bytes, 0}, 1);
    const Residue all = sum_of_lanes(sum * warp_powers_[warp]) + lengths;
    return (all * Residue::of(mac_key(), 0)).finish(early_[0].rows[1]);
  }

 private:
  static constexpr int kBindingUnits = sizeof(Binding) / kUnit;
  static constexpr int kRun = 9;  // Odd, so that neighbouring threads read different banks.
  static_assert(kRun * kBlockThreads >= kBindingUnits + kSegmentGroups);
  static_assert(kTextBytes >= kSegmentBytes);

  /// The warp that makes the MAC's key has lanes for seven more blocks of the key stream. A packed
  /// segment is 11 warps' worth of blocks and a few for its escapes, so that saves a twelfth.
  static constexpr std::uint32_t kTailBlocks = (device::kWarp / 4) - 1;

  /// The blocks that take a thread each.
  __device__ __forceinline__ std::uint32_t main_blocks() const {
    const std::uint32_t blocks = (text_units() + 3) / 4;
    return blocks % device::kWarp <= kTailBlocks ? blocks - (blocks % device::kWarp) : blocks;
  }

  __device__ __forceinline__ uint4 mac_key() const {
    const uint4 r = early_[0].rows[0];
    return {r.x & 0x0fffffffU, r.y & 0x0ffffffcU, r.z & 0x0ffffffcU, r.w & 0x0ffffffcU};
  }

  __device__ __forceinline__ static Residue sum_of_lanes(Residue own) {
    return own.each_limb([](auto limb) { return __reduce_add_sync(device::kAllLanes, limb); });
  }

  /// `base` to the power of the lane's number, for the first `lanes` lanes.
  __device__ __forceinline__ static Residue lane_power(Residue base, int lanes) {
    constexpr Residue kOne{{1, 0, 0, 0, 0}};
    Residue power = device::lane() == 0 ? kOne : base;
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      // A lane that has no neighbour so far below takes the 1 of lane 0.
      const int below = max(device::lane() - step, 0);
      power = power * power.each_limb(
                          [&](auto limb) { return __shfl_sync(device::kAllLanes, limb, below); });
    }
    return power;
  }

  __device__ __forceinline__ void tabulate_powers() {
    static_assert(kRun == 9);
    const Residue r = Residue::of(mac_key(), 0);
    const Residue cube = r * r * r;
    const Residue by_run = cube * cube * cube;
    const Residue power = lane_power(by_run, device::kWarp);
    lane_powers_[device::lane()] = power;
    const Residue last = power.each_limb(
        [](auto limb) { return __shfl_sync(device::kAllLanes, limb, device::kWarp - 1); });
    const Residue by_warp = lane_power(last * by_run, kBlockWarps);
    if (device::lane() < kBlockWarps) warp_powers_[device::lane()] = by_warp;
  }

  /// Runs count from the text's end, so that only the one at the binding's start is short.
  __device__ __forceinline__ Residue evaluate_run() const {
    const auto* message = reinterpret_cast<const uint4*>(&binding);
    const int end = static_cast<int>(kBindingUnits + text_units() - (kRun * threadIdx.x));
    if (end <= 0) return {};
    Accumulator sum(mac_key());
#pragma unroll 1
    for (const uint4* unit = message + max(end - kRun, 0); unit != message + end; ++unit)
      sum.absorb(*unit);
    return sum.residue();
  }

  __device__ __forceinline__ void add_up_warp(Residue run) {
    Residue sum{};
    if (device::warp() * device::kWarp * kRun < kBindingUnits + text_units())
      sum = sum_of_lanes(run * lane_powers_[device::lane()]);
    if (device::lane() == 0) warp_sums_[device::warp()] = sum;
  }

  __device__ __forceinline__ void apply_key_stream() {
    const auto apply = [](uint4& unit, uint4 mask) {
      const uint4 old = unit;
      unit = {old.x ^ mask.x, old.y ^ mask.y, old.z ^ mask.z, old.w ^ mask.w};
    };
    const std::uint32_t blocks = main_blocks();
    ChaChaBlock input = ChaChaBlock::input(key, nonce_of(binding.identity), 0);
#pragma unroll 1
    for (std::uint32_t block = threadIdx.x; block < blocks; block += kBlockThreads) {
      input.rows[3].x = block + 1;
      const ChaChaBlock stream = key_stream(input);
#pragma unroll
      for (int i = 0; i < 4; ++i) apply(text[(4 * block) + i], stream.rows[i]);
    }
    if (!is_tag_warp()) return;
    const std::uint32_t unit = (4 * blocks) + device::lane();
    if (unit < text_units()) apply(text[unit], early_[1 + (device::lane() / 4)].rows[unit % 4]);
  }

  ChaChaBlock early_[1 + kTailBlocks];  // Of the key stream: the MAC's key, and the text's tail.
  Residue lane_powers_[device::kWarp];
  Residue warp_powers_[kBlockWarps];
  Residue warp_sums_[kBlockWarps];
};

}  // namespace tokenferry::record
