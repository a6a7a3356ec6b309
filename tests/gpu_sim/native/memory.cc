#include "memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "capture.h"
#include "devices.h"

namespace sim {
namespace {

auto& blocks = *new std::map<const char*, Block>;
auto& used = *new std::map<int, size_t>;  // by GPU

char* map_pages(void* at, size_t size, int access) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* pages = mmap(at, size, access, flags, -1, 0);
  if (pages == MAP_FAILED) fail(cudaErrorMemoryAllocation);
  return static_cast<char*>(pages);
}

size_t free_memory(int gpu) { return total_memory() - std::min(total_memory(), used[gpu]); }

void account(const Block& block, int64_t change) {
  if (!block.pinned) used[block.gpu] += change;
  count("memory", block.pinned ? "pinned" : std::to_string(block.gpu), change);
}

void* allocate(const char* function, size_t size, bool pinned) {
  unsafe_in_capture(function);
  if (!size) return nullptr;
  if (!pinned && size > free_memory(current_gpu())) fail(cudaErrorMemoryAllocation);
  // The spare byte keeps the address just past a block out of the next one.
  char* bytes = map_pages(nullptr, size + 1, PROT_READ | PROT_WRITE);
  char* start = pinned ? bytes : map_pages(nullptr, size + 1, PROT_NONE);
  account(blocks[start] = {start, size, bytes, current_gpu(), pinned}, size);
  count("allocations", pinned ? "pinned" : "device");
  return start;
}

void deallocate(const char* function, void* start, bool pinned) {
  if (!start) return;
  unsafe_in_capture(function);
  const auto found = blocks.find(static_cast<char*>(start));
  if (found == blocks.end() || found->second.freed || found->second.pinned != pinned ||
      found->second.registered)
    reject(cudaErrorInvalidValue, std::string(function) + " of an address that is not allocated");
  Block& block = found->second;
  finish_gpu(block.gpu);  // as CUDA does
  if (pinned)
    map_pages(block.bytes, block.size + 1, PROT_NONE);
  else
    munmap(block.bytes, block.size + 1);
  block.freed = true;
  account(block, -static_cast<int64_t>(block.size));
  count("frees", pinned ? "pinned" : "device");
}

}  // namespace

const Block* block_at(const void* address) {
  const char* byte = static_cast<const char*>(address);
  auto after = blocks.upper_bound(byte);
  if (after == blocks.begin()) return nullptr;
  const Block& block = (--after)->second;
  return byte < block.start + block.size ? &block : nullptr;
}

char* bytes_at(const void* address) {
  char* byte = static_cast<char*>(const_cast<void*>(address));
  const Block* block = block_at(address);
  return block ? block->bytes + (byte - block->start) : byte;
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) {
  return call([&] { *address = allocate("cudaMalloc", size, false); });
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return call([&] { *address = allocate("cudaHostAlloc", size, true); });
}

cudaError_t cudaMallocHost(void** address, size_t size) { return cudaHostAlloc(address, size, 0); }

cudaError_t cudaFree(void* address) {
  return release([&] { deallocate("cudaFree", address, false); });
}

cudaError_t cudaFreeHost(void* address) {
  return release([&] { deallocate("cudaFreeHost", address, true); });
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  return call([&] {
    unsafe_in_capture("cudaHostRegister");
    char* start = static_cast<char*>(address);
    const auto next = blocks.lower_bound(start);
    if (block_at(start) || (next != blocks.end() && next->first < start + size))
      reject(cudaErrorHostMemoryAlreadyRegistered, "cudaHostRegister of memory that is pinned already");
    account(blocks[start] = {start, size, start, current_gpu(), true, false, true}, size);
    count("allocations", "registered");
  });
}

cudaError_t cudaHostUnregister(void* address) {
  return release([&] {
    unsafe_in_capture("cudaHostUnregister");
    const auto found = blocks.find(static_cast<char*>(address));
    if (found == blocks.end() || !found->second.registered)
      reject(cudaErrorHostMemoryNotRegistered, "cudaHostUnregister of an address that is not registered");
    finish_gpu(found->second.gpu);
    account(found->second, -static_cast<int64_t>(found->second.size));
    count("frees", "registered");
    blocks.erase(found);
  });
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  return call([&] {
    const Block* block = block_at(on_host);
    if (!block || !block->pinned) fail(cudaErrorInvalidValue);
    *on_device = on_host;
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *free = free_memory(current_gpu());
    *total = total_memory();
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return query([&] {
    const Block* block = block_at(address);
    const bool known = block && !block->freed;
    attributes->type = !known          ? cudaMemoryTypeUnregistered
                       : block->pinned ? cudaMemoryTypeHost
                                       : cudaMemoryTypeDevice;
    attributes->device = known ? block->gpu : cudaInvalidDeviceId;
    attributes->devicePointer = known ? const_cast<void*>(address) : nullptr;
    attributes->hostPointer = known && !block->pinned ? nullptr : const_cast<void*>(address);
  });
}

}  // extern "C"
