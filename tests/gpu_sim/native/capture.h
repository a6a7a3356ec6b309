// Stream capture, and the calls that it forbids. The rules are those that cuda_runtime_api.h gives under
// cudaThreadExchangeStreamCaptureMode. Breaking one is a fault, besides the error that CUDA returns.
#pragma once

#include <thread>

#include "streams.h"

namespace sim {

struct Capture {
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  std::vector<std::shared_ptr<Stream>> streams;  // the first began it, and events drew in the others
  std::vector<Work> nodes;
  bool invalid = false;
};

// For a call that CUDA names "potentially unsafe". Fails if a capture's mode forbids it to this thread.
void unsafe_in_capture(const std::string& function);
// For a call that waits for a whole GPU. Fails if it has any capture, in any mode and on any thread.
void conflicts_with_captures(int gpu, const std::string& function);
[[noreturn]] void invalidate(Capture& capture, cudaError_t error, const std::string& what);
void require_valid(const Capture& capture);

void add_node(Stream& stream, Work work);
// Makes the stream part of the capture, with its later nodes after `progress`.
void join_capture(Stream& stream, const std::shared_ptr<Capture>& capture, const Progress& progress);
// Returns all streams of this stream's capture to ordinary work.
void close_capture(Stream& stream);
// What cudaStreamEndCapture does, but for making the graph.
std::vector<Work> end_capture(Stream& stream);

}  // namespace sim
