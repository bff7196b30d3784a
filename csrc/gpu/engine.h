// Loads and saves between a GPU's KV cache and the pool. Each is one call, which returns a job.
#pragma once

#include "executor.h"
#include "lane.h"

namespace ucm::gpu {

struct Options {
  std::string driver_path;
  std::string ptx;  // Of kernel.cu.
  int device;
  Limits limits;
  int model_slots;  // Saves and background loads have two slots each.
  // A background load is one kernel on the pool, with so many thread blocks. With 0 it is staged.
  uint32_t load_blocks;
};

// All batches of a transfer have the pool as their buffer. It follows all that is queued on
// `model_stream` so far. The cache and the pool must stay mapped until its job has ended.
//
// A call that throws has left nothing queued, and neither has a job that fails. One thread at a time
// may call each function.
class Engine {
 public:
  explicit Engine(const Options& options);

  Job save(const std::vector<Batch>& batches, Handle model_stream);

  // The pool's first `registered` bytes are registered with the driver.
  Job load(const std::vector<Batch>& batches, int64_t registered, Handle model_stream);

  // Queues the whole load before it returns, and has `model_stream` wait for it. As far as the slots
  // reach, its copies run beside the model's earlier work.
  Job load_for_model(const std::vector<Batch>& batches, Handle model_stream);

  // Copies the pool's first `size` bytes to the device, so many times. They must fit into a slot.
  Job time_link(char* pool, int64_t size, int times);

  // If not, the destructor would wait for the device.
  bool is_idle();

 private:
  // The members are made within a scope, which lasts as long as the second of these runs.
  Engine(const Options& options, const std::shared_ptr<Device>& device);
  Engine(const Options& options, const std::shared_ptr<Device>& device, const Device::Scope&);

  Job submit(Executor& executor, Lane& lane, Handle model_stream, std::function<void()> queue);
  double await_copies(const Owned& done, const std::vector<CopyTimer>& timers);

  const Limits limits_;
  const uint32_t load_blocks_;
  const std::shared_ptr<Device> device_;
  const Kernels kernels_;
  Lane save_lane_, load_lane_, model_lane_;
  // These come last, so that their threads end before the lanes go.
  Executor saves_{"ucm-save"}, loads_{"ucm-load"}, model_loads_{"ucm-sync"};
};

}  // namespace ucm::gpu
