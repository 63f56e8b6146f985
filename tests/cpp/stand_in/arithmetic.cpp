// PTX's integer, bit and floating-point instructions.
#include <cmath>

#include "stand_in/block.hpp"

namespace tokenferry::stand_in {
namespace {

using U32 = std::uint32_t;
using U64 = std::uint64_t;

template <class Value>
Handler comparison(const std::string& name) {
  using V = Value;
  if (name == "setp.eq") return handler<V>([](V a, V b) { return a == b; });
  if (name == "setp.ne") return handler<V>([](V a, V b) { return a < b || a > b; });
  if (name == "setp.lt" || name == "setp.lo") return handler<V>([](V a, V b) { return a < b; });
  if (name == "setp.le" || name == "setp.ls") return handler<V>([](V a, V b) { return a <= b; });
  if (name == "setp.gt" || name == "setp.hi") return handler<V>([](V a, V b) { return a > b; });
  if (name == "setp.ge" || name == "setp.hs") return handler<V>([](V a, V b) { return a >= b; });
  return nullptr;
}

template <class Value>
constexpr int kBits = 8 * sizeof(Value);
template <class Value>
using Product = std::conditional_t<std::is_signed_v<Value>, __int128, unsigned __int128>;

template <class Value>
U64 high_half(U64 a, U64 b) {
  return static_cast<U64>(Product<Value>(Value(a)) * Value(b) >> kBits<Value>);
}

/// The instructions that read or write the carry flag. A subtraction's is a borrow.
template <class Value, char kOperation, bool kReads, bool kWrites>
void with_carry(const Instruction& one, Warp& warp, Lanes lanes) {
  using Unsigned = std::make_unsigned_t<Value>;
  each_lane(lanes, [&](int lane) {
    U64 a = warp.in(one, 1)[lane];
    U64 b = warp.in(one, 2)[lane];
    if (kOperation == 'l' || kOperation == 'h') {
      a = kOperation == 'l' ? a * b : high_half<Value>(a, b);
      b = warp.in(one, 3)[lane];
    }
    const auto other =
        static_cast<unsigned __int128>(Unsigned(b)) + (kReads ? warp.registers[kCarry][lane] : 0);
    const unsigned __int128 sum = kOperation == '-' ? Unsigned(a) - other : Unsigned(a) + other;
    warp.out(one, 0)[lane] = static_cast<U64>(sum);
    if (kWrites) warp.registers[kCarry][lane] = static_cast<U64>(sum >> kBits<Value>) & 1;
  });
}

template <class Value, char kOperation>
Handler carrying(const std::string& name, const std::string& stem, const std::string& half) {
  if (name == stem + half + ".cc") return with_carry<Value, kOperation, false, true>;
  if (name == stem + "c" + half) return with_carry<Value, kOperation, true, false>;
  if (name == stem + "c" + half + ".cc") return with_carry<Value, kOperation, true, true>;
  return nullptr;
}

// NOLINTBEGIN(readability-function-cognitive-complexity): tables, with a line an opcode.
template <class Value>
Handler bit_operation(const std::string& name) {
  using V = Value;
  using Unsigned = std::make_unsigned_t<V>;
  if (name == "shl")
    return handler<U64>(
        [](U64 a, U64 by) { return by % (U64{1} << 32) < kBits<V> ? a << (by % 64) : 0; });
  if (name == "shr") {
    return handler<U64>([](U64 a, U64 by) {
      return static_cast<U64>(Product<V>(V(a)) >> std::min<U32>(by, kBits<V>));
    });
  }
  if (name == "popc") return handler<Unsigned>([](Unsigned a) { return std::popcount(a); });
  if (name == "clz") return handler<Unsigned>([](Unsigned a) { return std::countl_zero(a); });
  if (name == "brev") {
    return handler<U64>([](U64 a) {
      U64 reversed = 0;
      for (int i = 0; i < kBits<V>; ++i) reversed = reversed << 1 | (a >> i & 1);
      return reversed;
    });
  }
  if (name == "bfind" && std::is_unsigned_v<V>)
    return handler<Unsigned>([](Unsigned a) { return kBits<V> - 1 - std::countl_zero(a); });
  if (name == "bfind.shiftamt" && std::is_unsigned_v<V>)
    return handler<Unsigned>([](Unsigned a) { return a == 0 ? -1 : std::countl_zero(a); });
  if (name == "bfe") {
    return handler<U64>([](U64 a, U64 from, U64 length) {
      const int above = 128 - std::min<int>(length & 255, kBits<V>);
      const Product<V> field = Product<V>(V(a)) >> std::min<int>(from & 255, kBits<V>);
      return above == 128 ? 0 : static_cast<U64>(field << above >> above);
    });
  }
  if (name == "bfi") {
    return handler<U64>([](U64 field, U64 into, U64 from, U64 length) {
      if ((from & 255) >= kBits<V>) return into;
      const U64 mask = ((length & 255) >= 64 ? ~U64{0} : (U64{1} << (length & 255)) - 1)
                       << (from & 255);
      return (into & ~mask) | (field << (from & 255) & mask);
    });
  }
  return nullptr;
}

template <class Value>
Handler integer(const std::string& name) {
  using V = Value;
  if (name == "add") return handler<U64>([](U64 a, U64 b) { return a + b; });
  if (name == "sub") return handler<U64>([](U64 a, U64 b) { return a - b; });
  if (name == "neg") return handler<U64>([](U64 a) { return -a; });
  if (name == "abs") return handler<V>([](V a) { return a > 0 ? U64(a) : -U64(a); });
  if (name == "min") return handler<V>([](V a, V b) { return std::min(a, b); });
  if (name == "max") return handler<V>([](V a, V b) { return std::max(a, b); });
  if (name == "mul.lo") return handler<U64>([](U64 a, U64 b) { return a * b; });
  if (name == "mul.hi") return handler<U64>([](U64 a, U64 b) { return high_half<V>(a, b); });
  if (name == "mul.wide") return handler<V>([](V a, V b) { return U64(a) * U64(b); });
  if (name == "mad.lo") return handler<U64>([](U64 a, U64 b, U64 c) { return (a * b) + c; });
  if (name == "mad.hi")
    return handler<U64>([](U64 a, U64 b, U64 c) { return high_half<V>(a, b) + c; });
  if (name == "mad.wide")
    return handler<U64>([](U64 a, U64 b, U64 c) { return (U64(V(a)) * U64(V(b))) + c; });
  // A division by zero gives any value, and no fault.
  if (name == "div") return handler<V>([](V a, V b) { return b == 0 ? V(-1) : V(a / b); });
  if (name == "rem") return handler<V>([](V a, V b) { return b == 0 ? V(-1) : V(a % b); });
  for (const Handler found :
       {comparison<V>(name), bit_operation<V>(name), carrying<V, '+'>(name, "add", ""),
        carrying<V, '-'>(name, "sub", ""), carrying<V, 'l'>(name, "mad", ".lo"),
        carrying<V, 'h'>(name, "mad", ".hi")}) {
    if (found != nullptr) return found;
  }
  return nullptr;
}

// NOLINTEND(readability-function-cognitive-complexity)

Handler floating(std::string name) {
  using F = float;
  if (name.ends_with(".rn")) name.resize(name.size() - 3);
  if (name == "add") return handler<F>([](F a, F b) { return a + b; });
  if (name == "sub") return handler<F>([](F a, F b) { return a - b; });
  if (name == "mul") return handler<F>([](F a, F b) { return a * b; });
  if (name == "div") return handler<F>([](F a, F b) { return a / b; });
  if (name == "rcp") return handler<F>([](F a) { return 1 / a; });
  if (name == "fma") return handler<F>([](F a, F b, F c) { return std::fma(a, b, c); });
  if (name == "abs") return handler<F>([](F a) { return std::fabs(a); });
  if (name == "neg") return handler<F>([](F a) { return -a; });
  if (name == "min") return handler<F>([](F a, F b) { return std::fmin(a, b); });
  if (name == "max") return handler<F>([](F a, F b) { return std::fmax(a, b); });
  if (name == "setp.neu") return handler<F>([](F a, F b) { return a != b; });
  if (name == "setp.equ") return handler<F>([](F a, F b) { return !std::islessgreater(a, b); });
  if (name == "setp.ltu") return handler<F>([](F a, F b) { return !(a >= b); });
  if (name == "setp.leu") return handler<F>([](F a, F b) { return !(a > b); });
  if (name == "setp.gtu") return handler<F>([](F a, F b) { return !(a <= b); });
  if (name == "setp.geu") return handler<F>([](F a, F b) { return !(a < b); });
  if (name == "setp.nan") return handler<F>([](F a, F b) { return std::isunordered(a, b); });
  if (name == "setp.num") return handler<F>([](F a, F b) { return !std::isunordered(a, b); });
  return comparison<F>(name);
}

/// What does not depend on its type, or has only one.
Handler untyped(const std::string& name) {
  if (name == "mov") return handler<U64>([](U64 a) { return a; });
  if (name == "and") return handler<U64>([](U64 a, U64 b) { return a & b; });
  if (name == "or") return handler<U64>([](U64 a, U64 b) { return a | b; });
  if (name == "xor") return handler<U64>([](U64 a, U64 b) { return a ^ b; });
  if (name == "not") return handler<U64>([](U64 a) { return ~a; });
  if (name == "selp") return handler<U64>([](U64 a, U64 b, U64 p) { return (p & 1) != 0 ? a : b; });
  if (name == "shf.l.wrap")
    return handler<U32>([](U64 a, U64 b, U32 by) { return (b << 32 | a) << (by & 31) >> 32; });
  if (name == "shf.r.wrap")
    return handler<U32>([](U64 a, U64 b, U32 by) { return (b << 32 | a) >> (by & 31); });
  if (name == "lop3") {
    return handler<U32>([](U32 a, U32 b, U32 c, U32 table) {
      U32 result = 0;
      for (U32 i = 0; i < 8; ++i) {
        result |= -(table >> i & 1) & ~(a ^ -(i >> 2)) & ~(b ^ -(i >> 1 & 1)) & ~(c ^ -(i & 1));
      }
      return result;
    });
  }
  if (name == "prmt") {
    return handler<U32>([](U64 a, U64 b, U32 selectors) {
      U32 result = 0;
      for (int i = 0; i < 4; ++i, selectors >>= 4) {
        const U32 byte = (b << 32 | a) >> (8 * (selectors & 7)) & 255;
        result |= ((selectors & 8) != 0 ? 255 * (byte >> 7) : byte) << (8 * i);
      }
      return result;
    });
  }
  return nullptr;
}

/// `mov` between a register and a vector of its parts. `offset` holds a part's bits.
void pack_parts(const Instruction& one, Warp& warp, Lanes lanes) {
  each_lane(lanes, [&](int lane) {
    U64 whole = 0;
    for (int i = one.count - 1; i > 0; --i) {
      whole = whole << one.offset | (warp.in(one, i)[lane] & ((U64{1} << one.offset) - 1));
    }
    warp.out(one, 0)[lane] = whole;
  });
}

void unpack_parts(const Instruction& one, Warp& warp, Lanes lanes) {
  each_lane(lanes, [&](int lane) {
    const U64 whole = warp.in(one, one.written)[lane];
    for (int i = 0; i < one.written; ++i) warp.out(one, i)[lane] = whole >> (i * one.offset);
  });
}

}  // namespace

Handler decode_arithmetic(const Opcode& opcode, Instruction& instruction) {
  if (opcode.types.size() != 1) return nullptr;
  const std::string& type = opcode.types[0];
  if (opcode.name == "mov" && instruction.count > 2) {
    instruction.offset = std::stoi(type.substr(1)) / (instruction.count - 1);
    return instruction.written == 1 ? pack_parts : unpack_parts;
  }
  if (instruction.written != 1) return nullptr;
  if (const Handler found = untyped(opcode.name)) return found;
  if (type == "f32") return floating(opcode.name);
  return with_integer(type, [&]<class Value>(Value) -> Handler {
    if constexpr (sizeof(Value) > 1) return integer<Value>(opcode.name);
    return nullptr;
  });
}

}  // namespace tokenferry::stand_in
