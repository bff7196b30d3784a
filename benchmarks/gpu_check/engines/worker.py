"""vLLM's GPU worker, with random weights under which the answer depends on the KV cache.

vLLM's own dummy weights are so small that a cache of zeros gives the same answer.
"""

from typing import Any

import torch
from vllm.v1.worker import gpu_worker

from benchmarks.gpu_check.bundle import older_torch

older_torch.complete()


class Worker(gpu_worker.Worker):
    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        for number, weights in enumerate(self.get_model().parameters()):
            if weights.dim() == 1:
                torch.nn.init.ones_(weights)
                continue
            # At this size, a layer's outputs are as large as its inputs.
            deviation = weights.shape[-1] ** -0.5
            generator = torch.Generator(weights.device).manual_seed(number)
            torch.nn.init.normal_(weights, std=deviation, generator=generator)
