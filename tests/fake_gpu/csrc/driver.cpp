// A fake of the calls that UCM's native engine makes to NVIDIA's driver. It delays their work as
// CUDA may, refuses what CUDA refuses, and runs UCM's real kernel on the CPU.
#include <array>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "controls.h"
#include "gpu/kernel.h"
#include "memory.h"
#include "stream.h"

using fake::Mark;
using fake::Memory;
using fake::Stream;
using ucm::gpu::Launch;

namespace {

using Handle = void*;
using Lock = std::unique_lock<std::mutex>;

// From cuda.h.
constexpr int kInvalidValue = 1;
constexpr int kUnknownError = 999;
constexpr int kCanUseHostPointerForRegisteredMemory = 91;
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kEventDisableTiming = 2;

struct Event {
  bool is_timed;
  bool is_recorded = false;
  Mark mark;
};

struct Driver {
  std::mutex mutex;
  std::condition_variable changed;
  FakeState state{};
  std::map<Handle, std::shared_ptr<Stream>> streams;
  std::map<Handle, std::unique_ptr<Event>> events;
  Handle first_stream = nullptr;
};

Driver& driver = *new Driver;  // Threads may still call while the process ends.
FakeState& state = driver.state;
thread_local int pushed_contexts = 0;
thread_local int capture_mode = 0;

int misuse(const char* what) {
  std::fprintf(stderr, "The fake GPU was misused: %s.\n", what);
  ++state.misuses;
  return kInvalidValue;
}

// Runs one call of the driver, unless it is to fail.
template <typename Body>
int call(Body body) {
  Lock lock(driver.mutex);
  ++state.calls;
  if (state.failing_call && state.is_lost && state.calls >= state.failing_call) {
    for (auto& [handle, stream] : driver.streams) stream->queued.clear();
    return kUnknownError;
  }
  return state.calls == state.failing_call ? kUnknownError : body(lock);
}

template <typename Body>
int call_in_context(Body body) {
  return call([&](Lock& lock) {
    if (!pushed_contexts) return misuse("the thread has no context");
    if (state.is_capturing && capture_mode != kCaptureModeRelaxed) return misuse("a capture ends");
    return body(lock);
  });
}

template <typename Body>
int call_on_event(Handle event, Body body) {
  return call_in_context([&](Lock& lock) {
    const auto found = driver.events.find(event);
    return found == driver.events.end() ? misuse("no such event") : body(lock, *found->second);
  });
}

// Null for a stream that torch has made on the fake card, where all runs at once.
std::shared_ptr<Stream> find_stream(Handle handle) {
  const auto found = driver.streams.find(handle);
  return found == driver.streams.end() ? nullptr : found->second;
}

int queue(Handle handle, std::function<void()> work) {
  const auto stream = find_stream(handle);
  if (!stream) {
    work();
    return 0;
  }
  stream->queued.push_back(std::move(work));
  if (stream->is_eager) Mark::end_of(stream).force();
  return 0;
}

Handle new_stream() {
  const auto stream = std::make_shared<Stream>();
  stream->is_eager = state.streams < 64 && (state.eager_streams >> state.streams & 1);
  if (!state.streams++) driver.first_stream = stream.get();
  driver.streams[stream.get()] = stream;
  return stream.get();
}

int wait_on_host(Lock& lock, const Mark mark) {
  const bool is_skipped = ++state.host_waits == state.skipped_host_wait;
  driver.changed.wait(lock, [] { return !state.holds_host_waits; });
  if (!is_skipped) mark.force();
  return 0;
}

int queue_copy(Handle stream, char* device, char* host, size_t size, bool to_device) {
  if (fake::kind_of(device, size) != Memory::kDevice) return misuse("a copy leaves the device");
  if (fake::kind_of(host, size) == Memory::kMixed) return misuse("a copy is partly registered");
  ++state.copies;
  if (state.is_dry) return 0;
  return queue(stream, [=] { std::memcpy(to_device ? device : host, to_device ? host : device, size); });
}

int made(Handle* result, Handle handle) {
  *result = handle;
  ++state.live_handles;
  return 0;
}

int released(bool was_known) {
  --state.live_handles;
  return was_known ? 0 : misuse("a handle is released twice");
}

// A kernel faults on memory that is not the device's or registered, and on a misaligned word.
template <size_t kWordBytes>
bool can_run(const Launch& launch) {
  if (fake::kind_of(launch.planes, sizeof(ucm::Plane)) != Memory::kDevice) return false;
  for (uint32_t pair = 0; pair < launch.num_tiles / launch.tiles_per_pair; ++pair) {
    const ucm::Plane& plane = launch.planes[pair % launch.num_planes];
    const ucm::Run& run = launch.runs[pair / launch.num_planes];
    const char* const first =
        launch.buffer + run.offset + plane.column * run.chunk_rows + run.position * plane.width;
    for (const char* byte : {first, first + run.count * plane.width - 1}) {
      if (fake::kind_of(byte, 1) == Memory::kPageable) return false;
    }
    const int64_t bits = reinterpret_cast<int64_t>(first) | plane.address | plane.block_stride |
                         plane.row_stride | plane.width;
    if (bits % kWordBytes) return false;
  }
  return true;
}

template <size_t kWordBytes>
void run_kernel(const Launch& launch, unsigned blocks) {
  if (!can_run<kWordBytes>(launch)) {
    misuse("a kernel faults");
    return;
  }
  for (unsigned block = 0; block < blocks; ++block) {
    for (unsigned thread = 0; thread < ucm::gpu::kThreads; ++thread) {
      ucm::gpu::move_tiles<std::array<char, kWordBytes>>(launch, block, blocks, thread);
    }
  }
}

using Kernel = void (*)(const Launch&, unsigned);

}  // namespace

