// Events, which mark a point in a stream or in a capture.
#include "capture.h"

using namespace sim;

namespace {

struct Event {
  int gpu;
  Mark mark;
  std::shared_ptr<Capture> capture;  // if it was last recorded in one
  Progress progress;                 // in that capture
};

auto& events = *new Handles<Event>("event");

void wait_for_event(cudaEvent_t handle, const std::string& function) {
  const Event& event = *events.at(handle);
  if (event.capture) invalidate(*event.capture, cudaErrorCapturedEvent, function + " of an event recorded");
  unsafe_in_capture(function);
  count("waits", function);
  finish(event.mark);
}

}  // namespace

extern "C" {

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  return call([&] { events.add(handle, std::make_shared<Event>(Event{current_gpu()})); });
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return release([&] { events.remove(handle); });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  return call([&] {
    Event& event = *events.at(handle);
    Stream& stream = stream_of(stream_handle);
    if (event.gpu != stream.gpu)
      reject(cudaErrorInvalidResourceHandle, "an event is recorded on another GPU's stream");
    if (stream.capture) require_valid(*stream.capture);
    event = {event.gpu, stream.end(), stream.capture, stream.progress};
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned) {
  return cudaEventRecord(handle, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return call([&] { wait_for_event(handle, "cudaEventSynchronize"); });
}

// Nothing else would move the queue on, so a poll waits.
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return call([&] { wait_for_event(handle, "cudaEventQuery"); });
}

// Times mean nothing here. This one is positive, so that a caller can divide by it.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return call([&] { *milliseconds = 1; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t handle, unsigned flags) {
  return call([&] {
    Stream& stream = stream_of(stream_handle);
    const Event& event = *events.at(handle);
    if (event.capture)
      join_capture(stream, event.capture, event.progress);
    else if (!stream.capture)
      order_after(stream, event.mark);
    else if (flags & cudaEventWaitExternal)
      submit(stream,
             {cudaGraphNodeTypeWaitEvent, "a wait", {}, [late = events.at(handle)] { finish(late->mark); }});
    else if (event.mark.stream)
      invalidate(*stream.capture, cudaErrorStreamCaptureIsolation, "a wait for uncaptured work");
  });
}

}  // extern "C"
