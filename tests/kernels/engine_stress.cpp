// Saves and loads on the native engine from three threads at once, for ThreadSanitizer.
// Usage: engine_stress DRIVER PTX_FILE [misuse]. With `misuse`, two threads share one function.
#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>

#include "controls.h"
#include "gpu/engine.h"

namespace {

using ucm::gpu::TransferEngine;
using ucm::gpu::Job;

constexpr int64_t kBlocks = 8, kBlockBytes = 64, kBytes = kBlocks * kBlockBytes;
constexpr int kRounds = 200;

// One thread's range of the cache and of the pool. Each chunk holds one block.
struct Memory {
  Memory() {
    for (int64_t block = 0; block < kBlocks; ++block) {
      runs.push_back({block, 0, 1, block * kBlockBytes, 1, 0});
    }
    fake_register(pool, kBytes);
  }

  std::vector<ucm::Batch> batches() {
    return {{&plane, 1, kBlocks, 1, runs.data(), kBlocks, pool, kBytes}};
  }

  alignas(16) char cache[kBytes] = {}, pool[kBytes] = {};
  const ucm::Plane plane{reinterpret_cast<int64_t>(cache), kBlockBytes, kBlockBytes, kBlockBytes, 0};
  std::vector<ucm::Run> runs;
};

using Start = std::function<Job(Memory&, int round)>;

// Returns the number of rounds with wrong bytes. Two jobs are under way at a time.
int repeat(bool saving, const Start& start) {
  Memory memories[2];
  int wrong = 0;
  for (int round = 1; round <= kRounds; ++round) {
    std::vector<Job> jobs;
    for (Memory& memory : memories) {
      std::memset(saving ? memory.cache : memory.pool, round, kBytes);
      jobs.push_back(start(memory, round));
    }
    for (const Job& job : jobs) job.get();
    for (Memory& memory : memories) wrong += std::memcmp(memory.cache, memory.pool, kBytes) != 0;
  }
  return wrong;
}

}  // namespace

int main(int count, char** arguments) {
  std::stringstream ptx;
  ptx << std::ifstream(arguments[2]).rdbuf();
  void* const model = fake_new_stream();
  TransferEngine engine({arguments[1], ptx.str(), 0, {2 * kBlockBytes, 1024, 1 << 20}, 3, 2});

  const Start save = [&](Memory& memory, int) { return engine.save(memory.batches(), model); };
  const Start load = [&](Memory& memory, int round) {
    return engine.load(memory.batches(), round % 2 ? kBytes : 0, model);
  };
  const Start load_for_model = [&](Memory& memory, int) {
    return engine.load_for_model(memory.batches(), model);
  };
  auto saves = std::async(std::launch::async, repeat, true, save);
  auto loads = std::async(std::launch::async, repeat, false, count > 3 ? load_for_model : load);
  auto model_loads = std::async(std::launch::async, repeat, false, load_for_model);
  while (saves.wait_for(std::chrono::microseconds(50)) != std::future_status::ready) engine.is_idle();
  std::printf("%d wrong", saves.get() + loads.get() + model_loads.get());
}
