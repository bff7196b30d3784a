#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "move.h"

namespace nb = nanobind;

template <typename Row>
using Table = nb::ndarray<const int64_t, nb::shape<-1, sizeof(Row) / sizeof(int64_t)>, nb::c_contig,
                          nb::device::cpu>;
using Bytes = nb::ndarray<uint8_t, nb::shape<-1>, nb::c_contig, nb::device::cpu>;

NB_MODULE(_native, module) {
  module.def("instruction_sets", ucm::instruction_sets);
  module.def(
      "move",
      [](Table<ucm::Plane> planes, int64_t blocks, int64_t block_rows, Table<ucm::Run> runs,
         Bytes buffer, bool to_cache, const std::string& instruction_set, int threads) {
        const ucm::Batch batch{reinterpret_cast<const ucm::Plane*>(planes.data()),
                               static_cast<int64_t>(planes.shape(0)),
                               blocks,
                               block_rows,
                               reinterpret_cast<const ucm::Run*>(runs.data()),
                               static_cast<int64_t>(runs.shape(0)),
                               reinterpret_cast<char*>(buffer.data()),
                               static_cast<int64_t>(buffer.shape(0))};
        nb::gil_scoped_release unlocked;
        ucm::move(batch, to_cache, ucm::copy_for(instruction_set), threads);
      },
      nb::arg("planes"), nb::arg("blocks"), nb::arg("block_rows"), nb::arg("runs"),
      // A converted buffer would be a copy, and the gathered bytes would be lost with it.
      nb::arg("buffer").noconvert(), nb::arg("to_cache"), nb::arg("instruction_set"),
      nb::arg("threads"));
}
