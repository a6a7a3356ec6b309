// Copies and fills. They move real bytes, but only when their stream reaches them.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "capture.h"
#include "memory.h"

using namespace sim;

namespace {

// `height` runs of `width` bytes, which start `pitch` apart.
struct Rows {
  const void* start;
  size_t pitch, width, height;

  size_t span() const { return pitch * (height - 1) + width; }
  cudaPitchedPtr pitched() const { return {const_cast<void*>(start), pitch, width, height}; }

  std::string read() const {
    std::string bytes;
    const char* first = bytes_at(start);
    for (size_t row = 0; row < height; ++row) bytes.append(first + row * pitch, width);
    return bytes;
  }

  void write(const char* source, size_t source_pitch) const {
    char* first = bytes_at(start);
    for (size_t row = 0; row < height; ++row)
      memmove(first + row * pitch, source + row * source_pitch, width);
  }
};

bool is_pageable(const Rows& rows) { return !block_at(rows.start); }
bool on_device(const Rows& rows) { return !is_pageable(rows) && !block_at(rows.start)->pinned; }
std::string place_of(const Rows& rows) {
  return on_device(rows) ? "device" : is_pageable(rows) ? "pageable" : "pinned";
}

bool is_mapped(const Rows& rows) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(rows.start), offset = start % getpagesize();
  return msync(reinterpret_cast<void*>(start - offset), offset + rows.span(), MS_ASYNC) == 0;
}

void check_bounds(const Rows& rows) {
  if (rows.pitch < rows.width) reject(cudaErrorInvalidPitchValue, "a pitch is less than its width");
  const Block* block = block_at(rows.start);
  if (block && block->freed) reject(cudaErrorInvalidValue, "freed memory is used by a copy or fill");
  if (block && static_cast<const char*>(rows.start) + rows.span() > block->start + block->size)
    reject(cudaErrorInvalidValue, "a copy or fill passes the end of its allocation");
}

void check_kind(cudaMemcpyKind kind, const Rows& target, const Rows& source) {
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if ((to_device && is_pageable(target)) || (from_device && is_pageable(source)))
    reject(cudaErrorInvalidValue, "a copy takes pageable memory for device memory");
}

// What a copy does when its turn comes.
Body transfer(const Rows& target, const Rows& source, bool captured) {
  const auto move = [=] { target.write(bytes_at(source.start), source.pitch); };
  // A graph keeps host addresses, not bytes, though whoever made the copy has long since reused them.
  if (captured && is_pageable(target)) return [] { fault("a replay writes to pageable memory"); };
  if (captured && !on_device(source))
    return [=, before = source.read()] {
      if (!is_mapped(source) || source.read() != before)
        return fault("a replay reads host bytes that changed since its capture");
      move();
    };
  // CUDA takes pageable bytes before the call returns.
  if (is_pageable(source)) return [=, staged = source.read()] { target.write(staged.data(), source.width); };
  return move;
}

void copy(const Rows& target, const Rows& source, cudaMemcpyKind kind, Stream& stream) {
  if (!target.width || !target.height) return;
  check_bounds(target);
  check_bounds(source);
  check_kind(kind, target, source);
  Work work{cudaGraphNodeTypeMemcpy,
            place_of(source) + " to " + place_of(target),
            {target.start, source.start},
            transfer(target, source, stream.capture != nullptr)};
  work.copy.dstPtr = target.pitched();
  work.copy.srcPtr = source.pitched();
  work.copy.extent = {target.width, target.height, 1};
  work.copy.kind = kind;
  submit(stream, std::move(work));
  if (is_pageable(target) && !stream.capture) {
    count("waits", "a copy to pageable memory");
    finish(stream.end());
  }
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source, size_t source_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  return call([&] {
    copy({target, target_pitch, width, height}, {source, source_pitch, width, height}, kind,
         stream_of(stream));
  });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(target, size, source, size, size, 1, kind, stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  return call([&] {
    unsafe_in_capture("cudaMemcpy");
    const Rows to{target, size, size, 1}, from{source, size, size, 1};
    copy(to, from, kind, stream_of(nullptr));
    // `copy` has waited for a pageable target, and CUDA does not wait for a copy within the device.
    if (is_pageable(to) || (on_device(to) && on_device(from))) return;
    count("waits", "cudaMemcpy");
    finish(stream_of(nullptr).end());
  });
}

cudaError_t cudaMemset2DAsync(void* target, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  return call([&] {
    if (!width || !height) return;
    const Rows rows{target, pitch, width, height};
    check_bounds(rows);
    if (is_pageable(rows)) reject(cudaErrorInvalidValue, "a fill of pageable memory");
    const auto fill = [=] { rows.write(std::string(width, static_cast<char>(value)).data(), 0); };
    Work work{cudaGraphNodeTypeMemset, "fill", {target}, fill};
    work.copy.extent = {width, height, 1};
    submit(stream_of(stream), std::move(work));
  });
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  return cudaMemset2DAsync(target, size, value, size, 1, stream);
}

cudaError_t cudaMemset(void* target, int value, size_t size) {
  return cudaMemsetAsync(target, value, size, nullptr);
}

}  // extern "C"
