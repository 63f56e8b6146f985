#pragma once

#include <source_location>

#include "core/check.hpp"
#include "stand_in/machine.hpp"

// What every call of the CUDA API goes through.
namespace tokenferry::stand_in {

/// An error that CUDA returns to a correct program too.
struct Refusal : std::exception {
  explicit Refusal(cudaError_t its_status) : status(its_status) {}
  cudaError_t status;
};

/// The GPUs of this thread's stack of contexts.
inline thread_local std::vector<int> contexts;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

inline void require(bool holds, const char* fault) {
  if (!holds) throw Fault(fault);
}

struct Call {
  Machine& machine = Machine::get();
  Lock lock{machine.mutex};

  /// Of the current context.
  static int gpu() {
    require(!contexts.empty(), "no context is current, so CUDA would make one on GPU 0");
    return contexts.back();
  }
  [[nodiscard]] GpuState& state() const { return machine.gpus[gpu()]; }

  /// A stream that work is put on.
  [[nodiscard]] std::shared_ptr<Queue> queue(cudaStream_t stream) const {
    auto found = machine.queue(stream, gpu());
    require(found->gpu == gpu(), "the stream is not of the current context");
    if (state().faulted) throw Refusal(cudaErrorLaunchFailure);
    return found;
  }

  /// For a call that CUDA forbids while any thread captures, unless this one is in relaxed mode.
  void refuse_beside_captures() const {
    if (capture_mode == cudaStreamCaptureModeRelaxed || machine.captures.empty()) return;
    for (const auto& capture : machine.captures) capture->spoilt = true;
    throw Fault("it spoils a capture that is under way");
  }
};

/// Runs `body` on a Call. A broken rule gives an error, and fails the test even if that is ignored.
template <class Body>
cudaError_t serve(const Body& body, std::source_location where = std::source_location::current()) {
  Call call;
  try {
    body(call);
    return cudaSuccess;
  } catch (const Refusal& refusal) {
    return refusal.status;
  } catch (const Fault& fault) {
    const std::string_view name = where.function_name();
    call.machine.faults.push_back(concat(name.substr(0, name.find('(')), ": ", fault.what()));
    return cudaErrorInvalidValue;
  }
}

}  // namespace tokenferry::stand_in
