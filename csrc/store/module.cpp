// The Python module ucm.store.compression._planes. Its types are in _planes.pyi there.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "planes.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

template <typename Byte>
using Buffer = nb::ndarray<Byte, nb::shape<-1>, nb::c_contig, nb::device::cpu>;
using Input = Buffer<const uint8_t>;
using Output = Buffer<uint8_t>;

// The loops trust their sizes, so this check is what keeps them inside the buffers.
template <typename Byte>
ucm::store::Planes<Byte> to_planes(size_t value_bytes, const Buffer<Byte>& low,
                                   const Buffer<Byte>& middle, const Buffer<Byte>& top,
                                   const Buffer<Byte>& signs) {
  const size_t count = value_bytes / 2;
  if (value_bytes % 16 || low.size() != count || middle.size() != count / 2 ||
      top.size() != count / 2 || signs.size() != count / 8) {
    throw std::invalid_argument("the planes' sizes do not fit the number of values");
  }
  return {count, low.data(), middle.data(), top.data(), signs.data()};
}

}  // namespace

// A converted buffer would be a copy, and what is written to it would be lost.
NB_MODULE(_planes, module) {
  nb::set_leak_warnings(false);
  module.def(
      "split",
      [](Input values, Output low, Output middle, Output top, Output signs) {
        const auto planes = to_planes(values.size(), low, middle, top, signs);
        nb::gil_scoped_release unlocked;
        ucm::store::split(values.data(), planes);
      },
      "values"_a.noconvert(), "low"_a.noconvert(), "middle"_a.noconvert(), "top"_a.noconvert(),
      "signs"_a.noconvert());
  module.def(
      "merge",
      [](Output values, Input low, Input middle, Input top, Input signs) {
        const auto planes = to_planes(values.size(), low, middle, top, signs);
        nb::gil_scoped_release unlocked;
        ucm::store::merge(planes, values.data());
      },
      "values"_a.noconvert(), "low"_a.noconvert(), "middle"_a.noconvert(), "top"_a.noconvert(),
      "signs"_a.noconvert());
}
