// What the fake GPU knows of memory. Its own memory is the host's.
#pragma once

#include <cstddef>

namespace fake {

enum class Memory { kPageable, kPinned, kDevice, kMixed };

void add_range(const void* start, size_t size, Memory kind);
bool remove_range(const void* start);

// kMixed if the bytes lie only partly in a known range, which CUDA refuses to copy.
Memory kind_of(const void* start, size_t size);

// Its pages take no room until they are written.
void* allocate(size_t size, Memory kind);
bool release(void* start);

size_t device_bytes();

}  // namespace fake
