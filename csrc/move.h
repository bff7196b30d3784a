// Gather and scatter on the CPU.
#pragma once

#include <cstdint>

#include "copy.h"
#include "layout.h"

namespace ucm {

// All runs of all planes that one call moves, and the buffer on the other side of the copy.
struct Batch {
  const Plane* planes;
  int64_t num_planes;
  int64_t blocks, block_rows;  // Every plane has this many blocks, and this many rows in each.
  const Run* runs;
  int64_t num_runs;
  char* buffer;
  int64_t buffer_size;
};

// Returns the number of bytes that the batch moves. Throws std::out_of_range if a run leaves the
// cache or the buffer.
int64_t check(const Batch& batch);

// Scatters the batch if `to_cache` is true, and otherwise gathers it, on at most `threads` threads.
// Throws std::out_of_range, before any byte is written, if a run leaves the cache or the buffer.
void move(const Batch& batch, bool to_cache, Copy copy, int threads);

}  // namespace ucm
