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

// The hardware prefetcher cannot guess the next page of a block table, so each loop reads ahead by
// itself. This returns the address `at` bytes into the source, which goes on at `next` after `size`
// bytes. The two loops below prefetch differently, each in the way that measured fastest.
inline const char* ahead(const char* from, size_t size, const char* next, size_t at) {
  return at < size ? from + at : next + (at - size);
}

struct Avx512 {
  __attribute__((target("avx512f"))) static void lines(char* to, const char* from, size_t size,
                                                       const char* next) {
    const size_t distance = std::min<size_t>(size, 2048);
    for (size_t at = 0; at < size; at += kLine) {
      __builtin_prefetch(ahead(from, size, next, at + distance));
      _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
    }
  }
};

struct Avx2 {
  __attribute__((target("avx2"))) static void line(char* to, const char* from) {
    auto* in = reinterpret_cast<const __m256i*>(from);
    const __m256i low = _mm256_loadu_si256(in);
    const __m256i high = _mm256_loadu_si256(in + 1);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + 1, high);
  }

  __attribute__((target("avx2"))) static void lines(char* to, const char* from, size_t size,
                                                    const char* next) {
    // Copying both halves of a large page at once keeps more reads in flight. The halves must not
    // be a multiple of 4 KiB apart, or the stores of one could stall the loads of the other, down
    // to a third of the speed.
    const size_t half = size < (16 << 10) ? 0 : size / 8192 * 4096 - 2048;
    for (size_t at = 0; at < half; at += 2 * kLine) {
      for (size_t start : {size_t{0}, half}) {
        for (size_t offset : {at, at + kLine}) {
          __builtin_prefetch(ahead(from, half, next, offset + 512) + start);
          line(to + start + offset, from + start + offset);
        }
      }
    }
    // Prefetching the first lines of the next 4 KiB is enough to start the hardware prefetcher.
    const size_t distance = std::min<size_t>(size, 4096);
    for (size_t at = 2 * half; at < size; at += kLine) {
      if (at % 4096 < 512) __builtin_prefetch(ahead(from, size, next, at + distance), 0, 2);
      line(to + at, from + at);
    }
  }
};

// Streaming stores skip the read of the destination and leave the model's cache lines alone.
// They pay only on whole, aligned lines; the ragged ends go through memcpy.
template <typename Isa>
inline void stream(char* to, const char* from, size_t size, const char* next) {
  const size_t start = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine);
  const size_t stop = size - (size - start) % kLine;
  if (start) std::memcpy(to, from, start);
  Isa::lines(to + start, from + start, stop - start, next);
  if (stop < size) std::memcpy(to + stop, from + stop, size - stop);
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
