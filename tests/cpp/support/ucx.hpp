#pragma once

#include <string>

namespace tokenferry::testing {

/// Groups that are made meanwhile send rows between hosts over UCX, on the loopback.
class OverUcx {
 public:
  OverUcx();
  OverUcx(const OverUcx&) = delete;
  OverUcx& operator=(const OverUcx&) = delete;
  ~OverUcx();

  std::string problem;  ///< Why there is no UCX. Empty if there is.
};

}  // namespace tokenferry::testing
