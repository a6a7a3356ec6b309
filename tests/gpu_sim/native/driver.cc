// libcuda, in terms of the runtime. The two share their error numbers, attribute numbers and streams.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>

#include "devices.h"
#include "kernels.h"
#include "memory.h"

using namespace sim;

namespace {

CUresult result(cudaError_t error) { return static_cast<CUresult>(error); }

// Each GPU has only its primary context.
CUcontext context_of(int gpu) { return reinterpret_cast<CUcontext>(uintptr_t{1} + gpu); }
int gpu_of(CUcontext context) { return reinterpret_cast<uintptr_t>(context) - 1; }

constexpr int kDeepestStack = 16;
thread_local int pushed_over[kDeepestStack], depth = 0;

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return gpu_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return result(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return result(cudaGetDeviceCount(count)); }
CUresult cuMemGetInfo(size_t* free, size_t* total) { return result(cudaMemGetInfo(free, total)); }

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* found) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  *function = dlsym(library, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(library, name);
  if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** text) {
  *text = cudaGetErrorName(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int gpu) {
  return result(apart(query, [&] { require_gpu(*device = gpu); }));
}

CUresult cuDeviceGetName(char* text, int size, CUdevice gpu) {
  cudaDeviceProp properties{};
  const cudaError_t error = cudaGetDeviceProperties(&properties, gpu);
  snprintf(text, size, "%s", properties.name);
  return result(error);
}

CUresult cuDeviceGetPCIBusId(char* text, int size, CUdevice gpu) {
  return result(cudaDeviceGetPCIBusId(text, size, gpu));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice gpu) {
  return result(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), gpu));
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  *bytes = total_memory();
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
  *context = context_of(gpu);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) { return cuDevicePrimaryCtxRetain(context, current_gpu()); }
CUresult cuCtxGetDevice(CUdevice* gpu) { return result(cudaGetDevice(gpu)); }
CUresult cuCtxSetCurrent(CUcontext context) {
  return context ? result(cudaSetDevice(gpu_of(context))) : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (depth == kDeepestStack) return CUDA_ERROR_OUT_OF_MEMORY;
  pushed_over[depth++] = current_gpu();
  return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) cuCtxGetCurrent(context);
  current_gpu() = pushed_over[--depth];
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  return result(apart(query, [&] {
    const Block* block = block_at(reinterpret_cast<void*>(address));
    if (!block || block->freed) fail(static_cast<cudaError_t>(CUDA_ERROR_NOT_FOUND));
    if (start) *start = reinterpret_cast<CUdeviceptr>(block->start);
    if (size) *size = block->size;
  }));
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return result(apart(call, [&] { *module = static_cast<CUmodule>(new_handle()); }));
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* symbol) {
  return result(apart(call, [&] { *kernel = static_cast<CUfunction>(load_kernel(symbol)); }));
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void** arguments, void**) {
  return result(apart(call, [&] { launch_kernel(kernel, arguments, stream); }));
}

CUresult cuLaunchCooperativeKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned,
                                   unsigned, unsigned, CUstream stream, void** arguments) {
  return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction kernel, void** arguments, void**) {
  return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, launch->hStream, arguments, nullptr);
}

}  // extern "C"
