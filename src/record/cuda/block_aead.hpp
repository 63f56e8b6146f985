#pragma once

#include "record/cuda/rfc8439.hpp"

namespace tokenferry::record {

inline constexpr int kBlockThreads = 256;

/// One ChaCha20-Poly1305 message in a block's shared memory. Every method is a phase.
///
/// Poly1305 is a polynomial in r. Each thread evaluates a run of kRun blocks, and a tree joins the
/// runs with powers of r^kRun, which gives the very tag of the serial algorithm.
struct BlockAead {
  static constexpr int kAssociatedUnits = sizeof(Binding) / kUnit;
  static constexpr int kUnits = kAssociatedUnits + (kSegmentBytes / kUnit) + 1;
  static constexpr int kRun = 9;  // Odd, so that neighbouring threads read different banks.
  static constexpr int kLevels = 4;
  /// Those of `authenticate`.
  static constexpr int kPhases = 1 + kLevels;
  static_assert(kRun * kBlockThreads >= kUnits && 1 << (2 * kLevels) == kBlockThreads);

  // The caller sets these, and puts the associated data and the text in place, padded with zeros.
  std::uint32_t key[8];
  Nonce nonce;
  std::uint32_t associated_bytes;
  std::uint32_t text_bytes;

  Wide units[kUnits];  // The associated data, which ends where the text starts, and the lengths.
  Residue r;
  Residue powers[kLevels];
  Wide pad;
  Residue sums[kBlockThreads];
  Tag tag;  ///< Thread 0 has it after the last phase of `authenticate`.

  TF_HOST_DEVICE Wide* text() { return units + kAssociatedUnits; }
  TF_HOST_DEVICE Wide* associated() { return text() - (whole_units(associated_bytes) / kUnit); }
  [[nodiscard]] TF_HOST_DEVICE int text_units() const {
    return static_cast<int>(whole_units(text_bytes) / kUnit);
  }

  /// By one thread, before `authenticate`. Others may fill the text meanwhile.
  TF_HOST_DEVICE void prepare() {
    const KeyStream first = chacha20_block(key, nonce, 0);
    const std::uint32_t* w = first.words;
    r = Residue::of(
        {{w[0] & 0x0fffffffU, w[1] & 0x0ffffffcU, w[2] & 0x0ffffffcU, w[3] & 0x0ffffffcU}}, 0);
    pad = {{w[4], w[5], w[6], w[7]}};
    const Residue cube = r * r * r;
    static_assert(kRun == 9);
    powers[0] = cube * cube * cube;
    for (int level = 1; level < kLevels; ++level) {
      const Residue square = powers[level - 1] * powers[level - 1];
      powers[level] = square * square;
    }
    text()[text_units()] = {{associated_bytes, 0, text_bytes, 0}};
  }

  /// Encrypts or decrypts in place.
  TF_HOST_DEVICE void apply_key_stream(int thread) {
    const int count = text_units();
    for (int block = thread; 4 * block < count; block += kBlockThreads) {
      const KeyStream stream = chacha20_block(key, nonce, block + 1);
      TF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int unit = (4 * block) + i;
        if (unit >= count) continue;
        Wide value = text()[unit];
        TF_UNROLL
        for (int j = 0; j < 4; ++j) value.items[j] ^= stream.words[(4 * i) + j];
        text()[unit] = value;
      }
      if ((4 * block) + 4 < count) continue;
      auto* bytes = reinterpret_cast<std::uint8_t*>(text());
      for (auto at = text_bytes; at % kUnit != 0; ++at) bytes[at] = 0;
    }
  }

  /// Over the encrypted text.
  TF_HOST_DEVICE void authenticate(int phase, int thread) {
    if (phase == 0) {  // Runs count from the end, so that only the first one is short.
      const Wide* message = associated();
      const int end = static_cast<int>(text() - message) + text_units() + 1 - (kRun * thread);
      const Residue factor = r;
      Residue sum{};
      for (int unit = end > kRun ? end - kRun : 0; unit < end; ++unit)
        sum = (sum + Residue::of(message[unit], 1)) * factor;
      sums[thread] = sum;
      return;
    }
    const int stride = 1 << (2 * (phase - 1));
    const int first = 4 * stride * thread;
    if (first >= kBlockThreads) return;
    // Each level leaves one more product in the sum at `first`; five still fit a factor's limbs.
    Residue sum = sums[first + (3 * stride)];
    TF_UNROLL
    for (int i = 2; i >= 0; --i) sum = (sum * powers[phase - 1]) + sums[first + (i * stride)];
    sums[first] = sum;
    if (phase == kLevels) tag = sum.finish(pad);
  }
};

}  // namespace tokenferry::record
