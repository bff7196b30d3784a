// Loads and saves between a GPU's KV cache and the pool. Each is one call, which returns a job.
#pragma once

#include "executor.h"
#include "staging_ring.h"

namespace ucm::gpu {

struct Options {
  std::string driver_path;
  std::string ptx;  // The compiled code of kernel.cu.
  int device;
  Limits limits;
  int model_slots;  // Synchronous loads have this many slots. Saves and other loads have two each.
  // A background load is one kernel of this many thread blocks, which reads the pool directly. With
  // 0, it is staged through slots instead.
  uint32_t load_blocks;
};

// Runs transfers on threads and streams of its own.
//
// All batches of a transfer have the pool as their buffer. A transfer runs after all that is queued
// on `model_stream` so far. The cache and the pool must stay mapped until its job has ended.
//
// A call that throws has left nothing queued, and neither has a job that fails. One thread at a time
// may call each function.
class TransferEngine {
 public:
  explicit TransferEngine(const Options& options);

  // Starts copying from the cache to the pool, beside the model.
  Job save(const std::vector<Batch>& batches, Handle model_stream);

  // Starts copying from the pool to the cache, beside the model. The pool's first `registered`
  // bytes are registered with the driver, so a kernel may read those directly.
  Job load(const std::vector<Batch>& batches, int64_t registered, Handle model_stream);

  // Queues a whole load before it returns, and makes `model_stream` wait for it. As many of its
  // copies as there are slots can run beside the model's earlier work.
  Job load_for_model(const std::vector<Batch>& batches, Handle model_stream);

  // Copies the pool's first `size` bytes to the device, `times` times. They must fit into a slot.
  Job time_link(char* pool, int64_t size, int times);

  // Returns whether all jobs have ended. Until then, the destructor would wait for the device.
  bool is_idle();

 private:
  // The members must be constructed within a Device::Scope. The first of these two constructors
  // creates one as a temporary, which lives for as long as the second runs.
  TransferEngine(const Options& options, const std::shared_ptr<Device>& device);
  TransferEngine(const Options& options, const std::shared_ptr<Device>& device,
                 const Device::Scope&);

  // Has `executor` wait for the model's earlier work, call `queue`, and wait for `ring` to finish.
  Job submit(Executor& executor, StagingRing& ring, Handle model_stream,
             std::function<void()> queue);
  double await_copies(const Owned& done, const std::vector<CopyTimer>& timers);

  const Limits limits_;
  const uint32_t load_blocks_;
  const std::shared_ptr<Device> device_;
  const Kernels kernels_;
  StagingRing save_ring_;
  StagingRing load_ring_;
  StagingRing model_ring_;
  // The executors come last, so that their threads end before the rings are destroyed.
  Executor saves_{"ucm-save"};
  Executor loads_{"ucm-load"};
  Executor model_loads_{"ucm-sync"};
};

}  // namespace ucm::gpu
