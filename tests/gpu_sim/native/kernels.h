// Kernels. A launch is checked, counted and queued, and computes nothing.
#pragma once

#include "streams.h"

namespace sim {

// `operands` are the addresses that it is known to use. Any that is not from this library is ignored.
void launch(const std::string& name, cudaStream_t stream, std::vector<const void*> operands);
// Returns a handle for a kernel that is loaded by its symbol.
void* load_kernel(const char* symbol);
// `kernel` is such a handle, or the host address of a kernel that nvcc compiled in.
void launch_kernel(const void* kernel, void** arguments, cudaStream_t stream);

}  // namespace sim
