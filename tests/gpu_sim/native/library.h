// What cuBLAS and cuDNN have in common: handles that keep a stream, and status codes of their own.
// Each of their operations counts as one kernel, though the real one may launch several.
#pragma once

#include "capture.h"
#include "kernels.h"

namespace sim {

// Their headers come only with hundreds of megabytes of kernels, so parameters are declared by their width.
using Pointer = const void*;

class Library {
 public:
  // `failure` is the status of every call that fails. As in the real libraries, it hides CUDA's error.
  Library(const std::string& name, int failure)
      : name_(name), failure_(failure), handles_((name + " handle").c_str()) {}

  // The real one allocates.
  int create(void** handle) {
    return status(call, [&] {
      unsafe_in_capture(name_ + "Create");
      handles_.add(handle, std::make_shared<State>(State{current_gpu()}));
    });
  }

  // Both libraries document that this implies cudaDeviceSynchronize.
  int destroy(Pointer handle) {
    return status(query, [&] {
      const int gpu = handles_.at(handle)->gpu;
      handles_.remove(handle);
      synchronize_gpu(gpu, name_ + "Destroy");
    });
  }

  int set_stream(Pointer handle, cudaStream_t stream) {
    return status(query, [&] { handles_.at(handle)->stream = stream; });
  }

  int get_stream(Pointer handle, cudaStream_t* stream) {
    return status(query, [&] { *stream = handles_.at(handle)->stream; });
  }

  int run(const char* function, Pointer handle, const std::vector<Pointer>& operands) {
    return status(call, [&] { launch(function, handles_.at(handle)->stream, operands); });
  }

 private:
  struct State {
    int gpu;
    cudaStream_t stream = nullptr;
  };

  int status(cudaError_t (*enter)(const Body&), const Body& body) {
    return apart(enter, body) ? failure_ : 0;
  }

  std::string name_;
  int failure_;
  Handles<State> handles_;
};

}  // namespace sim

// Defines the constructor of a descriptor that keeps nothing. Callers only check that it is not null.
#define CREATES_DESCRIPTOR(name)           \
  extern "C" int name(void** descriptor) { \
    *descriptor = descriptor;              \
    return 0;                              \
  }
