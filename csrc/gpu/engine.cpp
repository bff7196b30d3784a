#include "engine.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

namespace ucm::gpu {
namespace {

constexpr int kBackgroundSlots = 2;

// Returns the pool's address. Throws for a run outside the cache or the pool, because a bad address
// in a kernel would end the engine.
char* checked_pool(const std::vector<Batch>& batches) {
  for (const Batch& batch : batches) {
    if (!batch.num_planes) throw std::invalid_argument("a batch has no planes");
    check(batch);
  }
  return batches.empty() ? nullptr : batches.front().buffer;
}

std::vector<Step> plan_all_staged(const std::vector<Batch>& batches, const Limits& limits) {
  std::vector<Step> steps;
  for (const Batch& batch : batches) plan_staged(batch, limits, steps);
  return steps;
}

}  // namespace

TransferEngine::TransferEngine(const Options& options)
    : TransferEngine(options, std::make_shared<Device>(options.driver_path, options.device)) {}

TransferEngine::TransferEngine(const Options& options, const std::shared_ptr<Device>& device)
    : TransferEngine(options, device, Device::Scope(*device)) {}

TransferEngine::TransferEngine(const Options& options, const std::shared_ptr<Device>& device,
                               const Device::Scope&)
    : limits_(options.limits),
      load_blocks_(device->reaches_host_memory() ? options.load_blocks : 0),
      device_(device),
      kernels_(*device_, options.ptx),
      save_ring_(*device_, kernels_, limits_, kBackgroundSlots),
      load_ring_(*device_, kernels_, limits_, kBackgroundSlots),
      model_ring_(*device_, kernels_, limits_, options.model_slots) {}

Job TransferEngine::save(const std::vector<Batch>& batches, Handle model_stream) {
  char* const pool = checked_pool(batches);
  return submit(saves_, save_ring_, model_stream,
                [this, pool, steps = plan_all_staged(batches, limits_)] {
                  for (const Step& step : steps) save_ring_.queue_save(step, pool);
                });
}

Job TransferEngine::load(const std::vector<Batch>& batches, int64_t registered,
                         Handle model_stream) {
  char* const pool = checked_pool(batches);
  std::vector<Step> steps;
  for (const Batch& batch : batches) {
    if (load_blocks_ && end_in_pool(batch) <= registered) {
      plan_direct(batch, limits_, steps);
    } else {
      plan_staged(batch, limits_, steps);
    }
  }
  return submit(loads_, load_ring_, model_stream, [this, pool, steps = std::move(steps)] {
    for (const Step& step : steps) {
      if (step.copies.empty()) {
        load_ring_.queue_direct_load(step, pool, load_blocks_);
      } else {
        // Queue only a few copies at a time, because the model's own uploads wait behind them.
        load_ring_.await_next_slot();
        load_ring_.queue_staged_load(step, pool, nullptr);
      }
    }
  });
}

Job TransferEngine::load_for_model(const std::vector<Batch>& batches, Handle model_stream) {
  char* const pool = checked_pool(batches);
  const std::vector<Step> steps = plan_all_staged(batches, limits_);
  const Driver& driver = device_->driver;
  const Device::Scope scope(*device_);
  try {
    const Owned earlier_work = device_->new_event();
    driver.event_record(earlier_work.get(), model_stream);
    driver.stream_wait(model_ring_.kernel_stream(), earlier_work.get(), 0);
    std::vector<CopyTimer> timers;
    for (const Step& step : steps) {
      timers.push_back({device_->new_event(true), device_->new_event(true)});
      model_ring_.queue_staged_load(step, pool, &timers.back());
    }
    const Owned done = device_->new_event();
    driver.event_record(done.get(), model_ring_.kernel_stream());
    driver.stream_wait(model_stream, done.get(), 0);
    return model_loads_.submit([this, done, timers] { return await_copies(done, timers); });
  } catch (...) {
    model_ring_.drain();
    throw;
  }
}

Job TransferEngine::time_link(char* pool, int64_t size, int times) {
  if (size > limits_.slot_bytes) throw std::invalid_argument("a trial copy is larger than a slot");
  return submit(loads_, load_ring_, load_ring_.kernel_stream(), [this, pool, size, times] {
    for (int turn = 0; turn < times; ++turn) load_ring_.queue_trial(pool, size);
  });
}

bool TransferEngine::is_idle() {
  return saves_.is_idle() && loads_.is_idle() && model_loads_.is_idle();
}

Job TransferEngine::submit(Executor& executor, StagingRing& ring, Handle model_stream,
                           std::function<void()> queue) {
  const Device::Scope scope(*device_);
  const Owned earlier_work = device_->new_event();
  device_->driver.event_record(earlier_work.get(), model_stream);
  return executor.submit([this, &ring, earlier_work, queue = std::move(queue)] {
    const Device::Scope scope(*device_);
    // A save must follow the forward pass that wrote its blocks. A load must follow the last pass
    // that could still use its blocks for their earlier owner.
    device_->driver.event_synchronize(earlier_work.get());
    const auto began = std::chrono::steady_clock::now();
    try {
      queue();
      ring.await_end();
    } catch (...) {
      ring.drain();
      throw;
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  });
}

// Waits for a synchronous load, and returns the seconds that its copies took, or 0 if they cannot
// be measured. The model will read the load's blocks whatever happens here, so this throws only if
// the device has failed.
double TransferEngine::await_copies(const Owned& done, const std::vector<CopyTimer>& timers) {
  const Driver& driver = device_->driver;
  try {
    const Device::Scope scope(*device_);
    driver.event_synchronize(done.get());
    double seconds = 0;
    for (const CopyTimer& timer : timers) {
      float milliseconds = 0;
      driver.event_milliseconds(&milliseconds, timer.began.get(), timer.ended.get());
      if (milliseconds <= 0) return 0;  // That happens under confidential computing.
      seconds += milliseconds / 1000;
    }
    return seconds;
  } catch (const std::runtime_error&) {
    const Device::Scope scope(*device_);
    driver.stream_synchronize(model_ring_.kernel_stream());
    return 0;
  }
}

}  // namespace ucm::gpu
