#include "move.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace ucm {
namespace {

// Each thread gets at least this much work. With less, starting it costs more than it saves.
constexpr int64_t kBytesPerThread = 4 << 20;
// Threads take the work in pieces, so that a thread on a busy core does not hold up the others.
constexpr int64_t kBytesPerPiece = 1 << 20;
// This many runs are moved in one plane before the next plane, which is their order in a chunk.
constexpr int64_t kRunsPerTile = 16;

// Delays each copy until the next one is added, so that it knows what to prefetch. The destructor
// makes the last copy.
class Copier {
 public:
  Copier(Copy copy, bool to_cache) : copy_(copy), to_cache_(to_cache) {}

  void add(char* cache, char* buffer, size_t size) {
    char* from = to_cache_ ? buffer : cache;
    if (size_) copy_(to_, from_, size_, from);
    to_ = to_cache_ ? cache : buffer;
    from_ = from;
    size_ = size;
  }

  ~Copier() {
    if (size_) copy_(to_, from_, size_, from_);
    fence();
  }

 private:
  Copy copy_;
  bool to_cache_;
  char* to_ = nullptr;
  char* from_ = nullptr;
  size_t size_ = 0;
};

// A bundle is a set of planes that are moved together, one row of each in turn.
using Bundle = std::vector<Plane>;

// Reading in order of address is what makes a copy fast. So a gather bundles the planes whose rows
// alternate within a page. A scatter reads the buffer, where each plane lies in one piece.
std::vector<Bundle> bundle(const Batch& batch, bool to_cache) {
  std::vector<Plane> planes(batch.planes, batch.planes + batch.num_planes);
  const bool by_address = !to_cache && !planes.empty() && planes[0].row_stride != planes[0].width;
  if (by_address) {
    std::sort(planes.begin(), planes.end(),
              [](const Plane& a, const Plane& b) { return a.address < b.address; });
  }
  std::vector<Bundle> bundles;
  for (const Plane& plane : planes) {
    const bool in_same_row = by_address && !bundles.empty() &&
                             plane.address < bundles.back()[0].address + plane.row_stride;
    if (!in_same_row) bundles.emplace_back();
    bundles.back().push_back(plane);
  }
  return bundles;
}

void move_run(const Run& run, const Bundle& planes, char* buffer, Copier& copier) {
  const bool dense = planes.size() == 1 && planes[0].row_stride == planes[0].width;
  const int64_t rows_at_once = dense ? run.count : 1;
  for (int64_t row = 0; row < run.count; row += rows_at_once) {
    for (const Plane& plane : planes) {
      const int64_t in_cache = run.block * plane.block_stride + (run.row + row) * plane.row_stride;
      const int64_t in_chunk = plane.column * run.chunk_rows + (run.position + row) * plane.width;
      copier.add(reinterpret_cast<char*>(plane.address) + in_cache, buffer + run.offset + in_chunk,
                 rows_at_once * plane.width);
    }
  }
}

// Moves the (run, bundle) pairs numbered from `first` up to `last`.
void move_some(const Batch& batch, const std::vector<Bundle>& bundles, Copier& copier,
               int64_t first, int64_t last) {
  const int64_t num_bundles = static_cast<int64_t>(bundles.size());
  // Planes whose rows alternate within a page are better moved side by side.
  const int64_t tile = batch.planes[0].row_stride == batch.planes[0].width ? kRunsPerTile : 1;
  for (int64_t i = first; i < last;) {
    const int64_t head = i / (tile * num_bundles) * tile;
    const int64_t runs = std::min(tile, batch.num_runs - head);
    const int64_t within = i - head * num_bundles;
    const Bundle& planes = bundles[within / runs];
    for (int64_t run = within % runs; run < runs && i < last; ++run, ++i) {
      move_run(batch.runs[head + run], planes, batch.buffer, copier);
    }
  }
}

}  // namespace

int64_t check(const Batch& batch) {
  using Wide = __int128;  // No product of two fields can overflow it.
  Wide row_end = 0;
  Wide row_bytes = 0;
  Wide bytes = 0;
  for (int64_t p = 0; p < batch.num_planes; ++p) {
    const Plane& plane = batch.planes[p];
    if (plane.width < 1 || plane.column < 0) throw std::out_of_range("a plane has no extent");
    row_end = std::max(row_end, Wide{plane.column} + plane.width);
    row_bytes += plane.width;
  }
  for (int64_t r = 0; r < batch.num_runs; ++r) {
    const Run& run = batch.runs[r];
    if (run.block < 0 || run.block >= batch.blocks || run.row < 0 || run.count < 1 ||
        Wide{run.row} + run.count > batch.block_rows) {
      throw std::out_of_range("a run lies outside the cache");
    }
    if (run.offset < 0 || run.position < 0 || Wide{run.position} + run.count > run.chunk_rows ||
        run.offset + row_end * run.chunk_rows > batch.buffer_size) {
      throw std::out_of_range("a run lies outside the buffer");
    }
    bytes += row_bytes * run.count;
  }
  return static_cast<int64_t>(bytes);
}

void move(const Batch& batch, bool to_cache, Copy copy, int threads) {
  const int64_t bytes = check(batch);
  const std::vector<Bundle> bundles = bundle(batch, to_cache);
  const int64_t pairs = batch.num_runs * static_cast<int64_t>(bundles.size());
  const int64_t workers = std::clamp<int64_t>(bytes / kBytesPerThread, 1, std::max(threads, 1));
  const int64_t piece = pairs / (bytes / kBytesPerPiece + 1) + 1;
  std::atomic<int64_t> next{0};
  const auto work = [&] {
    Copier copier(copy, to_cache);
    for (int64_t first; (first = next.fetch_add(piece)) < pairs;) {
      move_some(batch, bundles, copier, first, std::min(first + piece, pairs));
    }
  };
  std::vector<std::thread> helpers;
  helpers.reserve(workers);
  try {
    for (int64_t n = 1; n < workers; ++n) helpers.emplace_back(work);
  } catch (const std::system_error&) {  // The process may start no more threads, so fewer work.
  }
  work();
  for (auto& helper : helpers) helper.join();
}

}  // namespace ucm
