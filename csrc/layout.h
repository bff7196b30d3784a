// Where bytes are, on both sides of a copy. ucm/kernels/layout.py explains planes and runs.
#pragma once

#include <cstdint>

namespace ucm {

struct Plane {
  int64_t address, block_stride, row_stride, width, column;
};

struct Run {
  int64_t block, row, count, offset, chunk_rows, position;
};

}  // namespace ucm
