#include "launcher.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace ucm::gpu {
namespace {

constexpr int64_t kMostIndices = int64_t{1} << 31;  // The kernel counts tiles and words in 32 bits.

// Returns the size of the kernel's widest word that divides every address, stride and width.
int64_t word_bytes(const Step& step, const char* buffer) {
  int64_t bits = reinterpret_cast<int64_t>(buffer);
  for (const Plane& plane : *step.planes) {
    bits |= plane.address | plane.block_stride | plane.row_stride | plane.width | plane.column;
  }
  for (const Run& run : step.runs) bits |= run.offset;
  if (bits % 16 == 0) return 16;
  if (bits % 4 == 0) return 4;
  return 1;
}

// Returns an upper bound on the bytes that one run moves of one plane.
int64_t largest_pair_bytes(const Step& step) {
  int64_t width = 0;
  int64_t count = 0;
  for (const Plane& plane : *step.planes) width = std::max(width, plane.width);
  for (const Run& run : step.runs) count = std::max(count, run.count);
  return width * count;
}

}  // namespace

Kernels::Kernels(const Device& device, const std::string& ptx) : module(device.new_module(ptx)) {
  device.driver.module_function(&by_16_bytes, module.get(), "ucm_move_16");
  device.driver.module_function(&by_4_bytes, module.get(), "ucm_move_4");
  device.driver.module_function(&by_1_byte, module.get(), "ucm_move_1");
}

Launcher::Launcher(const Device& device, const Kernels& kernels, Handle stream, int64_t table_bytes)
    : device_(device),
      kernels_(kernels),
      stream_(stream),
      half_bytes_(table_bytes),
      on_host_(device.new_pinned_memory(2 * table_bytes)),
      on_device_(device.new_device_memory(2 * table_bytes)),
      half_read_{device.new_event(), device.new_event()} {}

void Launcher::upload(const Step& step, Handle upload_stream) {
  const Driver& driver = device_.driver;
  const int64_t plane_bytes = step.planes->size() * sizeof(Plane);
  const int64_t run_bytes = step.runs.size() * sizeof(Run);
  if (used_ + plane_bytes + run_bytes > half_bytes_) {
    driver.event_record(half_read_[half_].get(), stream_);
    driver.event_synchronize(half_read_[1 - half_].get());
    half_ = 1 - half_;
    used_ = 0;
  }
  const int64_t offset = half_ * half_bytes_ + used_;
  used_ += plane_bytes + run_bytes;
  char* const source = static_cast<char*>(on_host_.get()) + offset;
  std::memcpy(source, step.planes->data(), plane_bytes);
  std::memcpy(source + plane_bytes, step.runs.data(), run_bytes);
  table_ = static_cast<char*>(on_device_.get()) + offset;
  driver.copy_to_device(reinterpret_cast<Address>(table_), source, plane_bytes + run_bytes,
                        upload_stream);
}

void Launcher::launch(const Step& step, char* buffer, bool to_cache, uint32_t most_blocks) {
  const int64_t word = word_bytes(step, buffer);
  const int64_t pair_words = largest_pair_bytes(step) / word;
  const int64_t tiles_per_pair = (pair_words + kTileWords - 1) / kTileWords;
  const int64_t num_planes = step.planes->size();
  const int64_t num_tiles = tiles_per_pair * num_planes * step.runs.size();
  if (std::max(pair_words, num_tiles) >= kMostIndices) {
    throw std::invalid_argument("a transfer is too large for the kernel");
  }
  Launch arguments{reinterpret_cast<const Plane*>(table_),
                   reinterpret_cast<const Run*>(table_ + num_planes * sizeof(Plane)),
                   buffer,
                   static_cast<uint32_t>(num_planes),
                   static_cast<uint32_t>(tiles_per_pair),
                   static_cast<uint32_t>(num_tiles),
                   to_cache};
  void* parameters[] = {&arguments};
  Handle function = kernels_.by_16_bytes;
  if (word < 16) function = word == 4 ? kernels_.by_4_bytes : kernels_.by_1_byte;
  const uint32_t blocks = std::min(arguments.num_tiles, most_blocks ? most_blocks : UINT32_MAX);
  device_.driver.launch(function, blocks, 1, 1, kThreads, 1, 1, 0, stream_, parameters, nullptr);
}

}  // namespace ucm::gpu
