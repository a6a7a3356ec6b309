// How every entry point runs: under one lock, with failures thrown inside and returned as codes outside.
//
// Global state is made with `new` and never destroyed, since callers free things while the process exits.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "ledger.h"

namespace sim {

using Body = std::function<void()>;

// For calls that need no context, and so work on a broken GPU.
cudaError_t query(const Body& body);
// For calls that use the thread's GPU. After a sticky error they do nothing but return it.
cudaError_t call(const Body& body);
// For calls that free something. After a sticky error they still free it, and return the error.
cudaError_t release(const Body& body);
// Runs one of the above for another library, whose failures cudaGetLastError does not report.
cudaError_t apart(cudaError_t (*enter)(const Body&), const Body& body);

// Ends the present call with an error that a correct program can meet, such as running out of memory.
[[noreturn]] void fail(cudaError_t error);
// Records a mistake of the program's, which a real GPU might or might not report.
void fault(const std::string& what);
// Both.
[[noreturn]] void reject(cudaError_t error, const std::string& what);

// The GPU of the calling thread.
int& current_gpu();

// Unique across all types, and never used twice.
void* new_handle();

// The live objects of one kind. A stale handle is a fault, never a crash.
template <typename Object>
class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  template <typename Handle>
  void add(Handle* handle, std::shared_ptr<Object> object) {
    *handle = static_cast<Handle>(new_handle());
    objects_[*handle] = std::move(object);
    count("created", kind_);
    count("alive", kind_);
  }

  const std::shared_ptr<Object>& at(const void* handle) const {
    const auto found = objects_.find(handle);
    if (found == objects_.end()) reject(cudaErrorInvalidResourceHandle, "use of a destroyed " + kind_);
    return found->second;
  }

  void remove(const void* handle) {
    at(handle);
    objects_.erase(handle);
    count("alive", kind_, -1);
  }

  const auto& all() const { return objects_; }

 private:
  std::string kind_;
  std::map<const void*, std::shared_ptr<Object>> objects_;
};

}  // namespace sim

// Defines an entry point that has nothing to do where kernels do nothing, such as a descriptor's setter.
// On x86-64 a function may ignore its arguments, and zero is success in every library.
#define INERT(name) \
  extern "C" int name() { return 0; }
