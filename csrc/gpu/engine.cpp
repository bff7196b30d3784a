#include "engine.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

namespace ucm::gpu {
namespace {

constexpr int kBackgroundSlots = 2;

// Throws for a run outside the cache or the pool: a kernel's bad address would end the engine.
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

Engine::Engine(const Options& options)
    : Engine(options, std::make_shared<Device>(options.driver_path, options.device)) {}

Engine::Engine(const Options& options, const std::shared_ptr<Device>& device)
    : Engine(options, device, Device::Scope(*device)) {}

Engine::Engine(const Options& options, const std::shared_ptr<Device>& device, const Device::Scope&)
    : limits_(options.limits),
      load_blocks_(device->reaches_host_memory() ? options.load_blocks : 0),
      device_(device),
      kernels_(*device_, options.ptx),
      save_lane_(*device_, kernels_, limits_, kBackgroundSlots),
      load_lane_(*device_, kernels_, limits_, kBackgroundSlots),
      model_lane_(*device_, kernels_, limits_, options.model_slots) {}

Job Engine::save(const std::vector<Batch>& batches, Handle model_stream) {
  char* const pool = checked_pool(batches);
  return submit(saves_, save_lane_, model_stream,
                [this, pool, steps = plan_all_staged(batches, limits_)] {
                  for (const Step& step : steps) save_lane_.queue_save(step, pool);
                });
}

Job Engine::load(const std::vector<Batch>& batches, int64_t registered, Handle model_stream) {
  char* const pool = checked_pool(batches);
  std::vector<Step> steps;
  for (const Batch& batch : batches) {
    if (load_blocks_ && end_in_pool(batch) <= registered) {
      plan_direct(batch, limits_, steps);
    } else {
      plan_staged(batch, limits_, steps);
    }
  }
  return submit(loads_, load_lane_, model_stream, [this, pool, steps = std::move(steps)] {
    for (const Step& step : steps) {
      if (step.copies.empty()) {
        load_lane_.queue_direct_load(step, pool, load_blocks_);
      } else {
        // The model's own small uploads wait behind whatever copies are queued.
        load_lane_.await_next_slot();
        load_lane_.queue_staged_load(step, pool, nullptr);
      }
    }
  });
}

Job Engine::load_for_model(const std::vector<Batch>& batches, Handle model_stream) {
  char* const pool = checked_pool(batches);
  const std::vector<Step> steps = plan_all_staged(batches, limits_);
  const Driver& driver = device_->driver;
  const Device::Scope scope(*device_);
  try {
    const Owned earlier_work = device_->new_event();
    driver.event_record(earlier_work.get(), model_stream);
    driver.stream_wait(model_lane_.kernel_stream(), earlier_work.get(), 0);
    std::vector<CopyTimer> timers;
    for (const Step& step : steps) {
      timers.push_back({device_->new_event(true), device_->new_event(true)});
      model_lane_.queue_staged_load(step, pool, &timers.back());
    }
    const Owned done = device_->new_event();
    driver.event_record(done.get(), model_lane_.kernel_stream());
    driver.stream_wait(model_stream, done.get(), 0);
    return model_loads_.submit([this, done, timers] { return await_copies(done, timers); });
  } catch (...) {
    model_lane_.drain();
    throw;
  }
}

Job Engine::time_link(char* pool, int64_t size, int times) {
  if (size > limits_.slot_bytes) throw std::invalid_argument("a trial copy is larger than a slot");
  return submit(loads_, load_lane_, load_lane_.kernel_stream(), [this, pool, size, times] {
    for (int turn = 0; turn < times; ++turn) load_lane_.queue_trial(pool, size);
  });
}

bool Engine::is_idle() { return saves_.is_idle() && loads_.is_idle() && model_loads_.is_idle(); }

Job Engine::submit(Executor& executor, Lane& lane, Handle model_stream,
                   std::function<void()> queue) {
  const Device::Scope scope(*device_);
  const Owned earlier_work = device_->new_event();
  device_->driver.event_record(earlier_work.get(), model_stream);
  return executor.submit([this, &lane, earlier_work, queue = std::move(queue)] {
    const Device::Scope scope(*device_);
    // A save follows the pass that wrote its blocks, and a load the last one that could use them.
    device_->driver.event_synchronize(earlier_work.get());
    const auto began = std::chrono::steady_clock::now();
    try {
      queue();
      lane.await_end();
    } catch (...) {
      lane.drain();
      throw;
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  });
}

// The model is going to read this load's blocks whatever happens here, so the job fails only if the
// device has. Its seconds are 0 where they cannot be told.
double Engine::await_copies(const Owned& done, const std::vector<CopyTimer>& timers) {
  const Driver& driver = device_->driver;
  try {
    const Device::Scope scope(*device_);
    driver.event_synchronize(done.get());
    double seconds = 0;
    for (const CopyTimer& timer : timers) {
      float milliseconds = 0;
      driver.event_milliseconds(&milliseconds, timer.began.get(), timer.ended.get());
      if (milliseconds <= 0) return 0;  // As under confidential computing.
      seconds += milliseconds / 1000;
    }
    return seconds;
  } catch (const std::runtime_error&) {
    const Device::Scope scope(*device_);
    driver.stream_synchronize(model_lane_.kernel_stream());
    return 0;
  }
}

}  // namespace ucm::gpu
