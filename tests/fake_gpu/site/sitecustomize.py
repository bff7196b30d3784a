"""Python imports this at its start. It makes the fake card compute, in any process that uses it."""

import importlib.util
import os
import sys


class AfterImport:
    """A finder that calls a function once a module has been imported."""

    def __init__(self, name, function):
        self._name, self._function, self._is_searching = name, function, False

    def find_spec(self, name, path, target=None):
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        spec = importlib.util.find_spec(name)
        self._is_searching = False
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), self._function(module))
        return spec


def compute_once_cuda_is_used(torch):
    def install():
        from tests.fake_gpu import computing

        computing.install()

    torch.cuda._lazy_call(install)


def open_the_card_as_cudart(module):
    """vLLM opens CUDA's runtime by its path, which a preloaded library does not catch."""
    module.find_loaded_library = lambda name: os.environ["LD_PRELOAD"]


def filter_logits_with_torch(module):
    """The filter in Triton asks its compiled kernel for its size, and the interpreter has none."""
    module.HAS_TRITON = False


sys.meta_path[:0] = [
    AfterImport("vllm.v1.sample.ops.topk_topp_sampler", filter_logits_with_torch),
    AfterImport("torch", compute_once_cuda_is_used),
    AfterImport("vllm.distributed.device_communicators.cuda_wrapper", open_the_card_as_cudart),
]
