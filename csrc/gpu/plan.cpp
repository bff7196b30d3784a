#include "plan.h"

#include <algorithm>
#include <stdexcept>

namespace ucm::gpu {
namespace {

// Chunks in a slot are aligned to the kernel's widest word.
constexpr int64_t kChunkAlignment = 16;

// Planes that cross the link together. They lie side by side in a slot.
struct PlaneGroup {
  struct Range {  // A range covers planes that are also adjacent in the pool.
    int64_t column, width;
  };

  void add(Plane plane) {
    if (ranges.empty() || ranges.back().column + ranges.back().width != plane.column) {
      ranges.push_back({plane.column, 0});
    }
    ranges.back().width += plane.width;
    plane.column = row_bytes;
    row_bytes += plane.width;
    planes->push_back(plane);
  }

  std::shared_ptr<std::vector<Plane>> planes = std::make_shared<std::vector<Plane>>();
  std::vector<Range> ranges;
  int64_t row_bytes = 0;
};

// Groups the planes so that each group of a chunk fits into a slot, even if the chunk does not.
std::vector<PlaneGroup> group_planes(const Batch& batch, int64_t slot_bytes) {
  int64_t most_rows = 1;
  for (int64_t r = 0; r < batch.num_runs; ++r) {
    most_rows = std::max(most_rows, batch.runs[r].chunk_rows);
  }
  const int64_t most_row_bytes = slot_bytes / most_rows;
  std::vector<PlaneGroup> groups(1);
  for (int64_t p = 0; p < batch.num_planes; ++p) {
    const Plane& plane = batch.planes[p];
    if (plane.width > most_row_bytes) {
      throw std::invalid_argument("one head of one layer of a chunk is larger than a staging slot");
    }
    if (groups.back().row_bytes + plane.width > most_row_bytes) groups.emplace_back();
    groups.back().add(plane);
  }
  return groups;
}

int64_t most_runs(int64_t planes, const Limits& limits) {
  return (limits.table_bytes - planes * int64_t{sizeof(Plane)}) / int64_t{sizeof(Run)};
}

// Splits a copy at the borders of the pool's registered pieces. The driver refuses a copy that lies
// only partly in one piece.
void add_copy(PoolCopy copy, int64_t piece_bytes, std::vector<PoolCopy>& copies) {
  while (copy.size > 0) {
    const int64_t size = std::min(copy.size, piece_bytes - copy.in_pool % piece_bytes);
    copies.push_back({copy.in_slot, copy.in_pool, size});
    copy = {copy.in_slot + size, copy.in_pool + size, copy.size - size};
  }
}

void plan_group(const Batch& batch, const PlaneGroup& group, const Limits& limits,
                std::vector<Step>& steps) {
  const int64_t room_for_runs = most_runs(group.planes->size(), limits);
  const Run* const end = batch.runs + batch.num_runs;
  // This counts the bytes used in the last step's slot. It starts full, to force a new step.
  int64_t used = limits.slot_bytes;
  for (const Run* first = batch.runs; first != end;) {
    const Run* const last = std::find_if(first, end, [first](const Run& run) {
      return run.offset != first->offset || run.chunk_rows != first->chunk_rows;
    });
    const int64_t rows = first->chunk_rows;
    if (last - first > room_for_runs) throw std::invalid_argument("a chunk has too many runs");
    if (used + group.row_bytes * rows > limits.slot_bytes ||
        static_cast<int64_t>(steps.back().runs.size()) + (last - first) > room_for_runs) {
      steps.push_back({group.planes, {}, {}});
      used = 0;
    }
    Step& step = steps.back();
    for (const Run* run = first; run != last; ++run) {
      step.runs.push_back(*run);
      step.runs.back().offset = used;
    }
    for (const auto& [column, width] : group.ranges) {
      add_copy({used, first->offset + column * rows, width * rows}, limits.piece_bytes, step.copies);
      used += width * rows;
    }
    used = (used + kChunkAlignment - 1) / kChunkAlignment * kChunkAlignment;
    first = last;
  }
}

}  // namespace

void plan_direct(const Batch& batch, const Limits& limits, std::vector<Step>& steps) {
  const int64_t room_for_runs = most_runs(batch.num_planes, limits);
  if (room_for_runs < 1) throw std::invalid_argument("a chunk has too many planes");
  const auto planes =
      std::make_shared<std::vector<Plane>>(batch.planes, batch.planes + batch.num_planes);
  for (int64_t first = 0; first < batch.num_runs; first += room_for_runs) {
    const int64_t last = std::min(first + room_for_runs, batch.num_runs);
    steps.push_back({planes, {batch.runs + first, batch.runs + last}, {}});
  }
}

void plan_staged(const Batch& batch, const Limits& limits, std::vector<Step>& steps) {
  for (const PlaneGroup& group : group_planes(batch, limits.slot_bytes)) {
    plan_group(batch, group, limits, steps);
  }
}

int64_t end_in_pool(const Batch& batch) {
  int64_t row_end = 0;
  for (int64_t p = 0; p < batch.num_planes; ++p) {
    row_end = std::max(row_end, batch.planes[p].column + batch.planes[p].width);
  }
  int64_t end = 0;
  for (int64_t r = 0; r < batch.num_runs; ++r) {
    end = std::max(end, batch.runs[r].offset + batch.runs[r].chunk_rows * row_end);
  }
  return end;
}

}  // namespace ucm::gpu
