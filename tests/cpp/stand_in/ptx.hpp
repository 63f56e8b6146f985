#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// A kernel's PTX, decoded for the interpreter.
namespace tokenferry::stand_in {

/// A broken rule of CUDA, or something that the stand-in does not know.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr int kLanes = 32;
using Lanes = std::uint32_t;
/// One register of every lane. Readers ignore the bits above their type's.
using Row = std::array<std::uint64_t, kLanes>;

/// The top 16 bits of a generic address.
enum class Space : std::uint8_t { host, device, shared, local, parameter, constant };
constexpr int kSpaceShift = 48;
constexpr std::uint64_t base_of(Space space) {
  return std::uint64_t{static_cast<std::uint8_t>(space)} << kSpaceShift;
}

/// The first registers of every kernel.
enum Special : std::uint8_t {
  kThread,
  kThreads,
  kBlock,
  kBlocks,
  kLane,
  kTimer,
  kCarry,
  kSink,
  kSpecials
};

struct Instruction;
struct Warp;
using Handler = void (*)(const Instruction&, Warp&, Lanes);

/// What an instruction does to its warp's progress.
enum class Flow : std::uint8_t { next, branch, exit, sleep, warp_wide, barrier };

struct Instruction {
  Handler run = nullptr;
  Flow flow = Flow::next;
  /// Registers, or the complements of indices into the constants. Those written come first.
  std::array<int, 6> operands{kSink, kSink, kSink, kSink, kSink, kSink};
  int count = 0;
  int written = 0;
  int guard = -1;
  bool guard_negated = false;
  std::int64_t offset = 0;  ///< Of an address, or a branch's target.
  Space space = Space::host;
  std::string text;
};

struct Program {
  std::vector<Instruction> code;
  std::vector<Row> constants;
  std::vector<std::byte> tables;  ///< The module's initialised arrays, which kernels only read.
  int registers = kSpecials;
  std::size_t parameter_bytes = 0;
  std::size_t shared_bytes = 0;  ///< Static. Dynamic shared memory starts there.
  std::size_t local_bytes = 0;
  int most_threads = 1024;
};

/// The kernel `name` of a module. Throws a Fault at anything that it does not know.
Program parse_kernel(std::string_view module, const std::string& name);

/// An opcode's words: `mul.wide.u32` has the name `mul.wide` and the type `u32`.
struct Opcode {
  std::string name;
  std::vector<std::string> types;
};

// Each gives null for what is not its own.
Handler decode_arithmetic(const Opcode& opcode, Instruction& instruction);
Handler decode_conversion(const Opcode& opcode, Instruction& instruction);
Handler decode_access(const Opcode& opcode, Instruction& instruction);
Handler decode_copy(const Opcode& opcode, Instruction& instruction);
Handler decode_collective(const Opcode& opcode, Instruction& instruction);

}  // namespace tokenferry::stand_in
