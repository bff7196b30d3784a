// Gather and scatter on the CPU. ucm/kernels/layout.py defines planes and runs.
#pragma once

#include <cstdint>

#include "copy.h"

namespace ucm {

struct Plane {
  int64_t address, block_stride, row_stride, width, column;
};

struct Run {
  int64_t block, row, count, offset, chunk_rows, position;
};

struct Batch {
  const Plane* planes;
  int64_t num_planes;
  int64_t blocks, block_rows;  // The shape of every plane.
  const Run* runs;
  int64_t num_runs;
  char* buffer;
  int64_t buffer_size;
};

// Throws std::out_of_range, before any byte is written, if a run leaves the cache or the buffer.
void move(const Batch& batch, bool to_cache, Copy copy, int threads);

}  // namespace ucm
