#include "copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ucm {
namespace {

void copy_portable(char* to, const char* from, size_t size, const char*) {
  std::memcpy(to, from, size);
}

#if defined(__x86_64__)

constexpr size_t kLine = 64;

// The hardware prefetcher cannot guess the next page of a block table, so the loop reads kAhead
// bytes ahead by itself across the jump, and within a page too where that measured faster.
struct Avx512 {
  static constexpr size_t kAhead = 2048;
  static constexpr bool kWithinPage = true;
  __attribute__((target("avx512f"))) static void line(char* to, const char* from) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
  }
};

struct Avx2 {
  static constexpr size_t kAhead = 1024;
  static constexpr bool kWithinPage = false;
  __attribute__((target("avx2"))) static void line(char* to, const char* from) {
    auto* out = reinterpret_cast<__m256i*>(to);
    auto* in = reinterpret_cast<const __m256i*>(from);
    _mm256_stream_si256(out, _mm256_loadu_si256(in));
    _mm256_stream_si256(out + 1, _mm256_loadu_si256(in + 1));
  }
};

// Streaming stores skip the read of the destination and leave the model's cache lines alone.
// They pay only on whole, aligned lines; the ragged ends go through memcpy.
template <typename Isa>
inline void stream(char* to, const char* from, size_t size, const char* next) {
  size_t at = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine);
  if (at) std::memcpy(to, from, at);
  const size_t ahead = std::min(size, Isa::kAhead);
  for (; at + kLine <= size; at += kLine) {
    if (at + ahead >= size) {
      __builtin_prefetch(next + (at + ahead - size));
    } else if (Isa::kWithinPage) {
      __builtin_prefetch(from + at + ahead);
    }
    Isa::line(to + at, from + at);
  }
  if (at < size) std::memcpy(to + at, from + at, size - at);
}

__attribute__((target("avx512f"), flatten)) void copy_avx512(char* to, const char* from,
                                                             size_t size, const char* next) {
  stream<Avx512>(to, from, size, next);
}

__attribute__((target("avx2"), flatten)) void copy_avx2(char* to, const char* from, size_t size,
                                                        const char* next) {
  stream<Avx2>(to, from, size, next);
}

#endif

std::vector<std::pair<std::string, Copy>> loops() {
  std::vector<std::pair<std::string, Copy>> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) found.emplace_back("avx512", copy_avx512);
  if (__builtin_cpu_supports("avx2")) found.emplace_back("avx2", copy_avx2);
#endif
  found.emplace_back("portable", copy_portable);
  return found;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, copy] : loops()) names.push_back(name);
  return names;
}

Copy copy_for(const std::string& instruction_set) {
  for (const auto& [name, copy] : loops()) {
    if (name == instruction_set) return copy;
  }
  throw std::invalid_argument("this CPU has no instruction set named " + instruction_set);
}

void fence() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace ucm
