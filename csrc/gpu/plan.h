// Divides a transfer into launches and copies. Nothing here calls the driver.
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
  // With copies, the runs' offsets count from the start of a slot. Without any, they count from the
  // start of the pool, and the kernel reads across the link by itself.
  std::vector<PoolCopy> copies;
};

struct Limits {
  int64_t slot_bytes;
  int64_t table_bytes;  // The planes and runs of one step must fit into this.
  int64_t piece_bytes;  // The pool is registered in pieces, and no copy may lie in two.
};

// plan_direct has the kernel read the pool itself, and plan_staged passes the bytes through slots.
// Both append to `steps`, and throw std::invalid_argument if the limits are too small for one plane
// of one chunk. The batch's buffer must be the pool, and the runs of each chunk must be adjacent.
void plan_direct(const Batch& batch, const Limits& limits, std::vector<Step>& steps);
void plan_staged(const Batch& batch, const Limits& limits, std::vector<Step>& steps);

// Returns the offset in the pool just after the last byte that the batch touches.
int64_t end_in_pool(const Batch& batch);

}  // namespace ucm::gpu
