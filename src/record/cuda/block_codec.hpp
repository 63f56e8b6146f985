#pragma once

#include "record/codec.hpp"
#include "record/cuda/block_aead.hpp"

// The codec for a GPU block. A thread takes a *group* at a time: eight values, which are one wide
// load or store, and one byte of each plane.
namespace tokenferry::record {

TF_HOST_DEVICE std::uint32_t value_in(const Wide& group, int index) {
  return (group.items[index / 2] >> (16 * (index % 2))) & 0xffffU;
}

/// Finds each group's place in the list of escapes, from the planes.
struct EscapeIndex {
  static constexpr int kPhases = 3;

  std::uint16_t counts[kBlockThreads];  // A thread has 64 values.
  std::uint16_t starts[kBlockThreads];
  std::uint16_t totals[16];

  TF_HOST_DEVICE static std::uint64_t escapes_in(const std::uint8_t* body, Packed packed,
                                                 std::uint32_t word) {
    const auto plane = [&](std::uint32_t number) {
      return reinterpret_cast<const std::uint64_t*>(body + packed.plane_at(number))[word];
    };
    return plane(0) & plane(1) & plane(2);
  }

  TF_HOST_DEVICE void build(int phase, std::uint32_t thread, const std::uint8_t* body,
                            Packed packed) {
    int sum = 0;
    if (phase == 0) {
      counts[thread] =
          64 * thread < packed.values ? device::count_bits(escapes_in(body, packed, thread)) : 0;
    } else if (phase == 1) {
      for (auto before = thread & ~15U; before < thread; ++before) sum += counts[before];
      starts[thread] = sum;
      if (thread % 16 == 15) totals[thread / 16] = sum + counts[thread];
    } else {
      for (std::uint32_t before = 0; before < thread / 16; ++before) sum += totals[before];
      starts[thread] += sum;
    }
  }

  /// Calls `visit(value's index in the group, escape's index)` for each escape of a group.
  template <class Visit>
  TF_HOST_DEVICE void for_each(const std::uint8_t* body, Packed packed, std::uint32_t group,
                               Visit visit) const {
    const std::uint64_t word = escapes_in(body, packed, group / 8);
    const std::uint32_t shift = 8 * (group % 8);
    std::uint32_t index =
        starts[group / 8] + device::count_bits(word & ((std::uint64_t{1} << shift) - 1));
    for (auto own = static_cast<std::uint32_t>(word >> shift) & 255U; own != 0; own &= own - 1) {
      visit(device::count_bits((own - 1) & ~own), index++);
    }
  }
};

/// Writes all of a group but its escapes.
TF_HOST_DEVICE void pack_group(Wide values, std::uint8_t* body, Packed packed,
                               std::uint32_t group) {
  std::uint32_t planes = 0;
  std::uint64_t rests = 0;
  TF_UNROLL
  for (int i = 0; i < 8; ++i) {
    const std::uint32_t value = value_in(values, i);
    // The product puts a code's three bits a byte apart.
    planes |= ((code_of(exponent_of(value), packed.form.base) * 0x4081U) & 0x010101U) << i;
    rests |= std::uint64_t{sign_and_mantissa(value)} << (8 * i);
  }
  TF_UNROLL
  for (std::uint32_t plane = 0; plane < 3; ++plane)
    body[packed.plane_at(plane) + group] = planes >> (8 * plane);
  reinterpret_cast<std::uint64_t*>(body + packed.mantissas_at())[group] = rests;
}

/// A group's exponents, a byte each, which unlike registers can be indexed at run time.
TF_HOST_DEVICE std::uint64_t exponents_of(Wide values) {
  std::uint64_t exponents = 0;
  TF_UNROLL
  for (int i = 0; i < 8; ++i)
    exponents |= std::uint64_t{exponent_of(value_in(values, i))} << (8 * i);
  return exponents;
}

TF_HOST_DEVICE Wide unpack_group(const std::uint8_t* body, Packed packed,
                                 const EscapeIndex& escapes, std::uint32_t group) {
  std::uint32_t low = 0;
  std::uint32_t high = 0;
  TF_UNROLL
  for (std::uint32_t plane = 0; plane < 3; ++plane) {  // The product puts four bits a byte apart.
    const std::uint32_t bits = body[packed.plane_at(plane) + group];
    low |= (((bits & 15U) * 0x204081U) & 0x01010101U) << plane;
    high |= (((bits >> 4U) * 0x204081U) & 0x01010101U) << plane;
  }
  // Escapes are cleared first, so that adding the base carries into no neighbour.
  const auto with_base = [&](std::uint32_t codes) {
    const std::uint32_t common = ~(codes & (codes >> 1U) & (codes >> 2U)) & 0x01010101U;
    return (codes & (common * 7)) + (common * packed.form.base);
  };
  std::uint64_t exponents = with_base(low) | (std::uint64_t{with_base(high)} << 32U);
  escapes.for_each(body, packed, group, [&](int at, std::uint32_t index) {
    exponents |= std::uint64_t{packed.read_escape(body, index)} << (8 * at);
  });
  const std::uint64_t rests =
      reinterpret_cast<const std::uint64_t*>(body + packed.mantissas_at())[group];
  Wide values{};
  TF_UNROLL
  for (int pair = 0; pair < 4; ++pair) {
    const auto apart = [pair](std::uint64_t bytes) {
      const auto two = static_cast<std::uint32_t>(bytes >> (16 * pair));
      return (two & 255U) | ((two & 0xff00U) << 8U);
    };
    values.items[pair] = ((apart(rests) * 257) & 0x807f807fU) | (apart(exponents) << 7U);
  }
  return values;
}

}  // namespace tokenferry::record
