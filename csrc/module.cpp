// The Python module ucm.kernels._native. ucm/kernels/_native.pyi has its types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "gpu/engine.h"
#include "move.h"

namespace nb = nanobind;
using ucm::gpu::Job;
using ucm::gpu::TransferEngine;

namespace {

template <typename Row>
using Table = nb::ndarray<const int64_t, nb::shape<-1, sizeof(Row) / sizeof(int64_t)>, nb::c_contig,
                          nb::device::cpu>;
using Bytes = nb::ndarray<uint8_t, nb::shape<-1>, nb::c_contig, nb::device::cpu>;
// A slice has its planes, the number of their blocks, the rows in a block, and its runs.
using Slice = std::tuple<Table<ucm::Plane>, int64_t, int64_t, Table<ucm::Run>>;

ucm::Batch to_batch(const Slice& slice, char* buffer, int64_t buffer_size) {
  const auto& [planes, blocks, block_rows, runs] = slice;
  return {reinterpret_cast<const ucm::Plane*>(planes.data()),
          static_cast<int64_t>(planes.shape(0)),
          blocks,
          block_rows,
          reinterpret_cast<const ucm::Run*>(runs.data()),
          static_cast<int64_t>(runs.shape(0)),
          buffer,
          buffer_size};
}

template <typename Pointer>
Pointer to_pointer(uintptr_t address) {
  return reinterpret_cast<Pointer>(address);
}

std::vector<ucm::Batch> to_batches(const std::vector<Slice>& slices, uintptr_t pool, int64_t size) {
  std::vector<ucm::Batch> batches;
  for (const Slice& slice : slices) {
    batches.push_back(to_batch(slice, to_pointer<char*>(pool), size));
  }
  return batches;
}

// Destroys the engine only if it is idle, and otherwise leaks it. Its destructor would wait for the
// device, and Python must never wait without a deadline for a device that hangs.
struct EngineHolder {
  ~EngineHolder() {
    if (engine->is_idle()) delete engine;
  }

  TransferEngine* engine;
};

bool has_ended(const Job& job, double seconds) {
  return job.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready;
}

void define_cpu_kernel(nb::module_& module) {
  module.def("instruction_sets", ucm::instruction_sets);
  module.def(
      "move",
      [](const Slice& slice, Bytes buffer, bool to_cache, const std::string& instruction_set,
         int threads) {
        const ucm::Batch batch =
            to_batch(slice, reinterpret_cast<char*>(buffer.data()), buffer.shape(0));
        nb::gil_scoped_release unlocked;
        ucm::move(batch, to_cache, ucm::copy_for(instruction_set), threads);
      },
      // A converted buffer would be a copy, and the gathered bytes would be lost with it.
      nb::arg("slice"), nb::arg("buffer").noconvert(), nb::arg("to_cache"),
      nb::arg("instruction_set"), nb::arg("threads"));
}

// A call that only queues a job keeps the interpreter lock, since getting it back could take 5 ms.
void define_gpu_engine(nb::module_& module) {
  nb::class_<Job>(module, "Job")
      .def("done", [](const Job& job) { return has_ended(job, 0); })
      .def("wait", has_ended, nb::call_guard<nb::gil_scoped_release>())
      .def("seconds", [](const Job& job) { return job.get(); });

  nb::class_<EngineHolder>(module, "TransferEngine")
      .def(
          "__init__",
          [](EngineHolder* self, const std::string& driver_path, const std::string& ptx, int device,
             int64_t slot_bytes, int64_t table_bytes, int64_t piece_bytes, int model_slots,
             uint32_t load_blocks) {
            const ucm::gpu::Limits limits{slot_bytes, table_bytes, piece_bytes};
            nb::gil_scoped_release unlocked;
            new (self) EngineHolder{
                new TransferEngine({driver_path, ptx, device, limits, model_slots, load_blocks})};
          },
          nb::arg("driver_path"), nb::arg("ptx"), nb::arg("device"), nb::arg("slot_bytes"),
          nb::arg("table_bytes"), nb::arg("piece_bytes"), nb::arg("model_slots"),
          nb::arg("load_blocks"))
      .def("save",
           [](EngineHolder& self, const std::vector<Slice>& slices, uintptr_t pool, int64_t size,
              uintptr_t stream) {
             return self.engine->save(to_batches(slices, pool, size), to_pointer<void*>(stream));
           })
      .def("load",
           [](EngineHolder& self, const std::vector<Slice>& slices, uintptr_t pool, int64_t size,
              int64_t registered, uintptr_t stream) {
             const auto batches = to_batches(slices, pool, size);
             return self.engine->load(batches, registered, to_pointer<void*>(stream));
           })
      .def("load_for_model",
           [](EngineHolder& self, const std::vector<Slice>& slices, uintptr_t pool, int64_t size,
              uintptr_t stream) {
             const auto batches = to_batches(slices, pool, size);
             nb::gil_scoped_release unlocked;  // A load of many slots may wait for the device.
             return self.engine->load_for_model(batches, to_pointer<void*>(stream));
           })
      .def("time_link", [](EngineHolder& self, uintptr_t pool, int64_t size, int times) {
        return self.engine->time_link(to_pointer<char*>(pool), size, times);
      });
}

}  // namespace

NB_MODULE(_native, module) {
  // An engine's objects live until its process ends, which is no leak.
  nb::set_leak_warnings(false);
  define_cpu_kernel(module);
  define_gpu_engine(module);
}
