// CUDA's calls for streams, events and captures.
#include <algorithm>

#include "stand_in/call.hpp"

using namespace tokenferry::stand_in;

struct CUevent_st {  // NOLINT(readability-identifier-naming): CUDA's name.
  int gpu;
  bool timed;
  Mark mark{};
  std::shared_ptr<Clock::time_point> time{};
  int queries = 0;  ///< Since it was recorded, and before it passed.
  std::shared_ptr<Capture> capture{};
  std::set<std::size_t> behind{};
};

// NOLINTBEGIN(readability-*-name)
extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return serve([&](Call&) {
    Call::gpu();
    *lowest = 0;
    *highest = -5;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return serve([&](Call& call) {
    require(flags == cudaStreamNonBlocking, "only non-blocking streams are known");
    *stream = call.machine.create_stream(Call::gpu());
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return serve([&](Call& call) {
    call.machine.queue(stream, Call::gpu());
    call.machine.destroy_stream(stream);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return serve([&](Call&) {
    require(flags == cudaEventDisableTiming || flags == 0, "unknown flags");
    *event = new CUevent_st{Call::gpu(), flags == 0};
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return serve([&](Call&) {
    Call::gpu();
    delete event;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return serve([&](Call& call) {
    const auto queue = call.queue(stream);
    require(event->gpu == queue->gpu, "the event and the stream are of different GPUs");
    *event = {event->gpu, event->timed, {}, {}, 0, queue->capture, queue->behind};
    if (queue->capture) return;
    if (event->timed) {
      event->time = std::make_shared<Clock::time_point>();
      call.machine.enqueue(queue, once([time = event->time] { *time = Clock::now(); }));
    }
    event->mark = Machine::end(queue);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return serve([&](Call& call) {
    const auto queue = call.queue(stream);
    require(flags == 0, "unknown flags");
    if (event->capture) {
      require(std::ranges::count(call.machine.captures, event->capture) == 1,
              "the event is of a capture that has ended");
      require(stream != nullptr, "the default stream cannot be captured");
      require(!queue->capture || queue->capture == event->capture, "two captures are merged");
      queue->capture = event->capture;
      queue->behind.insert(event->behind.begin(), event->behind.end());
    } else if (event->mark.queue) {
      if (queue->capture) queue->capture->spoilt = true;
      require(!queue->capture, "a capture waits for an event from outside it");
      call.machine.enqueue(queue, nullptr, event->mark);
    }
  });
}

// The first query finds queued work unfinished. One who asks again is waiting for it.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return serve([&](Call& call) {
    call.refuse_beside_captures();
    if (event->capture) event->capture->spoilt = true;
    require(!event->capture, "the event was recorded in a capture");
    if (!event->mark.reached() && ++event->queries == 2) ++call.state().counts.host_waits;
    const bool passed =
        event->queries < 2 ? event->mark.reached() : call.machine.drive(event->mark);
    if (call.state().faulted) throw Refusal(cudaErrorLaunchFailure);
    if (!passed) throw Refusal(cudaErrorNotReady);
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  return serve([&](Call& call) {
    Call::gpu();
    call.refuse_beside_captures();
    require(first->time && second->time, "an event keeps no time");
    if (!first->mark.reached() || !second->mark.reached()) throw Refusal(cudaErrorNotReady);
    *milliseconds = std::chrono::duration<float, std::milli>(*second->time - *first->time).count();
  });
}

cudaError_t cudaDeviceSynchronize() {
  return serve([&](Call& call) {
    call.refuse_beside_captures();
    ++call.state().counts.host_waits;
    call.machine.finish_gpu(call.lock, Call::gpu());
    if (call.state().faulted) throw Refusal(cudaErrorLaunchFailure);
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* /*count*/) {
  return serve([&](Call& call) {
    const auto& capture = call.machine.queue(stream, Call::gpu())->capture;
    *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (capture) *id = capture->id;
  });
}

}  // extern "C"
// NOLINTEND(readability-*-name)
