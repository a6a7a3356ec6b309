// Streams. Work waits in its queue until the host waits for it, so a missing wait always gives stale bytes.
#pragma once

#include <deque>
#include <vector>

#include "calls.h"

namespace sim {

struct Capture;
struct Stream;

// One piece of work: in a queue, or as a node of a graph.
struct Work {
  cudaGraphNodeType type;
  std::string name;                   // a kernel's name, or a copy's direction
  std::vector<const void*> operands;  // it is a fault if one is freed by the time that the work runs
  Body run;                           // may be empty
  cudaMemcpy3DParms copy{};
};

// The point after the first `position` pieces of work in a stream.
struct Mark {
  std::shared_ptr<Stream> stream;
  size_t position = 0;
};

// How many nodes of each stream in a capture come before some point.
using Progress = std::map<const Stream*, size_t>;

struct Stream : std::enable_shared_from_this<Stream> {
  Stream(int gpu, bool blocking) : gpu(gpu), blocking(blocking) {}
  Mark end() { return {shared_from_this(), done + queue.size()}; }

  const int gpu;
  const bool blocking;  // it takes turns with the default stream
  std::deque<Work> queue;
  size_t done = 0;
  std::shared_ptr<Capture> capture;
  Progress progress;  // in `capture`
};

// The special handles give the default stream of the thread's GPU.
Stream& stream_of(cudaStream_t handle);
// Counts the work and queues it, or adds it to the stream's capture.
void submit(Stream& stream, Work work);
// Counts work as handed to the GPU: by itself, or in the launch of a graph.
void count_work(const Work& work, bool replayed);
// Makes the stream's later work come after the mark.
void order_after(Stream& stream, const Mark& mark);

void perform(const Work& work);
// Performs what comes before the mark.
void finish(const Mark& mark);
void finish_gpu(int gpu);
// What cudaDeviceSynchronize does, for it and for the functions that imply it.
void synchronize_gpu(int gpu, const std::string& function);

}  // namespace sim
