// Cuts a transfer into launches and copies. Nothing here calls the driver.
#pragma once

#include <memory>
#include <vector>

#include "../move.h"

namespace ucm::gpu {

// One DMA copy between a slot of staging memory and the pool.
struct PoolCopy {
  int64_t in_slot, in_pool, size;
};

// One launch of the kernel, with the copies that go with it.
struct Step {
  std::shared_ptr<const std::vector<Plane>> planes;
  std::vector<Run> runs;
  // With copies, the runs' offsets count from a slot's start. Without, they are the pool's, and the
  // kernel reaches across the link by itself.
  std::vector<PoolCopy> copies;
};

struct Limits {
  int64_t slot_bytes;
  int64_t table_bytes;  // For the planes and runs of one step.
  int64_t piece_bytes;  // The pool is registered in pieces, and no copy may lie in two.
};

// Both append to `steps`, and throw std::invalid_argument if the limits are too small for one plane
// of one chunk. The batch's buffer is the pool, and the runs of each chunk are adjacent.
void plan_direct(const Batch& batch, const Limits& limits, std::vector<Step>& steps);
void plan_staged(const Batch& batch, const Limits& limits, std::vector<Step>& steps);

// The offset in the pool after the last byte that the batch touches.
int64_t end_in_pool(const Batch& batch);

}  // namespace ucm::gpu
