// Queues the steps of transfers on the device, in the right order.
#pragma once

#include "launcher.h"

namespace ucm::gpu {

// Two events that record when one step's copies began and ended on the device.
struct CopyTimer {
  Owned began, ended;
};

// A ring of staging slots and two streams: the kernel works on one slot while another crosses the
// link. A ring serves one direction. One thread at a time may use it, within a Device::Scope.
class StagingRing {
 public:
  StagingRing(const Device& device, const Kernels& kernels, const Limits& limits, int slots);

  // Gathers into the next slot, and copies that to the pool.
  void queue_save(const Step& step, char* pool);

  // Copies from the pool into the next slot, and scatters that. `timer` may be null.
  void queue_staged_load(const Step& step, char* pool, const CopyTimer* timer);

  // Scatters straight from the pool, which must be registered.
  void queue_direct_load(const Step& step, char* pool, uint32_t thread_blocks);

  // Queues a copy into the next slot without any kernel, in order to time the link.
  void queue_trial(char* pool, int64_t size);

  // Blocks until the next slot is empty, which limits the number of queued copies.
  void await_next_slot();

  // Blocks until the device has done all that is queued.
  void await_end();

  // Blocks like await_end, but never throws. Call it after an error, before the transfer's blocks
  // and chunks are given away.
  void drain() noexcept;

  Handle kernel_stream() const { return kernel_stream_.get(); }

 private:
  struct Slot {
    char* memory;
    Owned emptied;  // This event marks the end of the slot's last use.
  };

  Slot& take_slot();
  // Makes `to_stream` wait for all that is queued on `from_stream` so far.
  void hand_over(Handle from_stream, Handle to_stream);

  const Driver& driver_;
  const Owned copy_stream_;
  const Owned kernel_stream_;
  // One event serves every hand-over, because a wait refers to the record at the time it is queued.
  const Owned handed_over_;
  const Owned staging_;
  Launcher launcher_;
  std::vector<Slot> slots_;
  size_t next_slot_ = 0;
  Handle last_stream_ = nullptr;  // This is the one of the two streams whose work ends last.
};

}  // namespace ucm::gpu
