"""Computes on the CPU what the fake card's kernels would, since its memory is the host's.

Each op that has a CUDA kernel gets one in Python in its place. Triton's kernels run in Triton's
interpreter. A CUDA graph is the list of the calls that were made while it was captured.
"""

import threading
import warnings
from functools import partial

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.fake_gpu import ops

CPU = torch.device("cpu")
# Their CUDA kernels only allocate or describe memory.
ONLY_BOOKKEEPING = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "as_strided"),
    *("view", "unfold", "_reshape_alias", "view_as_real", "view_as_complex", "weak_ref_tensor"),
}

_libraries = {}
_capture = threading.local()  # Its `calls` is a list while this thread captures a graph.


def install():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns of each kernel that is replaced.
        for name in [*names, "aten::copy_"]:
            _replace_kernel(name)
    _record_graphs()
    _interpret_in_place()
    torch.cuda._sleep = lambda cycles: None


def on_host(tensor):
    """The same memory, as a CPU tensor."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(same, *geometry)


def _replace_kernel(full_name):
    space, _, name = full_name.partition("::")
    base, _, overload = name.partition(".")
    if base in ONLY_BOOKKEEPING or not (space == "aten" or hasattr(ops, base)):
        return
    op = getattr(getattr(getattr(torch.ops, space), base), overload or "default")
    work = op if space == "aten" else partial(_call_by_names, getattr(ops, base), op._schema)
    if space not in _libraries:
        _libraries[space] = torch.library.Library(space, "IMPL")
    _libraries[space].impl(name, partial(_run, work), "CUDA", allow_override=True)


def _call_by_names(function, schema, *values, **named):
    """A stand-in for one of vLLM's ops names the arguments that it needs, as the schema does."""
    names = [argument.name for argument in schema.arguments]
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    return function(**defaults | dict(zip(names, values, strict=False)) | named)


def _run(work, *values, **named):
    originals = {}  # By the id of their twins on the host.

    def to_host(tensor):
        twin = on_host(tensor)
        originals[id(twin)] = tensor
        return twin

    def to_card(twin):
        if id(twin) not in originals:
            placed = torch.empty_like(twin, device="cuda")
            on_host(placed).copy_(twin)
            return placed
        return originals[id(twin)]

    if (out := named.get("out")) is not None and torch.is_tensor(out) and not out.numel():
        return _run_into_empty(work, values, named)
    values, named = tree_map_only(torch.Tensor, to_host, (values, named))
    if named.get("device") is not None:
        named["device"] = CPU
    if named.get("generator") is not None:
        named["generator"] = torch.Generator().manual_seed(named["generator"].initial_seed())
    call = partial(work, *values, **named)
    result = tree_map_only(torch.Tensor, to_card, call())
    if getattr(_capture, "calls", None) is not None:
        _capture.calls.append(partial(_repeat, call, tree_map_only(torch.Tensor, on_host, result)))
    return result


def _run_into_empty(work, values, named):
    """The op gives `out` its size, and a twin on the host cannot grow."""
    out = named.pop("out")
    result = _run(
        lambda *a, **k: work(*a, **k, out=torch.empty(0, dtype=out.dtype, device=CPU)),
        *values,
        **named,
    )
    return out.resize_(result.shape).copy_(result)


def _repeat(call, targets):
    for target, value in zip(tree_leaves(targets), tree_leaves(call()), strict=True):
        if torch.is_tensor(target):
            target.copy_(value)


def _record_graphs():
    graph_class = torch.cuda.CUDAGraph
    begin, end = graph_class.capture_begin, graph_class.capture_end

    def capture_begin(graph, *values, **named):
        begin(graph, *values, **named)
        _capture.calls = []

    def capture_end(graph):
        graph.calls, _capture.calls = _capture.calls, None
        end(graph)

    @torch.inference_mode()
    def replay(graph):
        for call in graph.calls:
            call()

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
    graph_class.replay = replay


def _interpret_in_place():
    """By itself the interpreter works on copies, where tables of addresses point to nothing."""
    from triton.language.extra import cuda
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import GridExecutor

    interpret, lock = GridExecutor.__call__, threading.Lock()

    def interpret_alone(executor, *values, **named):
        if callable(executor.grid):  # It must see tensors, which the interpreter makes pointers of.
            executor.grid = executor.grid(
                dict(zip(executor.arg_names, values, strict=False)) | named
            )
        with lock, np.errstate(all="ignore"):  # The interpreter patches Triton for all threads.
            interpret(executor, *values, **named)

    GridExecutor.__call__ = lambda executor, *values, **named: _run(
        partial(interpret_alone, executor), *values, **named
    )
    GridExecutor._init_args_hst = lambda executor, values, named: (values, named)
    GridExecutor._restore_args_dev = lambda *_: None
    Autotuner.prune_configs = lambda tuner, _: tuner.configs[:1]  # Times mean nothing here.
    # These two only let a kernel start before the one before it has ended.
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda **_: None
