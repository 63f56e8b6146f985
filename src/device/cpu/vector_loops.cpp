// Compiled once for each instruction set. Where that set is not the baseline, nothing here may
// instantiate or call an inline function of another file: the linker could pick this copy of it for
// a processor that lacks the instructions.
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/floats.hpp"
#include "core/int8.hpp"
#include "device/cpu/vector_formats.hpp"
#include "device/cpu/vectors.hpp"

namespace tokenferry::device {
namespace {

void fence() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

std::int64_t past_line(const std::byte* address) {
  return reinterpret_cast<std::intptr_t>(address) % kLine;
}

void fetch(const std::byte* line) { __builtin_prefetch(line); }

void copy_cached(const RowCopy& row) {
  for (int i = 0; i < row.count; ++i) std::memcpy(row.to[i], row.from, row.bytes);
}

/// Copies the bytes from `begin` to `end`, both on line bounds of `to`.
void stream_lines(const std::byte* from, std::byte* to, std::int64_t begin, std::int64_t end) {
  for (auto at = begin; at < end; at += kLine) {
    for (int v = 0; v < kLineVectors; ++v) {
      store<Stores::streaming>(to + at + (v * kVector), load(from + at + (v * kVector)));
    }
  }
}

// Goes round the targets a block at a time, so that the next block's read runs beside the writes.
void copy_streaming(RowCopy row) {
  const std::int64_t head = (kLine - past_line(row.to[0])) % kLine;
  const std::int64_t tail = row.bytes - ((row.bytes - head) % kLine);
  for (auto begin = head; begin < tail; begin += kAhead) {
    const auto end = begin + kAhead < tail ? begin + kAhead : tail;
    for (auto at = begin + kAhead; at < end + kAhead; at += kLine) {
      if (at < row.bytes) {
        fetch(row.from + at);
      } else if (row.next != nullptr) {
        fetch(row.next + (row.bytes < kAhead ? at - kAhead : at - row.bytes));
      }
    }
    for (int i = 0; i < row.count; ++i) stream_lines(row.from, row.to[i], begin, end);
  }
  // A streamed line that is written in parts costs more than a cached one.
  for (int i = 0; i < row.count; ++i) {
    if (head > 0) std::memcpy(row.to[i], row.from, head);
    if (tail < row.bytes) std::memcpy(row.to[i] + tail, row.from + tail, row.bytes - tail);
  }
}

void copy(const RowCopy& row, Stores stores) {
  if (stores == Stores::cached || row.bytes < 2 * kLine) {
    copy_cached(row);
    return;
  }
  bool in_step = true;
  for (int i = 1; i < row.count; ++i)
    in_step = in_step && past_line(row.to[i]) == past_line(row.to[0]);
  const int together = in_step ? row.count : 1;
  for (int i = 0; i < row.count; i += together) {
    copy_streaming({row.from, row.to + i, together, row.bytes, row.next});
  }
}

// Two lines at a time keep enough additions in flight, and still fit AVX2's registers.
constexpr std::int64_t kStep = 2 * kLine;
constexpr int kStepVectors = kStep / kVector;

/// The running sums of kStep bytes.
template <class Format>
class StepSum {
 public:
  void add(const std::byte* from, float weight) {
    for (int v = 0; v < kStepVectors; ++v) {
      Floats parts[Format::kParts];
      Format::unpack(load(from + (v * kVector)), parts);
      for (int p = 0; p < Format::kParts; ++p) sums_[v][p] += weight * parts[p];
    }
  }

  template <Stores kStores>
  void write(std::byte* to) const {
    for (int v = 0; v < kStepVectors; ++v)
      store<kStores>(to + (v * kVector), Format::pack(sums_[v]));
  }

