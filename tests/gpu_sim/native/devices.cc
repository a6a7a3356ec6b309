#include "devices.h"

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "calls.h"

namespace sim {
namespace {

constexpr int kCudaVersion = 13000;

cudaDeviceProp properties_of(int gpu) {
  require_gpu(gpu);
  cudaDeviceProp p{};
  strcpy(p.name, "Simulated H100");
  p.major = 9;
  p.pciBusID = gpu;
  p.totalGlobalMem = total_memory();
  p.l2CacheSize = 50 << 20;
  p.multiProcessorCount = 132;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.maxGridSize[0] = INT_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = 227 << 10;
  p.sharedMemPerMultiprocessor = 228 << 10;
  p.unifiedAddressing = p.canMapHostMemory = p.concurrentKernels = p.cooperativeLaunch = 1;
  return p;
}

int attribute_of(int gpu, cudaDeviceAttr attribute) {
  const cudaDeviceProp p = properties_of(gpu);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return p.major;
    case cudaDevAttrComputeCapabilityMinor: return p.minor;
    case cudaDevAttrPciBusId: return p.pciBusID;
    case cudaDevAttrL2CacheSize: return p.l2CacheSize;
    case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
    case cudaDevAttrWarpSize: return p.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX: return p.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return p.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return p.maxThreadsDim[2];
    case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return p.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return p.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return p.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return p.maxGridSize[2];
    case cudaDevAttrMaxRegistersPerBlock: return p.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return p.regsPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
    case cudaDevAttrUnifiedAddressing: return p.unifiedAddressing;
    case cudaDevAttrCanMapHostMemory: return p.canMapHostMemory;
    case cudaDevAttrConcurrentKernels: return p.concurrentKernels;
    case cudaDevAttrCooperativeLaunch: return p.cooperativeLaunch;
    default: return 0;  // a feature that this GPU lacks
  }
}

}  // namespace

int gpu_count() {
  const char* text = getenv("GPU_SIM_GPUS");
  return text ? atoi(text) : 1;
}

void require_gpu(int gpu) {
  if (gpu < 0 || gpu >= gpu_count()) fail(cudaErrorInvalidDevice);
}

size_t total_memory() { return controls().memory_limit ? controls().memory_limit : size_t{80} << 30; }

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  return query([&] { *version = kCudaVersion; });
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  return query([&] { *count = gpu_count(); });
}

cudaError_t cudaGetDevice(int* gpu) {
  return query([&] { *gpu = current_gpu(); });
}

cudaError_t cudaSetDevice(int gpu) {
  return query([&] {
    require_gpu(gpu);
    current_gpu() = gpu;
    apart(call, [] {});  // makes the context
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  return query([&] { *properties = properties_of(gpu); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
  return query([&] { *value = attribute_of(gpu, attribute); });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int gpu) {
  return query([&] { snprintf(text, size, "0000:%02x:00.0", properties_of(gpu).pciBusID); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return cudaSuccess;
}

}  // extern "C"
