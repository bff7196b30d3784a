"""Two calls of NVIDIA's driver that torch does not offer. Each raises if the driver lacks it."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache

import numpy as np

from ucm.kernels.layout import Table

_SRC_ACCESS_ORDER_STREAM = 1


class _CopyAttributes(ctypes.Structure):
    """CUmemcpyAttributes."""

    _fields_ = (("src_access_order", c_int), ("location_hints", c_int * 4), ("flags", c_uint))


def copy_batch(targets: Table, sources: Table, sizes: Table, stream: int) -> None:
    """Queue copies between addresses with one call. Needs the driver of CUDA 12.8 or later."""
    columns = [np.ascontiguousarray(column, np.int64) for column in (targets, sources, sizes)]
    attributes, first_copy = _CopyAttributes(_SRC_ACCESS_ORDER_STREAM), c_size_t(0)
    # The symbol without a suffix keeps the arguments of CUDA 12.8. CUDA 13's own ends in _v2.
    status = _library().cuMemcpyBatchAsync(
        *(c_void_p(column.ctypes.data) for column in columns),
        c_size_t(len(sizes)),
        byref(attributes),
        byref(first_copy),
        c_size_t(1),  # One set of attributes for all copies.
        byref(c_size_t()),  # Receives the number of the copy that failed.
        c_void_p(stream),
    )
    if status:
        raise RuntimeError(f"cuMemcpyBatchAsync failed with CUDA error {status}")


def device_address(host_address: int) -> int:
    """Where a kernel finds this byte of registered host memory."""
    address = c_uint64()
    call = _library().cuMemHostGetDevicePointer_v2
    if status := call(byref(address), c_void_p(host_address), c_uint(0)):
        raise RuntimeError(f"cuMemHostGetDevicePointer failed with CUDA error {status}")
    return address.value


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
