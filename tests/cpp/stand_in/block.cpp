#include "stand_in/block.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/check.hpp"

namespace tokenferry::stand_in {
namespace {

Lanes guarded(const Instruction& one, const Warp& warp, Lanes lanes) {
  if (one.guard < 0) return lanes;
  Lanes chosen = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    chosen |= static_cast<Lanes>(warp.registers[one.guard][lane] & 1) << lane;
  }
  return lanes & (one.guard_negated ? ~chosen : chosen);
}

/// Whether every lane that a warp-wide instruction names has reached it.
bool all_came(const Instruction& one, const Warp& warp, Lanes lanes) {
  Lanes named = 0;
  each_lane(lanes, [&](int lane) {
    const auto members = static_cast<Lanes>(warp.in(one, one.count - 1)[lane]);
    if ((members >> lane & 1) == 0) throw Fault("a lane is not in its own mask");
    named |= members;
  });
  return (named & warp.live & ~lanes) == 0;
}

}  // namespace

Block::Block(GridState& grid, unsigned index)
    : grid_(grid),
      shared_(grid.program->shared_bytes + grid.dynamic_shared_bytes, kRubbish),
      history_(shared_.size()),
      local_(grid.program->local_bytes * grid.threads, kRubbish) {
  Row rubbish{};
  std::memset(rubbish.data(), static_cast<int>(kRubbish), sizeof rubbish);
  for (unsigned first = 0; first < grid.threads; first += kLanes) {
    Warp& warp =
        warps_.emplace_back(Warp{this, grid.program->constants.data(), static_cast<int>(first / 32),
                                 std::vector<Row>(grid.program->registers, rubbish)});
    warp.live = ~Lanes{0} >> (kLanes - std::min<unsigned>(kLanes, grid.threads - first));
    std::iota(warp.registers[kThread].begin(), warp.registers[kThread].end(), first);
    std::iota(warp.registers[kLane].begin(), warp.registers[kLane].end(), 0);
    warp.registers[kThreads].fill(grid.threads);
    warp.registers[kBlock].fill(index);
    warp.registers[kBlocks].fill(grid.blocks);
    warp.registers[kTimer].fill(0);
  }
}

Progress Block::step(Random& random) {
  region_ = nullptr;
  bool advanced = false;
  bool live = false;
  bool at_barrier = true;
  const std::size_t first = random();
  const bool backwards = random() % 2 == 0;
  for (std::size_t i = 0; i < warps_.size(); ++i) {
    Warp& warp = warps_[(backwards ? first + warps_.size() - i : first + i) % warps_.size()];
    advanced |= run(warp, 1 << (4 + (random() % 10)));
    live |= warp.live != 0;
    at_barrier &= warp.at_barrier == warp.live;
  }
  if (!live) return Progress::done;
  if (at_barrier) pass_barrier();
  return advanced || at_barrier ? Progress::advanced : Progress::blocked;
}

// Lanes that have parted run apart, those that are furthest behind first, and so they meet again.
// False if the warp can only wait.
bool Block::run(Warp& warp, int budget) {
  const Instruction* const code = grid_.program->code.data();
  Lanes asleep = 0;
  bool ran = false;
  while (budget > 0 || asleep != 0) {
    const Lanes ready = warp.live & ~(warp.parked | warp.at_barrier | asleep);
    if (ready == 0) {
      if (warp.parked != 0 && asleep == 0) {
        throw Fault(concat("lanes wait for others that never come, at: ",
                           code[warp.next[std::countr_zero(warp.parked)]].text));
      }
      break;
    }
    if (budget < -(1 << 16)) return true;
    std::uint32_t at = std::numeric_limits<std::uint32_t>::max();
    each_lane(ready, [&](int lane) { at = std::min(at, warp.next[lane]); });
    Lanes lanes = 0;
    std::uint32_t others = std::numeric_limits<std::uint32_t>::max();
    each_lane(ready | warp.parked, [&](int lane) {
      if (warp.next[lane] == at) lanes |= 1U << lane;
      if (warp.next[lane] > at) others = std::min(others, warp.next[lane]);
    });
    warp.parked &= ~lanes;
    ran = true;
    budget -= run_straight(warp, lanes, others, asleep);
  }
  return ran && asleep == 0;
}