extern "C" {

void fake_get(FakeState* result) {
  const Lock lock(driver.mutex);
  state.queued = 0;
  for (const auto& [handle, stream] : driver.streams) {
    if (handle != driver.first_stream) state.queued += stream->queued.size();
  }
  *result = state;
}

void fake_set(size_t field, long value) {
  const Lock lock(driver.mutex);
  reinterpret_cast<long*>(&state)[field] = value;
  driver.changed.notify_all();
}

void fake_reset() {
  const Lock lock(driver.mutex);
  for (auto& [handle, stream] : driver.streams) stream->queued.clear();
  state = {};
}

Handle fake_new_stream() {
  const Lock lock(driver.mutex);
  return new_stream();
}

void fake_queue_copy(Handle stream, void* target, const void* source, size_t size) {
  const Lock lock(driver.mutex);
  queue(stream, [=] { std::memcpy(target, source, size); });
}

void fake_flush(Handle stream) {
  const Lock lock(driver.mutex);
  Mark::end_of(find_stream(stream)).force();
}

void fake_register(void* start, size_t size) { fake::add_range(start, size, Memory::kPinned); }

void fake_unregister(void* start) { fake::remove_range(start); }

// The device and its context.

int cuInit(unsigned) {
  return call([](Lock&) { return 0; });
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return call([](Lock&) { return 0; });
}

// The fake card has more attributes.
__attribute__((weak)) int fake_attribute(int) { return 0; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  return call([=](Lock&) {
    const bool is_ours = attribute == kCanUseHostPointerForRegisteredMemory;
    *value = is_ours ? !state.cannot_reach_host_memory : fake_attribute(attribute);
    return 0;
  });
}

int cuDevicePrimaryCtxRetain(Handle* context, int) {
  return call([=](Lock&) { return made(context, &driver); });
}

int cuDevicePrimaryCtxRelease_v2(int) {
  return call([](Lock&) { return released(true); });
}

int cuCtxPushCurrent_v2(Handle) {
  return call([](Lock&) {
    ++pushed_contexts;
    return 0;
  });
}

int cuCtxPopCurrent_v2(Handle*) {
  return call([](Lock&) { return pushed_contexts-- ? 0 : misuse("no context is pushed"); });
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  return call([=](Lock&) {
    std::swap(*mode, capture_mode);
    return 0;
  });
}

// Kernels.

int cuModuleLoadData(Handle* module, const char* ptx) {
  return call_in_context([=](Lock&) { return made(module, new std::string(ptx)); });
}

int cuModuleUnload(Handle module) {
  return call_in_context([=](Lock&) {
    delete static_cast<std::string*>(module);
    return released(true);
  });
}

int cuModuleGetFunction(Kernel* kernel, Handle module, const char* name) {
  return call_in_context([=](Lock&) {
    const std::string entry = std::string(".entry ") + name + "(";
    if (static_cast<std::string*>(module)->find(entry) == std::string::npos) return kInvalidValue;
    const std::map<std::string, Kernel> kernels{
        {"ucm_move_16", run_kernel<16>}, {"ucm_move_4", run_kernel<4>}, {"ucm_move_1", run_kernel<1>}};
    *kernel = kernels.at(name);
    return 0;
  });
}

int cuLaunchKernel(Kernel kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned, Handle stream, void** arguments, void**) {
  return call_in_context([=](Lock&) {
    if (!blocks || threads != ucm::gpu::kThreads) return misuse("a launch has the wrong shape");
    ++state.launches;
    if (state.is_dry) return 0;
    return queue(stream, [=, launch = *static_cast<Launch*>(arguments[0])] { kernel(launch, blocks); });
  });
}

// Memory.

int cuMemAlloc_v2(void** start, size_t size) {
  return call_in_context([=](Lock&) { return made(start, fake::allocate(size, Memory::kDevice)); });
}

int cuMemHostAlloc(void** start, size_t size, unsigned) {
  return call_in_context([=](Lock&) { return made(start, fake::allocate(size, Memory::kPinned)); });
}

int cuMemFree_v2(void* start) {
  return call_in_context([=](Lock&) { return released(fake::release(start)); });
}

int cuMemFreeHost(void* start) { return cuMemFree_v2(start); }

int cuMemcpyHtoDAsync_v2(char* device, char* host, size_t size, Handle stream) {
  return call_in_context([=](Lock&) { return queue_copy(stream, device, host, size, true); });
}

int cuMemcpyDtoHAsync_v2(char* host, char* device, size_t size, Handle stream) {
  return call_in_context([=](Lock&) { return queue_copy(stream, device, host, size, false); });
}

// Streams and events.

int cuStreamCreateWithPriority(Handle* stream, unsigned, int) {
  return call_in_context([=](Lock&) { return made(stream, new_stream()); });
}

int cuStreamDestroy_v2(Handle stream) {
  return call_in_context([=](Lock&) { return released(driver.streams.erase(stream)); });
}

int cuStreamWaitEvent(Handle stream, Handle handle, unsigned) {
  return call_on_event(handle, [=](Lock&, Event& event) {
    if (!event.is_recorded || ++state.stream_waits == state.skipped_stream_wait) return 0;
    return queue(stream, [mark = event.mark] { mark.force(); });
  });
}

int cuStreamSynchronize(Handle stream) {
  return call_in_context([=](Lock& lock) { return wait_on_host(lock, Mark::end_of(find_stream(stream))); });
}

int cuEventCreate(Handle* handle, unsigned flags) {
  return call_in_context([=](Lock&) {
    Event* const event = new Event{!(flags & kEventDisableTiming), false, {}};
    driver.events[event].reset(event);
    return made(handle, event);
  });
}

int cuEventDestroy_v2(Handle event) {
  return call_in_context([=](Lock&) { return released(driver.events.erase(event)); });
}

int cuEventRecord(Handle handle, Handle stream) {
  return call_on_event(handle, [=](Lock&, Event& event) {
    event.is_recorded = true;
    event.mark = Mark::end_of(find_stream(stream));
    return 0;
  });
}

int cuEventSynchronize(Handle handle) {
  return call_on_event(handle, [](Lock& lock, Event& event) {
    return event.is_recorded ? wait_on_host(lock, event.mark) : 0;
  });
}

int cuEventElapsedTime(float* milliseconds, Handle, Handle later) {
  return call_on_event(later, [=](Lock&, Event& event) {
    if (!event.is_timed || !event.is_recorded) return misuse("an event has no time");
    *milliseconds = state.event_milliseconds;
    return 0;
  });
}

}  // extern "C"
