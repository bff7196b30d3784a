// Queues the steps of transfers on the device, in the right order.
#pragma once

#include "launcher.h"

namespace ucm::gpu {

// The device's times at which one step's copies began and ended.
struct CopyTimer {
  Owned began, ended;
};

// A ring of staging slots and two streams: the kernel works on one slot while another crosses the
// link. A lane serves one direction, for one thread at a time, within a Device::Scope.
class Lane {
 public:
  Lane(const Device& device, const Kernels& kernels, const Limits& limits, int slots);

  // Gathers into the next slot, and copies that to the pool.
  void queue_save(const Step& step, char* pool);

  // Copies from the pool into the next slot, and scatters that. `timer` may be null.
  void queue_staged_load(const Step& step, char* pool, const CopyTimer* timer);

  // Scatters straight from the pool, which must be registered.
  void queue_direct_load(const Step& step, char* pool, uint32_t thread_blocks);

  // Queues copies into the slots and no kernel, to time the link.
  void queue_trial(char* pool, int64_t size);

  // Blocks until the next slot is empty. That keeps the copies which are queued few.
  void await_next_slot();

  // Blocks until the device has done all that is queued.
  void await_end();

  // The same after an error, when the caller is about to give blocks and chunks away.
  void drain() noexcept;

  Handle kernel_stream() const { return kernel_stream_.get(); }

 private:
  struct Slot {
    char* memory;
    Owned emptied;  // An event.
  };

  Slot& take_slot();
  void hand_over(Handle from_stream, Handle to_stream);

  const Driver& driver_;
  const Owned copy_stream_;
  const Owned kernel_stream_;
  const Owned handed_over_;  // An event. Each wait keeps the record that it was queued for.
  const Owned staging_;
  Launcher launcher_;
  std::vector<Slot> slots_;
  size_t next_slot_ = 0;
  Handle last_stream_ = nullptr;  // Its work ends after that of the other.
};

}  // namespace ucm::gpu
