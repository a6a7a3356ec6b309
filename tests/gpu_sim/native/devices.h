// The GPUs: $GPU_SIM_GPUS of them, each described as an H100.
#pragma once

#include <cstddef>

namespace sim {

int gpu_count();
// Fails unless the GPU exists.
void require_gpu(int gpu);
// Of each GPU, in bytes.
size_t total_memory();

}  // namespace sim
