#include "kernels.h"

#include <cxxabi.h>

#include <cstdlib>
#include <cstring>

#include "memory.h"

namespace sim {
namespace {

struct Kernel {
  std::string symbol;
  std::string name;              // read from the symbol at the first launch...
  std::vector<size_t> pointers;  // ...with the positions of the parameters that are pointers
};

// What <<<...>>> hands over between its two halves.
struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

auto& kernels = *new std::map<const void*, Kernel>;
thread_local Configuration configuration;

bool ends_with(const std::string& text, const std::string& end) {
  return text.size() >= end.size() && text.compare(text.size() - end.size(), end.size(), end) == 0;
}

// Reads "void name<...>(parameters)" from the right. Pointers inside a struct stay unseen.
void read_signature(Kernel& kernel) {
  char* demangled = abi::__cxa_demangle(kernel.symbol.c_str(), nullptr, nullptr, nullptr);
  const std::string text = kernel.name = demangled ? demangled : kernel.symbol;
  free(demangled);
  if (!ends_with(text, ")")) return;
  std::vector<std::string> parameters;
  size_t end = text.size() - 1;
  for (int at = end - 1, depth = 0; at >= 0; --at) {
    depth += (strchr(")>]", text[at]) != nullptr) - (strchr("(<[", text[at]) != nullptr);
    if (depth > 0 || (depth == 0 && text[at] != ',')) continue;
    if (end > at + 2u) parameters.insert(parameters.begin(), text.substr(at + 1, end - at - 1));
    end = at;
    if (depth < 0) break;
  }
  const size_t start = text.rfind("void ", 0) == 0 ? strlen("void ") : 0;
  kernel.name = text.substr(start, end - start);
  for (size_t i = 0; i < parameters.size(); ++i)
    if (ends_with(parameters[i], "*")) kernel.pointers.push_back(i);
}

void break_if_asked(const std::string& name) {
  Controls& asked = controls();
  if (!asked.breaks_at[0] || !asked.sticky_error || name.find(asked.breaks_at) == std::string::npos) return;
  asked.breaks_at[0] = 0;
  fail(static_cast<cudaError_t>(asked.sticky_error));
}

}  // namespace

void launch(const std::string& name, cudaStream_t handle, std::vector<const void*> operands) {
  break_if_asked(name);
  Stream& stream = stream_of(handle);
  if (stream.gpu != current_gpu())
    reject(cudaErrorInvalidResourceHandle, "another GPU's stream is used by " + name);
  for (const void* operand : operands)
    if (const Block* block = block_at(operand); block && !block->pinned && block->gpu != stream.gpu)
      fault("another GPU's memory is used by " + name);
  submit(stream, {cudaGraphNodeTypeKernel, name, std::move(operands)});
}

void* load_kernel(const char* symbol) {
  void* handle = new_handle();
  kernels[handle] = {symbol};
  return handle;
}

void launch_kernel(const void* handle, void** arguments, cudaStream_t stream) {
  const auto found = kernels.find(handle);
  if (found == kernels.end()) reject(cudaErrorInvalidDeviceFunction, "a launch of an unknown kernel");
  Kernel& kernel = found->second;
  if (kernel.name.empty()) read_signature(kernel);
  std::vector<const void*> operands;
  for (size_t position : kernel.pointers)
    if (arguments) operands.push_back(*static_cast<void**>(arguments[position]));
  launch(kernel.name, stream, std::move(operands));
}

}  // namespace sim

using namespace sim;

INERT(__cudaRegisterFatBinaryEnd)
INERT(__cudaRegisterVar)
INERT(__cudaUnregisterFatBinary)

extern "C" {

// The names with two underscores are those that nvcc's generated code calls.

void** __cudaRegisterFatBinary(void*) {
  static void* binary;
  return &binary;
}

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* symbol) {
  query([&] { kernels[kernel] = {symbol}; });
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  return call([&] { launch_kernel(kernel, arguments, stream); });
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, {}, {}, arguments, 0, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                                        cudaStream_t stream) {
  return cudaLaunchKernel(kernel, {}, {}, arguments, 0, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, {}, {}, arguments, 0, launch->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  // Field by field: the caller's struct may be from older headers, and shorter.
  attributes->sharedSizeBytes = attributes->constSizeBytes = attributes->localSizeBytes = 0;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxDynamicSharedSizeBytes = 48 << 10;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

}  // extern "C"
