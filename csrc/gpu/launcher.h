// Uploads a step's planes and runs, and launches the kernel on them.
#pragma once

#include "driver.h"
#include "kernel.h"
#include "plan.h"

namespace ucm::gpu {

// The kernel's entry points, which the driver compiles for the device.
struct Kernels {
  Kernels(const Device& device, const std::string& ptx);

  Owned module;
  Handle by_16_bytes, by_4_bytes, by_1_byte;
};

// For one thread at a time, and one stream of launches.
class Launcher {
 public:
  Launcher(const Device& device, const Kernels& kernels, Handle stream, int64_t table_bytes);

  // Queues the upload of the step's table on `upload_stream`. The launches' stream must have waited
  // for that before `launch`, which comes before the next upload.
  void upload(const Step& step, Handle upload_stream);

  // With `most_blocks` 0, every tile gets a thread block of its own.
  void launch(const Step& step, char* buffer, bool to_cache, uint32_t most_blocks);

 private:
  const Device& device_;
  const Kernels& kernels_;
  const Handle stream_;

  // Tables fill one half of these two buffers while launches may still read the other half.
  const int64_t half_bytes_;
  const Owned on_host_;
  const Owned on_device_;
  const Owned half_read_[2];  // Events: the launches that read this half have ended.
  int half_ = 0;
  int64_t used_ = 0;        // Bytes of the current half.
  char* table_ = nullptr;  // The last upload's address on the device.
};

}  // namespace ucm::gpu
