// NVML and NCCL on the fake card. Each function takes only as many arguments as it uses.
#include <cstring>

#include "card.h"

namespace {

using Handle = void*;

struct MemoryInfo {
  unsigned long long total, free, used;
};

template <typename Value>
int give(Value* result, Value value) {
  *result = value;
  return 0;
}

int give_text(char* result, const char* text) {
  std::strcpy(result, text);
  return 0;
}

}  // namespace

extern "C" {

int nvmlDeviceGetCount_v2(int* count) { return give(count, 1); }
int nvmlDeviceGetHandleByIndex_v2(int, Handle* card) { return give(card, fake::new_handle<Handle>()); }
int nvmlDeviceGetName(Handle, char* name) { return give_text(name, fake::kCardName); }
int nvmlDeviceGetUUID(Handle, char* uuid) { return give_text(uuid, "GPU-fake"); }

int nvmlDeviceGetCudaComputeCapability(Handle, int* major, int* minor) {
  *major = 9;
  return give(minor, 0);
}

int nvmlDeviceGetMemoryInfo(Handle, MemoryInfo* info) {
  const size_t free = fake::free_bytes();
  return give(info, {fake::kCardBytes, free, fake::kCardBytes - free});
}

int ncclGetVersion(int* version) { return give(version, 22809); }
int ncclCommInitRankConfig(Handle* group) { return give(group, fake::new_handle<Handle>()); }
int ncclCommSplit(Handle, int, int, Handle* group) { return ncclCommInitRankConfig(group); }
int ncclCommGetAsyncError(Handle, int* error) { return give(error, 0); }

}  // extern "C"