int Block::run_straight(Warp& warp, Lanes lanes, std::uint32_t end, Lanes& asleep) {
  const Instruction* const code = grid_.program->code.data();
  const std::uint32_t start = warp.next[std::countr_zero(lanes)];
  std::uint32_t at = start;
  Lanes jumping = 0;
  try {
    for (bool straight = true; straight && at != end; ++at) {
      const Instruction& one = code[at];
      const Lanes chosen = guarded(one, warp, lanes);
      if (chosen == 0) continue;
      if (one.flow == Flow::warp_wide && !all_came(one, warp, chosen)) {
        if (one.guard >= 0) throw Fault("lanes that it names skip it");
        warp.parked |= lanes;
        break;
      }
      straight = one.flow == Flow::next || one.flow == Flow::warp_wide;
      if (one.flow == Flow::branch) {
        jumping = chosen;
      } else if (one.flow == Flow::barrier) {
        warp.at_barrier |= chosen;
      } else {
        one.run(one, warp, chosen);
      }
      if (one.flow == Flow::sleep) asleep |= chosen;
    }
  } catch (const Fault& fault) {
    throw Fault(concat(fault.what(), ", at: ", code[at].text));
  }
  each_lane(lanes, [&](int lane) { warp.next[lane] = at; });
  each_lane(jumping, [&](int lane) { warp.next[lane] = code[at - 1].offset; });
  grid_.warp_instructions += at - start;
  return static_cast<int>(at - start);
}

void Block::pass_barrier() {
  const Instruction* barrier = nullptr;
  for (Warp& warp : warps_) {
    each_lane(warp.at_barrier, [&](int lane) {
      const Instruction* mine = &grid_.program->code[warp.next[lane] - 1];
      if (barrier != nullptr && mine != barrier) throw Fault("threads wait at different barriers");
      barrier = mine;
    });
  }
  barrier->run(*barrier, warps_[0], 0);  // NOLINT(clang-analyzer-core.NullDereference)
  for (Warp& warp : warps_) warp.at_barrier = 0;
  barrier_time_ = tick();
}

std::byte* Block::locate(const Warp& warp, int lane, std::uint64_t address, std::size_t bytes,
                         Access access) {
  if ((address & (bytes - 1)) != 0) throw Fault(concat("a misaligned access of ", bytes, " bytes"));
  const std::uint64_t at = address & (base_of(Space::device) - 1);
  const auto within = [&](const std::byte* data, std::size_t size, const char* what) {
    if (at + bytes > size) throw Fault(concat("an access outside ", what));
    return const_cast<std::byte*>(data) + at;
  };
  switch (static_cast<Space>(address >> kSpaceShift)) {
    case Space::shared: {
      std::byte* found = within(shared_.data(), shared_.size(), "shared memory");
      check_race(warp, lane, at, bytes, access);
      return found;
    }
    case Space::local: {
      const std::size_t size = grid_.program->local_bytes;
      return within(local_.data() + (((warp.index * kLanes) + lane) * size), size, "local memory");
    }
    case Space::parameter:
      if (access != Access::read) throw Fault("a write to a kernel's parameter");
      return within(grid_.parameters.data(), grid_.parameters.size(), "the parameter");
    case Space::constant:
      if (access != Access::read) throw Fault("a write to a table");
      return within(grid_.program->tables.data(), grid_.program->tables.size(), "the tables");
    default:
      if (region_ == nullptr || !region_->holds(address, bytes)) {
        region_ = &grid_.memory->reach(address, bytes, grid_.device);
      }
      if (region_->kind == Region::pinned && access != Access::write &&
          warp.registers[kTimer][lane] < kMillisecond) {
        ++grid_.early_host_reads;
      }
      return region_->data + (address - region_->address);
  }
}

void Block::check_race(const Warp& warp, int lane, std::size_t at, std::size_t bytes,
                       Access access) {
  const Touch mine{clock_, static_cast<std::uint16_t>((warp.index * kLanes) + lane),
                   access == Access::atomic};
  const auto check = [&](const Touch& other) {
    if (other.time < barrier_time_ || other.thread == mine.thread) return;
    if (other.atomic && mine.atomic) return;
    if (other.thread / kLanes == warp.index && other.time < warp.met[lane][other.thread % kLanes])
      return;
    throw Fault(concat("threads ", other.thread, " and ", mine.thread, " race for byte ", at,
                       " of shared memory"));
  };
  for (std::size_t i = at; i < at + bytes; ++i) {
    History& history = history_[i];
    check(history.write);
    if (access == Access::read) {
      if (history.reads[0].thread != mine.thread) history.reads[1] = history.reads[0];
      history.reads[0] = mine;
    } else {
      check(history.reads[0]);
      check(history.reads[1]);
      history.write = mine;
    }
  }
}

}  // namespace tokenferry::stand_in
