#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace tokenferry {

/// The base of everything that tokenferry throws. A message names the operation, the rule and the
/// value.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The call was refused. It moved no data, and the object stays usable.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// A rank exited, left or did not answer in time. This ends the group.
class PeerLost : public Error {
 public:
  PeerLost(const std::string& message, std::vector<int> ranks)
      : Error(message), ranks_(std::move(ranks)) {}

  /// Who is gone. Empty where that cannot be known.
  [[nodiscard]] const std::vector<int>& ranks() const noexcept { return ranks_; }

 private:
  std::vector<int> ranks_;
};

/// Data is not what was written.
class IntegrityError : public Error {
 public:
  explicit IntegrityError(const std::string& message, std::vector<std::int32_t> pages = {})
      : Error(message), pages_(std::move(pages)) {}
  IntegrityError(const std::string& message, std::vector<std::int32_t> pages,
                 std::vector<std::vector<std::int32_t>> group_pages)
      : Error(message), pages_(std::move(pages)), group_pages_(std::move(group_pages)) {}

  /// The ids of the pages that a load could not restore. They hold zeros in the layers that failed.
  [[nodiscard]] const std::vector<std::int32_t>& pages() const noexcept { return pages_; }
  /// The same ids, in a list for each layer group.
  [[nodiscard]] const std::vector<std::vector<std::int32_t>>& group_pages() const noexcept {
    return group_pages_;
  }

 private:
  std::vector<std::int32_t> pages_;
  std::vector<std::vector<std::int32_t>> group_pages_;
};

/// The caller may not touch what it asked for.
class AccessDenied : public Error {
 public:
  using Error::Error;
};

}  // namespace tokenferry
