#include "calls.h"

#include <unistd.h>

#include <cstdio>
#include <mutex>
#include <set>
#include <utility>

namespace sim {
namespace {

auto& lock = *new std::recursive_mutex;
auto& contexts = *new std::set<int>;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t sticky_error() {
  return controls().breaks_at[0] ? cudaSuccess : static_cast<cudaError_t>(controls().sticky_error);
}

}  // namespace

cudaError_t query(const Body& body) {
  const std::lock_guard guard(lock);
  try {
    body();
    return cudaSuccess;
  } catch (cudaError_t error) {
    return last_error = error;
  }
}

cudaError_t call(const Body& body) {
  return query([&] {
    if (sticky_error()) fail(sticky_error());
    if (contexts.insert(current_gpu()).second) count("contexts", std::to_string(current_gpu()));
    body();
  });
}

cudaError_t release(const Body& body) {
  return query([&] {
    body();
    if (sticky_error()) fail(sticky_error());
  });
}

cudaError_t apart(cudaError_t (*enter)(const Body&), const Body& body) {
  const cudaError_t before = last_error;
  const cudaError_t error = enter(body);
  last_error = before;
  return error;
}

void fail(cudaError_t error) { throw error; }

void fault(const std::string& what) {
  count("faults", what);
  fprintf(stderr, "gpu_sim: fault in process %d: %s\n", getpid(), what.c_str());
}

void reject(cudaError_t error, const std::string& what) {
  fault(what);
  fail(error);
}

int& current_gpu() {
  thread_local int gpu = 0;
  return gpu;
}

void* new_handle() {
  static uintptr_t last = 0x1000;  // past the special streams
  return reinterpret_cast<void*>(last += 16);
}

}  // namespace sim

using namespace sim;

extern "C" {

// What the generated stubs call.
void gpu_sim_unimplemented(const char* name) {
  query([&] {
    count("unimplemented", name);
    fault(std::string(name) + " is not implemented in tests/gpu_sim/native");
  });
}

cudaError_t cudaPeekAtLastError() { return sticky_error() ? sticky_error() : last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
#define ERROR_NAME(name) \
  case name: return #name;
#include "error_names.inc"
    default: return "unrecognized error code";
  }
}

// CUDA's own words, for the errors whose text a caller may match.
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    default: return cudaGetErrorName(error);
  }
}

}  // extern "C"
