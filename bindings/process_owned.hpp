#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>
#include <tuple>
#include <utility>

#include "core/check.hpp"

namespace tokenferry::python {

/// The forks that have led to this process since the module was loaded. `getpid` would be a system
/// call.
inline std::atomic<int> forks = 0;
inline const int kCountsForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

/// Owns an object that a forked child must leave alone: the child lacks its threads, and may have
/// copies of its mutexes that are locked for good. There it refuses access and is never destroyed.
template <class Object>
class ProcessOwned {
 public:
  /// `kind` is the name of the Python class.
  explicit ProcessOwned(const char* kind, std::unique_ptr<Object> object = nullptr)
      : kind_(kind), object_(std::move(object)) {}
  ProcessOwned(ProcessOwned&&) noexcept = default;
  ProcessOwned& operator=(ProcessOwned&&) = delete;
  ~ProcessOwned() { reset(); }

  [[nodiscard]] bool inherited() const { return forks != forks_; }

  Object* operator->() const {
    if (inherited()) {
      refuse(kind_, "this ", kind_, " belongs to the parent process, ",
             "and a forked child cannot use it; make a new one in the child");
    }
    return object_.get();
  }
  Object& operator*() const { return *operator->(); }

  void reset(std::unique_ptr<Object> object = nullptr) {
    if (inherited()) std::ignore = object_.release();
    object_ = std::move(object);
  }

 private:
  const char* kind_;
  int forks_ = forks;
  std::unique_ptr<Object> object_;
};

}  // namespace tokenferry::python
