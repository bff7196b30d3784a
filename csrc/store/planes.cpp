#include "planes.h"

#include <algorithm>

#include "../copy.h"

// The compiler vectorises these loops. On x86 it makes a version for each instruction set, of
// which glibc's loader chooses one.
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define UCM_VECTORISED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define UCM_VECTORISED
#endif

namespace ucm::store {
namespace {

constexpr uint8_t kBias = 52;
// This many values are merged in the first-level cache, and then streamed out to memory.
constexpr size_t kStagedValues = 2048;

// Each function handles one eighth of the values. `Part` is its number, which decides the bits
// that it has in each byte of the smaller planes.
template <int Part>
void split_part(size_t count, const uint8_t* __restrict values, uint8_t* __restrict low,
                uint8_t* __restrict middle, uint8_t* __restrict top, uint8_t* __restrict signs) {
  for (size_t at = 0; at < count; ++at) {
    const uint8_t high = values[2 * at + 1];
    const uint8_t biased = high - kBias;
    const uint8_t sign = high & 0x80 ? 1 << Part : 0;
    low[at] = values[2 * at];
    signs[at] = Part == 0 ? sign : signs[at] | sign;
    if constexpr (Part < 4) {
      middle[at] = biased & 0x0f;
      top[at] = (biased >> 4) & 0x07;
    } else {
      middle[at] |= biased << 4;
      top[at] |= biased & 0x70;
    }
  }
}

template <int Part>
void merge_part(size_t count, uint8_t* __restrict values, const uint8_t* low, const uint8_t* middle,
                const uint8_t* top, const uint8_t* signs) {
  for (size_t at = 0; at < count; ++at) {
    uint8_t biased;
    if constexpr (Part < 4) {
      biased = (middle[at] & 0x0f) | (top[at] << 4);
    } else {
      biased = (middle[at] >> 4) | (top[at] & 0xf0);
    }
    const uint8_t sign = signs[at] & (1 << Part) ? 0x80 : 0;
    values[2 * at] = low[at];
    values[2 * at + 1] = (static_cast<uint8_t>(biased + kBias) & 0x7f) | sign;
  }
}

template <int Part = 0>
void split_parts(const uint8_t* values, const Planes<uint8_t>& planes) {
  const size_t count = planes.count / 8;
  const size_t in_half = Part % 4 * count;
  split_part<Part>(count, values + 2 * Part * count, planes.low + Part * count,
                   planes.middle + in_half, planes.top + in_half, planes.signs);
  if constexpr (Part < 7) split_parts<Part + 1>(values, planes);
}

template <int Part = 0>
void merge_parts(const Planes<const uint8_t>& planes, uint8_t* values, Copy stream) {
  const size_t count = planes.count / 8;
  const size_t in_half = Part % 4 * count;
  alignas(64) uint8_t staged[2 * kStagedValues];
  const char* from = reinterpret_cast<const char*>(staged);
  for (size_t at = 0; at < count; at += kStagedValues) {
    const size_t step = std::min(count - at, kStagedValues);
    const size_t first = Part * count + at;
    merge_part<Part>(step, staged, planes.low + first, planes.middle + in_half + at,
                     planes.top + in_half + at, planes.signs + at);
    stream(reinterpret_cast<char*>(values + 2 * first), from, 2 * step, from);
  }
  if constexpr (Part < 7) merge_parts<Part + 1>(planes, values, stream);
}

}  // namespace

UCM_VECTORISED void split(const uint8_t* values, const Planes<uint8_t>& planes) {
  split_parts(values, planes);
}

UCM_VECTORISED void merge(const Planes<const uint8_t>& planes, uint8_t* values) {
  static const Copy stream = copy_for(instruction_sets().front());
  merge_parts(planes, values, stream);
  fence();
}

}  // namespace ucm::store
