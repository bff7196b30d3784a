// Gather and scatter on the CPU.
#pragma once

#include <cstdint>

#include "copy.h"
#include "layout.h"

namespace ucm {

struct Batch {
  const Plane* planes;
  int64_t num_planes;
  int64_t blocks, block_rows;  // The shape of every plane.
  const Run* runs;
  int64_t num_runs;
  char* buffer;
  int64_t buffer_size;
};

// Returns the number of bytes that the batch moves. Throws std::out_of_range if a run leaves the
// cache or the buffer.
int64_t check(const Batch& batch);

// Throws std::out_of_range, before any byte is written, if a run leaves the cache or the buffer.
void move(const Batch& batch, bool to_cache, Copy copy, int threads);

}  // namespace ucm
