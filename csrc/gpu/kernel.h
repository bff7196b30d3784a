// Gather and scatter on a GPU. nvcc compiles this into ucm/kernels/move.ptx, and the tests' fake
// driver compiles it for the CPU. After a change, run scripts/build-ptx.
#pragma once

#include "../layout.h"

#ifdef __CUDACC__
#define UCM_DEVICE __device__ __forceinline__
#else
#define UCM_DEVICE inline
#endif

namespace ucm::gpu {

// A tile is what one thread block moves at a time: 8 KiB with words of 16 bytes.
constexpr uint32_t kThreads = 128;
constexpr uint32_t kWordsPerThread = 4;
constexpr uint32_t kTileWords = kThreads * kWordsPerThread;

// The kernel's only argument. All addresses are the device's.
struct Launch {
  const Plane* planes;
  const Run* runs;
  char* buffer;  // The runs' offsets count from here.
  uint32_t num_planes;
  uint32_t tiles_per_pair;  // For the largest pair of a run and a plane. Smaller ones leave some idle.
  uint32_t num_tiles;
  uint32_t to_cache;
};

// The work of one thread. Every address, stride and width must be a multiple of the word's size.
template <typename Word>
UCM_DEVICE void move_tiles(const Launch& launch, uint32_t block, uint32_t blocks, uint32_t thread) {
  for (uint32_t tile = block; tile < launch.num_tiles; tile += blocks) {
    // Neighbouring pairs take neighbouring planes, which are neighbours in many caches too.
    const uint32_t pair = tile / launch.tiles_per_pair;
    const Plane plane = launch.planes[pair % launch.num_planes];
    const Run run = launch.runs[pair / launch.num_planes];
    char* const cache = reinterpret_cast<char*>(plane.address) + run.block * plane.block_stride +
                        run.row * plane.row_stride;
    char* const chunk =
        launch.buffer + run.offset + plane.column * run.chunk_rows + run.position * plane.width;
    const uint32_t row_words = static_cast<uint32_t>(plane.width / int64_t{sizeof(Word)});
    const uint32_t words = row_words * static_cast<uint32_t>(run.count);
    const uint32_t first = tile % launch.tiles_per_pair * kTileWords + thread;

    // All loads come before all stores, so that they cross the link together.
    Word values[kWordsPerThread] = {};
    Word* targets[kWordsPerThread] = {};
    for (uint32_t turn = 0; turn < kWordsPerThread; ++turn) {
      const uint32_t word = first + turn * kThreads;
      if (word >= words) continue;
      char* const row = cache + word / row_words * plane.row_stride;
      Word* const in_cache = reinterpret_cast<Word*>(row) + word % row_words;
      Word* const in_chunk = reinterpret_cast<Word*>(chunk) + word;
      values[turn] = *(launch.to_cache ? in_chunk : in_cache);
      targets[turn] = launch.to_cache ? in_cache : in_chunk;
    }
    for (uint32_t turn = 0; turn < kWordsPerThread; ++turn) {
      if (targets[turn]) *targets[turn] = values[turn];
    }
  }
}

}  // namespace ucm::gpu
