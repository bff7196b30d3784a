#include "staging_ring.h"

namespace ucm::gpu {
namespace {

Address address_of(const char* device_memory) { return reinterpret_cast<Address>(device_memory); }

}  // namespace

StagingRing::StagingRing(const Device& device, const Kernels& kernels, const Limits& limits,
                         int slots)
    : driver_(device.driver),
      copy_stream_(device.new_stream()),
      kernel_stream_(device.new_stream()),
      handed_over_(device.new_event()),
      staging_(device.new_device_memory(slots * limits.slot_bytes)),
      launcher_(device, kernels, kernel_stream_.get(), limits.table_bytes),
      last_stream_(kernel_stream_.get()) {
  for (int number = 0; number < slots; ++number) {
    char* const memory = static_cast<char*>(staging_.get()) + number * limits.slot_bytes;
    slots_.push_back({memory, device.new_event()});
  }
}

void StagingRing::queue_save(const Step& step, char* pool) {
  const Slot& slot = take_slot();
  driver_.stream_wait(kernel_stream_.get(), slot.emptied.get(), 0);
  launcher_.upload(step, kernel_stream_.get());
  launcher_.launch(step, slot.memory, /*to_cache=*/false, 0);
  hand_over(kernel_stream_.get(), copy_stream_.get());
  for (const PoolCopy& copy : step.copies) {
    const Address source = address_of(slot.memory + copy.in_slot);
    driver_.copy_to_host(pool + copy.in_pool, source, copy.size, copy_stream_.get());
  }
  driver_.event_record(slot.emptied.get(), copy_stream_.get());
  last_stream_ = copy_stream_.get();
}

void StagingRing::queue_staged_load(const Step& step, char* pool, const CopyTimer* timer) {
  const Slot& slot = take_slot();
  driver_.stream_wait(copy_stream_.get(), slot.emptied.get(), 0);
  // The table is uploaded on the copy stream, because the kernel's may still wait for the model.
  launcher_.upload(step, copy_stream_.get());
  if (timer) driver_.event_record(timer->began.get(), copy_stream_.get());
  for (const PoolCopy& copy : step.copies) {
    const Address target = address_of(slot.memory + copy.in_slot);
    driver_.copy_to_device(target, pool + copy.in_pool, copy.size, copy_stream_.get());
  }
  if (timer) driver_.event_record(timer->ended.get(), copy_stream_.get());
  hand_over(copy_stream_.get(), kernel_stream_.get());
  launcher_.launch(step, slot.memory, /*to_cache=*/true, 0);
  driver_.event_record(slot.emptied.get(), kernel_stream_.get());
  last_stream_ = kernel_stream_.get();
}

void StagingRing::queue_direct_load(const Step& step, char* pool, uint32_t thread_blocks) {
  launcher_.upload(step, kernel_stream_.get());
  launcher_.launch(step, pool, /*to_cache=*/true, thread_blocks);
  last_stream_ = kernel_stream_.get();
}

void StagingRing::queue_trial(char* pool, int64_t size) {
  driver_.copy_to_device(address_of(take_slot().memory), pool, size, copy_stream_.get());
  last_stream_ = copy_stream_.get();
}

void StagingRing::await_next_slot() {
  driver_.event_synchronize(slots_[next_slot_].emptied.get());
}

void StagingRing::await_end() {
  // This waits for an event, because waiting for the stream itself would spin on a core.
  driver_.event_record(handed_over_.get(), last_stream_);
  driver_.event_synchronize(handed_over_.get());
}

void StagingRing::drain() noexcept {
  driver_.stream_synchronize.attempt(copy_stream_.get());
  driver_.stream_synchronize.attempt(kernel_stream_.get());
}

StagingRing::Slot& StagingRing::take_slot() {
  Slot& slot = slots_[next_slot_];
  next_slot_ = (next_slot_ + 1) % slots_.size();
  return slot;
}

void StagingRing::hand_over(Handle from_stream, Handle to_stream) {
  driver_.event_record(handed_over_.get(), from_stream);
  driver_.stream_wait(to_stream, handed_over_.get(), 0);
}

}  // namespace ucm::gpu
