// The calls to the driver that torch and vLLM make, and UCM does not.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "card.h"
#include "memory.h"

namespace {

constexpr size_t kGranularity = 2 << 20;
constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Physical memory is a part of one sparse file, so that its bytes follow it to any address.
struct Physical {
  size_t offset, size;
};

int physical_file() {
  static const int file = [] {
    const int made = memfd_create("fake-card", MFD_CLOEXEC);
    return ftruncate(made, off_t{1} << 46) == 0 ? made : -1;
  }();
  return file;
}

CUresult unless(bool has_failed) { return has_failed ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

void* to_pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace

extern "C" {

CUresult cuDriverGetVersion(int* version) {
  *version = fake::kCudaVersion;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static const CUcontext only = fake::new_handle<CUcontext>();
  *context = only;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = fake::free_bytes() < fake::kCardBytes;
  return CUDA_SUCCESS;
}

// vLLM's own offloading copies with this.
CUresult cuMemcpyBatchAsync(CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes, size_t count,
                            CUmemcpyAttributes*, size_t*, size_t, CUstream) {
  for (size_t n = 0; n < count; ++n) {
    std::memcpy(to_pointer(targets[n]), to_pointer(sources[n]), sizes[n]);
  }
  return CUDA_SUCCESS;
}

// NVIDIA's Python bindings look every function up with this, and that includes this one.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  *function = nullptr;
  if (std::strcmp(name, "cuGetProcAddress") == 0) {
    *function = reinterpret_cast<void*>(cuGetProcAddress);
  } else if (std::strcmp(name, "cuMemcpyBatchAsync") == 0) {
    *function = reinterpret_cast<void*>(cuMemcpyBatchAsync);
  }
  if (status) {
    *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}

// Virtual memory, for vLLM's extensible KV cache and its sleep mode. To touch an address that is not
// mapped ends the process, much as it does on a card.

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long) {
  alignment = alignment ? alignment : kGranularity;
  void* const reserved = mmap(nullptr, size + alignment, PROT_NONE, kUnbacked, -1, 0);
  *start = (reinterpret_cast<CUdeviceptr>(reserved) + alignment - 1) / alignment * alignment;
  return unless(reserved == MAP_FAILED);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*,
                     unsigned long long) {
  static std::atomic<size_t> end{0};
  if (size > fake::free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Physical{end.fetch_add(size), size});
  fake::virtual_bytes += size;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const Physical* const physical = reinterpret_cast<Physical*>(handle);
  const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  const int status = fallocate(physical_file(), mode, physical->offset, physical->size);
  fake::virtual_bytes -= physical->size;
  delete physical;
  return unless(status != 0);
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  const size_t offset = reinterpret_cast<Physical*>(handle)->offset;
  return unless(mmap(to_pointer(start), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                     physical_file(), offset) == MAP_FAILED);
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  return unless(mmap(to_pointer(start), size, PROT_NONE, kUnbacked | MAP_FIXED, -1, 0) == MAP_FAILED);
}

}  // extern "C"
