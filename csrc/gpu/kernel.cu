// The kernel's entry points, one for each size of word. After a change, run scripts/build-ptx.
#include "kernel.h"

using ucm::gpu::kThreads;
using ucm::gpu::Launch;
using ucm::gpu::move_tiles;

extern "C" __global__ __launch_bounds__(kThreads) void ucm_move_16(Launch launch) {
  move_tiles<uint4>(launch, blockIdx.x, gridDim.x, threadIdx.x);
}

extern "C" __global__ __launch_bounds__(kThreads) void ucm_move_4(Launch launch) {
  move_tiles<uint32_t>(launch, blockIdx.x, gridDim.x, threadIdx.x);
}

extern "C" __global__ __launch_bounds__(kThreads) void ucm_move_1(Launch launch) {
  move_tiles<uint8_t>(launch, blockIdx.x, gridDim.x, threadIdx.x);
}
