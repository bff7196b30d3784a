// Splits 16-bit values into planes that compress well, and merges them again.
// ucm/store/compression/planes.py describes the planes, and has the same two functions in Python.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ucm::store {

// The planes of `count` values, which is a multiple of 8. No two buffers may overlap.
template <typename Byte>
struct Planes {
  size_t count;
  Byte* low;     // It has `count` bytes.
  Byte* middle;  // It has `count / 2` bytes.
  Byte* top;     // It has `count / 2` bytes.
  Byte* signs;   // It has `count / 8` bytes.
};

// `values` has two bytes for each value, with the low byte first.
void split(const uint8_t* values, const Planes<uint8_t>& planes);
void merge(const Planes<const uint8_t>& planes, uint8_t* values);

}  // namespace ucm::store
