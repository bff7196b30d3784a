#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>

namespace ucm::gpu {
namespace {

// At a high priority, a short kernel need not wait for the end of one of the model's.
constexpr int kStreamPriority = -1;

// The library is never unloaded, since torch uses it too.
Handle open_library(const std::string& path) {
  const Handle library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  return library;
}

}  // namespace

void* find_symbol(Handle library, const char* name) {
  void* const symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return symbol;
}

void throw_error(const char* name, int status) {
  throw std::runtime_error(std::string(name) + " failed with CUDA error " + std::to_string(status));
}

Driver::Driver(const std::string& path) : library(open_library(path)) {}

Device::Device(const std::string& driver_path, int index) : driver(driver_path) {
  driver.init(0);
  driver.device_get(&device_, index);
  int reaches = 0;
  driver.device_get_attribute(&reaches, kCanUseHostPointerForRegisteredMemory, device_);
  reaches_host_memory_ = reaches;
  driver.context_retain(&context_, device_);
}

Device::~Device() { driver.context_release.attempt(device_); }

Device::Scope::Scope(const Device& device) : driver_(device.driver) {
  driver_.exchange_capture_mode(&capture_mode_);
  try {
    driver_.context_push(device.context_);
  } catch (...) {
    driver_.exchange_capture_mode.attempt(&capture_mode_);
    throw;
  }
}

Device::Scope::~Scope() {
  Handle popped;
  driver_.context_pop.attempt(&popped);
  driver_.exchange_capture_mode.attempt(&capture_mode_);
}

template <typename Release>
Owned Device::own(Handle handle, Release release) const {
  return Owned(handle, [this, release](Handle unused) {
    try {
      const Scope scope(*this);  // The last copy of an Owned may be destroyed on any thread.
      release(unused);
    } catch (const std::runtime_error&) {  // The device is lost, so there is nothing to release.
    }
  });
}

Owned Device::new_module(const std::string& ptx) const {
  Handle module;
  driver.module_load(&module, ptx.c_str());
  return own(module, driver.module_unload);
}

Owned Device::new_stream() const {
  Handle stream;
  driver.stream_create(&stream, kStreamNonBlocking, kStreamPriority);
  return own(stream, driver.stream_destroy);
}

Owned Device::new_event(bool is_timed) const {
  Handle event;
  // Unless an event is blocking, a thread that waits for it spins on a core.
  driver.event_create(&event, kEventBlockingSync | (is_timed ? 0 : kEventDisableTiming));
  return own(event, driver.event_destroy);
}

Owned Device::new_device_memory(size_t size) const {
  Address address;
  driver.device_allocate(&address, size);
  return own(reinterpret_cast<Handle>(address),
             [this](Handle unused) { driver.device_free(reinterpret_cast<Address>(unused)); });
}

Owned Device::new_pinned_memory(size_t size) const {
  void* memory;
  driver.host_allocate(&memory, size, 0);
  return own(memory, driver.host_free);
}

}  // namespace ucm::gpu
