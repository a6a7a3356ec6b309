#include "streams.h"

#include "capture.h"
#include "memory.h"

namespace sim {
namespace {

auto& streams = *new Handles<Stream>("stream");
auto& default_streams = *new std::map<int, std::shared_ptr<Stream>>;

Stream& default_stream(int gpu) {
  auto& stream = default_streams[gpu];
  if (!stream) stream = std::make_shared<Stream>(gpu, false);
  return *stream;
}

// The default stream comes after every blocking stream of its GPU, and they come after it.
void take_turn(Stream& stream, const std::string& what) {
  Stream& shared = default_stream(stream.gpu);
  if (stream.blocking) order_after(stream, shared.end());
  if (&stream != &shared) return;
  for (const auto& [handle, other] : streams.all()) {
    if (!other->blocking || other->gpu != stream.gpu) continue;
    if (other->capture)
      invalidate(*other->capture, cudaErrorStreamCaptureImplicit, what + " on the default stream");
    order_after(stream, other->end());
  }
}

void wait_for_stream(cudaStream_t handle, const std::string& function) {
  Stream& stream = stream_of(handle);
  if (stream.capture) invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported, function);
  unsafe_in_capture(function);
  take_turn(stream, function);
  count("waits", function);
  finish(stream.end());
}

}  // namespace

Stream& stream_of(cudaStream_t handle) {
  const bool special = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return special ? default_stream(current_gpu()) : *streams.at(handle);
}

void submit(Stream& stream, Work work) {
  if (stream.capture) return add_node(stream, std::move(work));
  take_turn(stream, work.name);
  count_work(work, false);
  stream.queue.push_back(std::move(work));
}

void count_work(const Work& work, bool replayed) {
  if (work.type == cudaGraphNodeTypeKernel) count(replayed ? "replayed" : "kernels", work.name);
  if (work.type == cudaGraphNodeTypeMemcpy || work.type == cudaGraphNodeTypeMemset) {
    count("copies", work.name);
    count("copied_bytes", work.name, work.copy.extent.width * work.copy.extent.height);
  }
}

void order_after(Stream& stream, const Mark& mark) {
  if (mark.stream && mark.stream->done < mark.position)
    stream.queue.push_back({cudaGraphNodeTypeWaitEvent, "a wait", {}, [mark] { finish(mark); }});
}

void perform(const Work& work) {
  for (const void* operand : work.operands)
    if (const Block* block = block_at(operand); block && block->freed)
      return fault("freed memory is used by " + work.name);
  if (work.run) work.run();
}

void finish(const Mark& mark) {
  for (Stream* stream = mark.stream.get(); stream && stream->done < mark.position;) {
    const Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    ++stream->done;
    perform(work);
  }
}

void finish_gpu(int gpu) {
  finish(default_stream(gpu).end());
  for (const auto& [handle, stream] : streams.all())
    if (stream->gpu == gpu) finish(stream->end());
}

void synchronize_gpu(int gpu, const std::string& function) {
  conflicts_with_captures(gpu, function);
  count("waits", function);
  finish_gpu(gpu);
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  const bool blocking = !(flags & cudaStreamNonBlocking);
  return call([&] { streams.add(handle, std::make_shared<Stream>(current_gpu(), blocking)); });
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithFlags(handle, 0); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int) {
  return cudaStreamCreateWithFlags(handle, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return release([&] {
    Stream& stream = *streams.at(handle);
    if (stream.capture) {
      fault("cudaStreamDestroy during a capture");
      close_capture(stream);
    }
    finish(stream.end());
    streams.remove(handle);
  });
}

cudaError_t cudaStreamGetFlags(cudaStream_t handle, unsigned* flags) {
  return query([&] {
    const Stream& stream = stream_of(handle);
    *flags = stream.blocking || &stream == &default_stream(stream.gpu) ? 0 : cudaStreamNonBlocking;
  });
}

cudaError_t cudaStreamGetDevice(cudaStream_t handle, int* gpu) {
  return query([&] { *gpu = stream_of(handle).gpu; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return call([&] { wait_for_stream(handle, "cudaStreamSynchronize"); });
}

// Nothing else would move the queue on, so a poll waits.
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return call([&] { wait_for_stream(handle, "cudaStreamQuery"); });
}

cudaError_t cudaDeviceSynchronize() {
  return call([] { synchronize_gpu(current_gpu(), "cudaDeviceSynchronize"); });
}

// The function runs on the thread that waits for it, under the lock.
cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* data) {
  return call([&] {
    submit(stream_of(handle), {cudaGraphNodeTypeHost, "a host function", {}, [=] { function(data); }});
  });
}

}  // extern "C"
