// CUDA's runtime on the fake card. Work in its streams is done at once.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "card.h"
#include "memory.h"

using fake::Memory;
using fake::new_handle;

namespace {

std::atomic<cudaStream_t> capturing_stream{nullptr};
std::atomic<unsigned long long> captures{0};
thread_local cudaError_t last_error = cudaSuccess;

template <typename Value, typename Given>
cudaError_t give(Value* result, Given value) {
  if (result) *result = static_cast<Value>(value);
  return cudaSuccess;
}

// ../ops.py computes in place of kernels, so one that gets here would leave its results unwritten.
cudaError_t refuse_kernel() { return last_error = cudaErrorNoKernelImageForDevice; }

cudaDeviceProp describe() {
  cudaDeviceProp card{};
  std::strcpy(card.name, fake::kCardName);
  card.totalGlobalMem = fake::kCardBytes;
  card.major = 9;
  card.multiProcessorCount = 132;
  card.warpSize = 32;
  card.maxThreadsPerBlock = 1024;
  card.maxThreadsPerMultiProcessor = 2048;
  card.sharedMemPerBlock = 48 << 10;
  card.sharedMemPerBlockOptin = 227 << 10;
  card.sharedMemPerMultiprocessor = 228 << 10;
  card.regsPerMultiprocessor = 64 << 10;
  card.unifiedAddressing = 1;
  return card;
}

}  // namespace

size_t fake::free_bytes() { return kCardBytes - device_bytes() - virtual_bytes; }

extern "C" {

// The driver numbers attributes as the runtime does.
int fake_attribute(int attribute) {
  const cudaDeviceProp card = describe();
  if (attribute == cudaDevAttrComputeCapabilityMajor) return card.major;
  if (attribute == cudaDevAttrMultiProcessorCount) return card.multiProcessorCount;
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) return card.sharedMemPerBlockOptin;
  return 0;
}

// The device.

cudaError_t cudaGetDeviceCount(int* count) { return give(count, 1); }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, fake::kCudaVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, fake::kCudaVersion); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) { return give(card, describe()); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return give(value, fake_attribute(attribute));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  return give(status, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

// Kernels and errors.

cudaError_t __cudaLaunchKernel() { return refuse_kernel(); }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_kernel();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return refuse_kernel();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void* argument) {
  function(argument);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t) { return "fakeCardError"; }
const char* cudaGetErrorString(cudaError_t) { return "the fake card has no stand-in for this kernel"; }

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = fake::kCardBytes;
  return give(free, fake::free_bytes());
}

cudaError_t cudaMalloc(void** start, size_t size) {
  if (size > fake::free_bytes()) return cudaErrorMemoryAllocation;
  return give(start, fake::allocate(size, Memory::kDevice));
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
  return give(start, fake::allocate(size, Memory::kPinned));
}

cudaError_t cudaFree(void* start) { return fake::release(start) ? cudaSuccess : cudaErrorInvalidValue; }
cudaError_t cudaFreeHost(void* start) { return cudaFree(start); }

cudaError_t cudaHostRegister(void* start, size_t size, unsigned) {
  if (fake::kind_of(start, size) != Memory::kPageable) return cudaErrorHostMemoryAlreadyRegistered;
  fake::add_range(start, size, Memory::kPinned);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  return fake::remove_range(start) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* start, unsigned) {
  return give(on_device, start);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const Memory kind = fake::kind_of(address, 1);
  *attributes = {};
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
  if (kind == Memory::kPinned) attributes->type = cudaMemoryTypeHost;
  if (kind == Memory::kDevice) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind) {
  std::memmove(target, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(target, source, size, kind);
}

cudaError_t cudaMemset(void* target, int byte, size_t size) {
  std::memset(target, byte, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int byte, size_t size, cudaStream_t) {
  return cudaMemset(target, byte, size);
}

// Streams, events and graphs.

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  return give(highest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return give(stream, new_handle<cudaStream_t>());
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return give(stream, new_handle<cudaStream_t>());
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return give(event, new_handle<cudaEvent_t>());
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return give(milliseconds, 1);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  ++captures;
  capturing_stream = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capturing_stream = nullptr;
  return give(graph, new_handle<cudaGraph_t>());
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool is_capturing = stream && stream == capturing_stream;
  return give(status, is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* num_dependencies) {
  give(id, captures.load());
  give(graph, reinterpret_cast<cudaGraph_t>(&captures));
  give(num_dependencies, 0);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return give(count, 1); }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t, unsigned long long) {
  return give(runnable, new_handle<cudaGraphExec_t>());
}

}  // extern "C"
