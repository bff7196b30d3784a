// The few calls of NVIDIA's driver that UCM makes. They are looked up at run time, so that UCM
// builds without a CUDA toolkit and imports without a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace ucm::gpu {

using Handle = void*;                 // A context, a module, a function, a stream or an event.
using Address = uint64_t;             // An address in the device's memory.
using Owned = std::shared_ptr<void>;  // A handle or an allocation, released with its last copy.

// These are the values of the driver's constants in cuda.h.
constexpr int kCanUseHostPointerForRegisteredMemory = 91;
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventBlockingSync = 1;
constexpr unsigned kEventDisableTiming = 2;

void* find_symbol(Handle library, const char* name);
[[noreturn]] void throw_error(const char* name, int status);

// One of the driver's functions. Calling it throws std::runtime_error unless it succeeds.
template <typename... Arguments>
class Function {
 public:
  Function(Handle library, const char* name)
      : name_(name), call_(reinterpret_cast<int (*)(Arguments...)>(find_symbol(library, name))) {}

  void operator()(Arguments... arguments) const {
    if (const int status = call_(arguments...)) throw_error(name_, status);
  }

  // Calls the function without throwing, and returns whether it has succeeded. This is for cleaning
  // up, where nothing more can be done about a failure.
  bool attempt(Arguments... arguments) const noexcept { return call_(arguments...) == 0; }

 private:
  const char* name_;
  int (*call_)(Arguments...);
};

// The table of the driver's functions.
struct Driver {
  // Throws std::runtime_error if the library or one of the functions is missing.
  explicit Driver(const std::string& path);

  const Handle library;

  const Function<unsigned> init{library, "cuInit"};
  const Function<int*, int> device_get{library, "cuDeviceGet"};
  const Function<int*, int, int> device_get_attribute{library, "cuDeviceGetAttribute"};
  const Function<Handle*, int> context_retain{library, "cuDevicePrimaryCtxRetain"};
  const Function<int> context_release{library, "cuDevicePrimaryCtxRelease_v2"};
  const Function<Handle> context_push{library, "cuCtxPushCurrent_v2"};
  const Function<Handle*> context_pop{library, "cuCtxPopCurrent_v2"};
  const Function<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};

  const Function<Handle*, const void*> module_load{library, "cuModuleLoadData"};
  const Function<Handle> module_unload{library, "cuModuleUnload"};
  const Function<Handle*, Handle, const char*> module_function{library, "cuModuleGetFunction"};
  // The parameters are the function, the grid's three sizes, a block's three sizes, the bytes of
  // shared memory, the stream, the kernel's arguments, and extra options.
  const Function<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                 Handle, void**, void**>
      launch{library, "cuLaunchKernel"};

  const Function<Address*, size_t> device_allocate{library, "cuMemAlloc_v2"};
  const Function<Address> device_free{library, "cuMemFree_v2"};
  const Function<void**, size_t, unsigned> host_allocate{library, "cuMemHostAlloc"};
  const Function<void*> host_free{library, "cuMemFreeHost"};
  const Function<Address, const void*, size_t, Handle> copy_to_device{library,
                                                                      "cuMemcpyHtoDAsync_v2"};
  const Function<void*, Address, size_t, Handle> copy_to_host{library, "cuMemcpyDtoHAsync_v2"};

  const Function<Handle*, unsigned, int> stream_create{library, "cuStreamCreateWithPriority"};
  const Function<Handle> stream_destroy{library, "cuStreamDestroy_v2"};
  const Function<Handle, Handle, unsigned> stream_wait{library, "cuStreamWaitEvent"};
  const Function<Handle> stream_synchronize{library, "cuStreamSynchronize"};

  const Function<Handle*, unsigned> event_create{library, "cuEventCreate"};
  const Function<Handle> event_destroy{library, "cuEventDestroy_v2"};
  const Function<Handle, Handle> event_record{library, "cuEventRecord"};
  const Function<Handle> event_synchronize{library, "cuEventSynchronize"};
  const Function<float*, Handle, Handle> event_milliseconds{library, "cuEventElapsedTime"};
};

// One GPU, used in the same context as torch uses. It must outlive everything that it creates.
class Device {
 public:
  Device(const std::string& driver_path, int index);
  Device(const Device&) = delete;
  ~Device();

  // Lets the calling thread use the device, also while another thread captures a CUDA graph.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    // The driver swaps this with the thread's mode, so it holds the earlier mode during the scope.
    int capture_mode_ = kCaptureModeRelaxed;
  };

  // The calling thread must be within a Scope for each of these.
  Owned new_module(const std::string& ptx) const;
  Owned new_stream() const;
  Owned new_event(bool is_timed = false) const;
  Owned new_device_memory(size_t size) const;
  Owned new_pinned_memory(size_t size) const;

  // Returns whether a kernel can reach registered host memory at its host address.
  bool reaches_host_memory() const { return reaches_host_memory_; }

  const Driver driver;

 private:
  template <typename Release>
  Owned own(Handle handle, Release release) const;

  int device_ = 0;
  Handle context_ = nullptr;
  bool reaches_host_memory_ = false;
};

}  // namespace ucm::gpu
