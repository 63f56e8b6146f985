#pragma once

#include <cstddef>
#include <span>

namespace tokenferry {

/// How ranks first meet. `torch.distributed` and MPI can both fill it.
class Collective {
 public:
  Collective() = default;
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  virtual ~Collective() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Fills `all` with every rank's `mine`, in rank order. All ranks pass the same number of bytes.
  /// It must throw, not hang, when a rank never comes.
  virtual void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) = 0;
};

}  // namespace tokenferry
