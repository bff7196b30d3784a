#include "memory.h"

#include <sys/mman.h>

#include <map>
#include <mutex>

namespace fake {
namespace {

struct Range {
  size_t size;
  Memory kind;
};

struct Ranges {
  std::mutex mutex;
  std::map<const char*, Range> by_start;
};

// It is never destroyed, because other libraries free memory while the process ends.
Ranges& ranges() {
  static Ranges* const all = new Ranges;
  return *all;
}

// Returns the size of the range, or 0 if none starts there.
size_t take_range(const void* start) {
  const std::lock_guard lock(ranges().mutex);
  const auto taken = ranges().by_start.extract(static_cast<const char*>(start));
  return taken ? taken.mapped().size : 0;
}

}  // namespace

void add_range(const void* start, size_t size, Memory kind) {
  const std::lock_guard lock(ranges().mutex);
  ranges().by_start[static_cast<const char*>(start)] = {size, kind};
}

bool remove_range(const void* start) { return take_range(start) > 0; }

Memory kind_of(const void* start, size_t size) {
  const char* const first = static_cast<const char*>(start);
  const std::lock_guard lock(ranges().mutex);
  const auto after = ranges().by_start.lower_bound(first + size);
  if (after == ranges().by_start.begin()) return Memory::kPageable;
  const auto& [begin, range] = *std::prev(after);
  if (begin + range.size <= first) return Memory::kPageable;
  return begin <= first && first + size <= begin + range.size ? range.kind : Memory::kMixed;
}

void* allocate(size_t size, Memory kind) {
  if (!size) return nullptr;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  add_range(start, size, kind);
  return start;
}

bool release(void* start) {
  const size_t size = take_range(start);
  return !start || (size && munmap(start, size) == 0);
}

size_t device_bytes() {
  const std::lock_guard lock(ranges().mutex);
  size_t bytes = 0;
  for (const auto& [start, range] : ranges().by_start) {
    if (range.kind == Memory::kDevice) bytes += range.size;
  }
  return bytes;
}

}  // namespace fake
