// The fake card is an H100 as far as torch and vLLM ask. It is the fake driver, and the card_*.cpp
// files in place of NVIDIA's other libraries. Any function that none of them defines just succeeds.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace fake {

constexpr char kCardName[] = "Fake H100";
constexpr size_t kCardBytes = size_t{80} << 30;
constexpr int kCudaVersion = 13000;

// Backed through the driver's calls for virtual memory.
inline std::atomic<size_t> virtual_bytes{0};

size_t free_bytes();

// For an object of which the card needs to know nothing.
template <typename Handle>
Handle new_handle() {
  static std::atomic<uintptr_t> last{1 << 16};
  return reinterpret_cast<Handle>(last += 8);
}

}  // namespace fake
