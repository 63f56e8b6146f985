#pragma once

#include <cstdint>
#include <vector>

#include "device/backend.hpp"
#include "ep/kernels.hpp"

namespace tokenferry::ep {

/// A caller's placement. The engine sees its entries, rank after rank, as so many experts in
/// contiguous runs.
class PlacementMap {
 public:
  /// The most entries that a placement of `experts` may have.
  static int most_entries(int experts) { return experts + std::max(experts, 256); }

  /// `lists` has the expert ids of each rank; every expert is in at least one, and once at most in
  /// each. Waits until the tables are on the device.
  PlacementMap(const std::vector<std::vector<std::int64_t>>& lists, const Shape& plain,
               device::Backend& backend, Kernels& kernels, Seconds timeout);

  [[nodiscard]] plan::Placement on_host() const { return {entries(), ranks_, table_.data()}; }
  [[nodiscard]] plan::Placement on_device() const { return {entries(), ranks_, device_table()}; }
  [[nodiscard]] const std::int32_t* first_copy() const { return device_table() + ranks_ + 1; }
  [[nodiscard]] const std::int32_t* copies() const { return first_copy() + experts_ + 1; }
  [[nodiscard]] bool has_copies() const { return entries() > experts_; }
  [[nodiscard]] int expert_of(int entry) const { return ids_[entry]; }
  /// Differs between placements, and is never 0.
  [[nodiscard]] std::uint64_t fingerprint() const { return fingerprint_; }

 private:
  [[nodiscard]] int entries() const { return static_cast<int>(ids_.size()); }
  [[nodiscard]] const std::int32_t* device_table() const {
    return reinterpret_cast<const std::int32_t*>(memory_.get());
  }

  int experts_;
  int ranks_;
  std::vector<std::int32_t> ids_;
  std::vector<std::int32_t> table_;  // Each rank's first entry, each expert's first copy, copies.
  std::uint64_t fingerprint_ = 0;
  device::Memory memory_;
};

}  // namespace tokenferry::ep
