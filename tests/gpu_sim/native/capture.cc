#include "capture.h"

#include <algorithm>
#include <set>

namespace sim {
namespace {

auto& open_captures = *new std::set<std::shared_ptr<Capture>>;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool is_own(const Capture& capture) { return capture.thread == std::this_thread::get_id(); }

bool forbids_unsafe_calls(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (is_own(capture)) return capture.mode != cudaStreamCaptureModeRelaxed;
  return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

// Invalidates every capture that objects, and then fails if any did.
void check_captures(const std::string& function, const std::function<bool(const Capture&)>& objects) {
  Capture* spoiled = nullptr;
  for (const auto& capture : open_captures) {
    if (!objects(*capture)) continue;
    capture->invalid = true;
    spoiled = capture.get();
  }
  if (spoiled) invalidate(*spoiled, cudaErrorStreamCaptureUnsupported, function);
}

const char* name_of(cudaStreamCaptureMode mode) {
  if (mode == cudaStreamCaptureModeGlobal) return "global";
  return mode == cudaStreamCaptureModeThreadLocal ? "thread-local" : "relaxed";
}

}  // namespace

void unsafe_in_capture(const std::string& function) { check_captures(function, forbids_unsafe_calls); }

void conflicts_with_captures(int gpu, const std::string& function) {
  check_captures(function, [&](const Capture& capture) { return capture.streams[0]->gpu == gpu; });
}

void invalidate(Capture& capture, cudaError_t error, const std::string& what) {
  capture.invalid = true;
  reject(error, what + " during a capture");
}

void require_valid(const Capture& capture) {
  if (capture.invalid) fail(cudaErrorStreamCaptureInvalidated);
}

void add_node(Stream& stream, Work work) {
  require_valid(*stream.capture);
  if (work.type == cudaGraphNodeTypeKernel) count("captured", work.name);
  stream.capture->nodes.push_back(std::move(work));
  ++stream.progress[&stream];
}

void join_capture(Stream& stream, const std::shared_ptr<Capture>& capture, const Progress& progress) {
  if (!open_captures.count(capture))
    reject(cudaErrorCapturedEvent, "a wait for an event of an ended capture");
  if (stream.capture && stream.capture != capture)
    invalidate(*stream.capture, cudaErrorStreamCaptureMerge, "a wait for another capture");
  if (!stream.capture) capture->streams.push_back(stream.shared_from_this());
  stream.capture = capture;
  for (const auto& [other, nodes] : progress)
    stream.progress[other] = std::max(stream.progress[other], nodes);
}

void close_capture(Stream& stream) {
  const auto capture = stream.capture;
  open_captures.erase(capture);
  for (const auto& member : capture->streams) {
    member->capture = nullptr;
    member->progress.clear();
  }
}

std::vector<Work> end_capture(Stream& stream) {
  const auto capture = stream.capture;
  if (!capture) fail(cudaErrorIllegalState);
  if (capture->streams[0].get() != &stream)
    invalidate(*capture, cudaErrorStreamCaptureUnmatched, "cudaStreamEndCapture on another stream");
  if (capture->mode != cudaStreamCaptureModeRelaxed && !is_own(*capture))
    invalidate(*capture, cudaErrorStreamCaptureWrongThread, "cudaStreamEndCapture on another thread");
  size_t joined = 0;
  for (const auto& [member, nodes] : stream.progress) joined += nodes;
  close_capture(stream);
  require_valid(*capture);
  if (joined < capture->nodes.size())
    reject(cudaErrorStreamCaptureUnjoined, "a capture ends without waiting for a stream that it drew in");
  return std::move(capture->nodes);
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return call([&] {
    if (!handle || handle == cudaStreamLegacy)
      reject(cudaErrorStreamCaptureUnsupported, "a capture of the default stream");
    Stream& stream = stream_of(handle);
    if (stream.capture) reject(cudaErrorIllegalState, "cudaStreamBeginCapture during a capture");
    const auto capture = std::make_shared<Capture>(Capture{mode, std::this_thread::get_id()});
    open_captures.insert(capture);
    join_capture(stream, capture, {});
    count("captures", name_of(mode));
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return call([&] {
    const auto& capture = stream_of(handle).capture;
    *status = !capture           ? cudaStreamCaptureStatusNone
              : capture->invalid ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

}  // extern "C"
