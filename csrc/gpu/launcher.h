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

// Launches the kernel on `stream`. One thread at a time may use it.
class Launcher {
 public:
  Launcher(const Device& device, const Kernels& kernels, Handle stream, int64_t table_bytes);

  // Queues the upload of the step's table on `upload_stream`. Make the launcher's own stream wait
  // for that upload, and call `launch`, before the next upload.
  void upload(const Step& step, Handle upload_stream);

  // Launches the kernel on the table that was uploaded last, with at most `most_blocks` thread
  // blocks. With 0, every tile gets a thread block of its own.
  void launch(const Step& step, char* buffer, bool to_cache, uint32_t most_blocks);

 private:
  const Device& device_;
  const Kernels& kernels_;
  const Handle stream_;

  // Tables fill one half of these two buffers while launches may still read the other half.
  const int64_t half_bytes_;
  const Owned on_host_;
  const Owned on_device_;
  const Owned half_read_[2];  // Each event marks the end of the launches that read one half.
  int half_ = 0;              // Tables are being written to this half.
  int64_t used_ = 0;          // This many bytes of that half are in use.
  char* table_ = nullptr;     // This is the last upload's address on the device.
};

}  // namespace ucm::gpu