 private:
  Floats sums_[kStepVectors][Format::kParts] = {};
};

void fetch_step(const std::byte* const* rows, int count, std::int64_t at) {
  for (int i = 0; i < count; ++i) {
    fetch(rows[i] + at);
    fetch(rows[i] + at + kLine);
  }
}

template <class Format, Stores kStores>
void sum_steps(RowSum row) {
  const std::int64_t ahead = row.bytes < kAhead ? row.bytes : kAhead;
  std::int64_t at = 0;
  for (; at + kStep <= row.bytes; at += kStep) {
    if (at + ahead < row.bytes) {
      fetch_step(row.rows, row.count, at + ahead);
    } else {
      fetch_step(row.next, row.next_count, at + ahead - row.bytes);
    }
    StepSum<Format> step;
    for (int i = 0; i < row.count; ++i) step.add(row.rows[i] + at, row.weights[i]);
    step.template write<kStores>(row.to + at);
  }
  if (at == row.bytes) return;
  // The last, partial step goes through a whole one, so that it gets the same arithmetic.
  StepSum<Format> step;
  std::byte padded[kStep] = {};
  for (int i = 0; i < row.count; ++i) {
    std::memcpy(padded, row.rows[i] + at, row.bytes - at);
    step.add(padded, row.weights[i]);
  }
  step.template write<Stores::cached>(padded);
  std::memcpy(row.to + at, padded, row.bytes - at);
}

void sum(DType dtype, const RowSum& row, Stores stores) {
  with_format(dtype, [&]<class Format>(Format) {
    if (stores == Stores::streaming && past_line(row.to) == 0) {
      sum_steps<Format, Stores::streaming>(row);
    } else {
      sum_steps<Format, Stores::cached>(row);
    }
  });
}

template <class Format, Stores kStores>
void scale_line(const RowScale& row, std::int64_t at, Floats (&dots)[kLineVectors][2]) {
  for (int v = 0; v < kLineVectors; ++v, at += kVector) {
    Floats parts[Format::kParts];
    Format::unpack(load(row.from + at), parts);
    if (row.other != nullptr) {
      Floats others[Format::kParts];
      Format::unpack(load(row.other + at), others);
      for (int p = 0; p < Format::kParts; ++p) dots[v][p] += parts[p] * others[p];
    }
    for (Floats& part : parts) part *= row.weight;
    store<kStores>(row.to + at, Format::pack(parts));
  }
}

template <class Format, Stores kStores>
float scale_lines(RowScale row) {
  Floats dots[kLineVectors][2] = {};
  const std::int64_t ahead = row.bytes < 2 * kAhead ? row.bytes : 2 * kAhead;
  std::int64_t at = 0;
  for (; at + kLine <= row.bytes; at += kLine) {
    if (at + ahead >= row.bytes) {
      if (row.next != nullptr) fetch(row.next + (at + ahead - row.bytes));
    } else if (row.other != nullptr) {
      fetch(row.other + at + ahead);
    }
    scale_line<Format, kStores>(row, at, dots);
  }
  if (at < row.bytes) {
    std::byte padded[2][kLine] = {};
    std::memcpy(padded[0], row.from + at, row.bytes - at);
    if (row.other != nullptr) std::memcpy(padded[1], row.other + at, row.bytes - at);
    scale_line<Format, Stores::cached>(
        {padded[0], row.weight, padded[0], kLine, padded[1], nullptr}, 0, dots);
    std::memcpy(row.to + at, padded[0], row.bytes - at);
  }
  float dot = 0;
  for (const auto& pair : dots) {
    for (int i = 0; i < kVector / 4; ++i) dot += pair[0][i] + pair[1][i];
  }
  return dot;
}

float scale(DType dtype, const RowScale& row, Stores stores) {
  return with_format(dtype, [&]<class Format>(Format) {
    return stores == Stores::streaming && past_line(row.to) == 0
               ? scale_lines<Format, Stores::streaming>(row)
               : scale_lines<Format, Stores::cached>(row);
  });
}

// Signed, since AVX2 compares only those. A magnitude has no sign bit.
using Magnitudes = std::int32_t __attribute__((vector_size(kVector)));

Magnitudes magnitudes(Floats values) { return reinterpret_cast<Magnitudes>(values) & 0x7fffffff; }

/// Leaves a magnitude's code in the low seven bits. Adding 2^20 times a value's power of two rounds
/// it to three bits, and leaves those at the bottom of the sum.
Words round_to_fp8(Floats magnitude) {
  const Magnitudes exponent = reinterpret_cast<Magnitudes>(magnitude) & 0x7f800000;
  const auto power = reinterpret_cast<Words>(exponent > (121 << 23) ? exponent : 121 << 23);
  const Words addend = power + ((20U << 23U) + 56U);  // 56 corrects the exponent's bias.
  return reinterpret_cast<Words>(magnitude + reinterpret_cast<Floats>(addend)) + (power >> 20U);
}

/// `narrow_to_fp8`, lane by lane, but for NaN.
Words to_fp8(Floats values) {
  return (round_to_fp8(reinterpret_cast<Floats>(magnitudes(values))) & 0x7fU) |
         ((reinterpret_cast<Words>(values) >> 24U) & 0x80U);
}

template <class Format>
constexpr std::int64_t kRunBytes = kScaledRun * 4 / Format::kParts;

template <class Format>
std::uint32_t largest_of_run(const std::byte* from) {
  Magnitudes lanes[Format::kParts] = {};
  for (std::int64_t at = 0; at < kRunBytes<Format>; at += kVector) {
    Floats parts[Format::kParts];
    Format::unpack(load(from + at), parts);
    for (int p = 0; p < Format::kParts; ++p) {
      const Magnitudes part = magnitudes(parts[p]);
      lanes[p] = lanes[p] > part ? lanes[p] : part;
    }
  }
  const Magnitudes last = lanes[Format::kParts - 1];
  const Magnitudes both = lanes[0] > last ? lanes[0] : last;
  std::int32_t largest = 0;
  for (int i = 0; i < kVector / 4; ++i) largest = largest > both[i] ? largest : both[i];
  return largest;
}

template <class Format, bool kFinite>
void convert_run(const std::byte* from, float scale, std::byte* to) {
  for (std::int64_t at = 0; at < kRunBytes<Format>; at += kVector) {
    Floats parts[Format::kParts];
    Format::unpack(load(from + at), parts);
    Words codes[Format::kParts];
    for (int p = 0; p < Format::kParts; ++p) {
      const Floats values = parts[p] / scale;
      codes[p] = to_fp8(values);
      if (!kFinite) codes[p] = magnitudes(values) > 0x7f800000 ? Words{} + 0x7fU : codes[p];
    }
    Format::store_bytes(to + (at * Format::kParts / 4), codes);
  }
}

#if TF_VECTOR_BYTES == 32
// The usual case. With AVX2's 16-bit lanes, a row takes a fifth less time.
template <>
std::uint32_t largest_of_run<BFloat16Format>(const std::byte* from) {
  __m256i lanes{};
  for (std::int64_t at = 0; at < kRunBytes<BFloat16Format>; at += kVector)
    lanes = _mm256_max_epi16(lanes, reinterpret_cast<__m256i>(load(from + at) & 0x7fff7fffU));
  const __m128i half =
      _mm_max_epi16(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  return ~static_cast<std::uint32_t>(_mm_cvtsi128_si32(_mm_minpos_epu16(~half))) << 16U;
}

template <>
void convert_run<BFloat16Format, true>(const std::byte* from, float scale, std::byte* to) {
  const auto codes = [scale](Words words) {
    Floats parts[2];
    BFloat16Format::unpack(words & 0x7fff7fffU, parts);
    const auto pairs = reinterpret_cast<Words>(
        _mm256_blend_epi16(reinterpret_cast<__m256i>(round_to_fp8(parts[0] / scale)),
                           reinterpret_cast<__m256i>(round_to_fp8(parts[1] / scale) << 16U), 0xaa));
    return reinterpret_cast<__m256i>((pairs & 0x007f007fU) | ((words >> 8U) & 0x00800080U));
  };
  for (std::int64_t at = 0; at < kRunBytes<BFloat16Format>; at += 2 * kVector) {
    const __m256i bytes =
        _mm256_packus_epi16(codes(load(from + at)), codes(load(from + at + kVector)));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + (at / 2)),
                        _mm256_permute4x64_epi64(bytes, 0xd8));
  }
}
#endif

/// Finding a scale is one long chain of steps, so the next run's is found beside this one's values.
template <class Format>
void quantise_runs(const RowQuantise& row, std::int64_t runs) {
  for (std::int64_t run = -1; run < runs; ++run) {
    if (run + 1 < runs) {
      row.scales[run + 1] =
          row.scale_of(largest_of_run<Format>(row.from + ((run + 1) * kRunBytes<Format>)));
    }
    if (run < 0) continue;
    const float scale = row.scales[run];
    const std::byte* from = row.from + (run * kRunBytes<Format>);
    std::byte* to = row.values + (run * kScaledRun);
    // Rows mostly follow each other, so past the end of this one are the next.
    for (std::int64_t at = 0; runs > 1 && at < kRunBytes<Format>; at += kLine) {
      fetch(from + at + (2 * kAhead));
      fetch(to + (at * Format::kParts / 4) + kAhead);
    }
    scale < __builtin_inff() ? convert_run<Format, true>(from, scale, to)
                             : convert_run<Format, false>(from, scale, to);
  }
}

void quantise(DType dtype, const RowQuantise& row) {
  with_format(dtype, [&]<class Format>(Format) {
    const std::int64_t runs = row.count / kScaledRun;
    const std::int64_t rest = row.count % kScaledRun;
    quantise_runs<Format>(row, runs);
    if (rest == 0) return;
    std::byte padded[kRunBytes<Format>] = {};
    std::memcpy(padded, row.from + (runs * kRunBytes<Format>), rest * 4 / Format::kParts);
    quantise_runs<Format>({padded, kScaledRun, padded, row.scales + runs, row.scale_of}, 1);
    std::memcpy(row.values + (runs * kScaledRun), padded, rest);
  });
}

/// `narrow_to_int8`, for a finite scale.
template <class Format>
void convert_run_to_int8(const std::byte* from, float scale, std::byte* to) {
  for (std::int64_t at = 0; at < kRunBytes<Format>; at += kVector) {
    Floats parts[Format::kParts];
    Format::unpack(load(from + at), parts);
    Words codes[Format::kParts];
    for (int p = 0; p < Format::kParts; ++p) {
      codes[p] = reinterpret_cast<Words>((parts[p] / scale) + kRoundsToInteger) & 0xffU;
    }
    Format::store_bytes(to + (at * Format::kParts / 4), codes);
  }
}

void quantise_to_int8(DType dtype, const RowQuantise& row) {
  with_format(dtype, [&]<class Format>(Format) {
    const std::int64_t runs = row.count / kScaledRun;
    const std::int64_t rest = row.count % kScaledRun;
    std::byte padded[kRunBytes<Format>] = {};
    std::memcpy(padded, row.from + (runs * kRunBytes<Format>), rest * 4 / Format::kParts);
    std::uint32_t largest = largest_of_run<Format>(padded);
    for (std::int64_t run = 0; run < runs; ++run) {
      const std::uint32_t found = largest_of_run<Format>(row.from + (run * kRunBytes<Format>));
      largest = largest > found ? largest : found;
    }
    const float scale = row.scales[0] = row.scale_of(largest);
    if (scale == __builtin_inff()) {
      std::memset(row.values, 0, row.count);
      return;
    }
    for (std::int64_t run = 0; run < runs; ++run) {
      convert_run_to_int8<Format>(row.from + (run * kRunBytes<Format>), scale,
                                  row.values + (run * kScaledRun));
    }
    convert_run_to_int8<Format>(padded, scale, padded);
    std::memcpy(row.values + (runs * kScaledRun), padded, rest);
  });
}

}  // namespace

Vectors TF_VECTOR_FUNCTION() {
  return {TF_VECTOR_NAME, copy, sum, scale, quantise, quantise_to_int8, fence};
}

}  // namespace tokenferry::device
