// PTX's `cvt` and `cvta`. The narrow floats are worked out here, apart from the engine's own code.
#include <cmath>
#include <map>

#include "stand_in/block.hpp"

namespace tokenferry::stand_in {
namespace {

/// The nearest float of fewer bits, ties to even. `kLargest` is what an overflow gives.
template <int kExponent, int kFraction, std::uint32_t kLargest>
std::uint32_t narrow(float value) {
  constexpr int kSign = kExponent + kFraction;
  constexpr int kLeast = 2 - (1 << (kExponent - 1));
  if (std::isnan(value)) return (1U << kSign) - 1;
  const std::uint32_t sign = std::signbit(value) ? 1U << kSign : 0;
  if (std::isinf(value)) return sign | kLargest;
  const int exponent = value == 0 ? kLeast : std::max(kLeast, std::ilogb(value));
  const auto steps = std::lrint(std::scalbn(double{std::fabs(value)}, kFraction - exponent));
  return sign | std::min<std::uint32_t>(kLargest, ((exponent - kLeast) << kFraction) + steps);
}

constexpr auto to_half = narrow<5, 10, 0x7c00>;
constexpr auto to_bfloat = narrow<8, 7, 0x7f80>;
constexpr auto to_e4m3 = narrow<4, 3, 0x7e>;

float from_half(std::uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float size = fraction == 0 ? INFINITY : NAN;
  if (exponent < 31) {
    size = std::scalbn(static_cast<float>(fraction + (exponent > 0 ? 1024 : 0)),
                       std::max(exponent, 1) - 25);
  }
  return bits >> 15 != 0 ? -size : size;
}

Handler between_floats(const std::string& what) {
  using F = float;
  using U16 = std::uint16_t;
  if (what == "cvt.rn f16 f32") return handler<F>([](F a) { return to_half(a); });
  if (what == "cvt.rn bf16 f32") return handler<F>([](F a) { return to_bfloat(a); });
  if (what == "cvt.rn f16x2 f32")
    return handler<F>([](F a, F b) { return to_half(a) << 16 | to_half(b); });
  if (what == "cvt.rn bf16x2 f32")
    return handler<F>([](F a, F b) { return to_bfloat(a) << 16 | to_bfloat(b); });
  if (what == "cvt.rn.satfinite e4m3x2 f32")
    return handler<F>([](F a, F b) { return to_e4m3(a) << 8 | to_e4m3(b); });
  if (what == "cvt.rn f32 f64")
    return handler<std::uint64_t>(
        [](std::uint64_t a) { return static_cast<F>(std::bit_cast<double>(a)); });
  if (what == "cvt f32 f16") return handler<U16>([](U16 a) { return from_half(a); });
  if (what == "cvt f32 bf16") return handler<U16>([](U16 a) { return std::uint32_t{a} << 16; });
  return nullptr;
}

void add_offset(const Instruction& one, Warp& warp, Lanes lanes) {
  each_lane(lanes, [&](int lane) { warp.out(one, 0)[lane] = warp.in(one, 1)[lane] + one.offset; });
}

}  // namespace

Handler decode_conversion(const Opcode& opcode, Instruction& instruction) {
  static const std::map<std::string, std::uint64_t> offsets{
      {"cvta.global", 0},
      {"cvta.to.global", 0},
      {"cvta.shared", base_of(Space::shared)},
      {"cvta.to.shared", -base_of(Space::shared)},
      {"cvta.local", base_of(Space::local)},
      {"cvta.to.local", -base_of(Space::local)},
      {"cvta.param", base_of(Space::parameter)},
      {"cvta.const", base_of(Space::constant)}};
  if (offsets.contains(opcode.name)) {
    instruction.offset = static_cast<std::int64_t>(offsets.at(opcode.name));
    return add_offset;
  }
  if (!opcode.name.starts_with("cvt") || opcode.types.size() != 2) return nullptr;
  const std::string& to = opcode.types[0];
  const std::string& from = opcode.types[1];
  if (const Handler found = between_floats(opcode.name + " " + to + " " + from)) return found;
  return with_integer(from, [&]<class From>(From) -> Handler {
    if (opcode.name == "cvt.rn" && to == "f32")
      return handler<From>([](From a) { return static_cast<float>(a); });
    if (opcode.name != "cvt") return nullptr;
    return with_integer(to, []<class To>(To) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): PTX's s8 is a number.
      return handler<From>([](From a) { return static_cast<To>(a); });
    });
  });
}

}  // namespace tokenferry::stand_in
