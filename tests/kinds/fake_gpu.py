"""Has vLLM build a family's model for a fake H100, without weights, and notes what its layers ask
of the KV cache. No kernel runs. The fakes cannot be undone, so this has a process of its own."""

import importlib.machinery
import importlib.metadata
import json
import os
import pickle
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch

from tests.kinds.families import FAMILIES, SMALL, SPLITS, Built

UCM = {
    "kv_connector": "UCMConnector",
    "kv_connector_module_path": "ucm.connector",
    "kv_role": "kv_both",
}

# These modules are compiled for a GPU, or are not installed beside the CPU engine.
ABSENT = (
    "cuda",
    "cutlass",
    "quack",
    "torchvision",
    "vllm._C",
    "vllm._flash",
    "vllm.model_executor.kernels.linear.cute_dsl.",
    "vllm.vllm_flash_attn._",
)

# These functions would need the device too. Each is replaced by one that returns the given value.
ANSWERS = {
    "torch.cuda.current_device": 0,
    "torch.accelerator.current_device_index": 0,
    "torch.accelerator.empty_cache": None,
    "torch.accelerator.synchronize": None,
    "vllm.model_executor.layers.sparse_attn_indexer.has_deep_gemm": True,
    "vllm.models.deepseek_v41.nvidia.ops.mhc.ampere_mhc_max_tokens": 0,
    "vllm.models.glm5next.nvidia.sparse_indexer.has_deep_gemm": True,
    "vllm.models.hy_v4_flash.nvidia.compressed_indexer.has_deep_gemm": True,
    "vllm.models.step5.nvidia.sparse_attention._shared_adapter": MagicMock(),
    "vllm.platforms.cuda.CudaPlatform.device_count": 8,
}


class FakeModules:
    def find_spec(self, name, path, target=None):
        if name.startswith(ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


class OnMeta(torch.overrides.TorchFunctionMode):
    """Makes tensors without memory, also where a layer asks for the GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        device = (kwargs or {}).get("device")
        on_gpu = device == 0 or "cuda" in str(device)
        return function(*args, **(kwargs or {}) | ({"device": "meta"} if on_gpu else {}))


def install_fakes():
    # These must find what is really missing.
    import transformers  # noqa: F401
    import tvm_ffi  # noqa: F401

    sys.meta_path.insert(0, FakeModules())
    torch.ops._C, torch.library.register_fake = MagicMock(), MagicMock()
    torch.ops._flashkda_C = MagicMock(get_workspace_size=lambda *_: 1)
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100"
    properties = MagicMock(total_memory=80 << 30, multi_processor_count=132, major=9, minor=0)
    torch.cuda.get_device_properties = lambda *_: properties
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Then vLLM takes Triton without a driver.
    version = importlib.metadata.version("vllm").removesuffix("+cpu")
    with patch("importlib.metadata.version", lambda _: version):
        from vllm import platforms

        platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.CudaPlatform"
        platforms._current_platform = None
        import vllm.triton_utils  # noqa: F401
    del os.environ["CUDA_VISIBLE_DEVICES"]
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    from vllm.v1.worker.workspace import init_workspace_manager

    for target, answer in ANSWERS.items():
        patch(target, return_value=answer).start()
    init_workspace_manager(torch.device("meta"))


def take_place(tp, pp, stage):
    """Act as the first rank of a pipeline stage."""
    from vllm.distributed import parallel_state

    for name in ("WORLD", "TP", "PP", "DP", "EP", "ETP", "DCP", "PCP"):
        size, rank = {"PP": (pp, stage), "TP": (tp, 0), "EP": (tp, 0)}.get(name, (1, 0))
        group = MagicMock(world_size=size, rank=rank, rank_in_group=rank, is_first_rank=not rank)
        group.is_last_rank = rank == size - 1
        group.device_group.size.return_value, group.device_group.rank.return_value = size, rank
        setattr(parallel_state, f"_{name}", group)


def save_config(family, folder):
    folder.mkdir(parents=True, exist_ok=True)
    names = {"architectures": [family.architecture], "model_type": family.model_type}
    (folder / "config.json").write_text(json.dumps(SMALL | names | family.config))
    return str(folder)


def configure(family, folder, tp, pp, connector):
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs

    arguments = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp} | family.arguments
    if family.draft:
        draft = {"model": save_config(family.draft, folder / "draft"), "num_speculative_tokens": 3}
        arguments["speculative_config"] = draft | family.draft.arguments
    return EngineArgs(
        save_config(family, folder / "model"),
        skip_tokenizer_init=True,
        enforce_eager=True,
        enable_prefix_caching=True,
        language_model_only=True,
        attention_config={"sparse_mla_shard_q": False},  # It shares memory between real ranks.
        kv_transfer_config=KVTransferConfig(**UCM) if connector else None,
        **arguments,
    ).create_engine_config()


def build_stage(config):
    """Return what each layer declares, and the layouts that the backends can take."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
    from vllm.v1.worker.worker_base import WorkerBase

    layers = config.compilation_config.static_forward_context
    with set_current_vllm_config(config):
        with torch.device("meta"), OnMeta(), set_default_torch_dtype(torch.bfloat16):
            initialize_model(config)
            if speculative := config.speculative_config:
                targets = set(layers)
                initialize_model(config, model_config=speculative.draft_model_config)
                for name in set(layers) - targets:
                    layers[name].is_draft_layer = True
        current_platform.update_block_size_for_backend(config)
        layouts = WorkerBase.get_supported_kv_cache_layouts(MagicMock(vllm_config=config))
        return get_kv_cache_layer_configs(config), layouts


def build(family, folder, tp, pp, connector=True):
    from vllm.config import KVTransferConfig
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout

    from ucm.connector import compat

    stages, supported, backends = [], [], {}
    for stage in range(pp):
        take_place(tp, pp, stage)
        declared, layouts = build_stage(config := configure(family, folder, tp, pp, connector))
        stages.append(declared)
        supported.append(layouts)
        backends |= {name: compat.backend_of(config, name).name for name in declared}
    layout = resolve_kv_cache_layout(config, supported, [c for s in stages for c in s.values()])
    config.cache_config.kv_cache_layout = layout.name
    config.kv_transfer_config = KVTransferConfig(**UCM)
    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    return Built(pickle.dumps(config), stages, backends)


def try_to_build(family, folder, tp, pp):
    """If vLLM refuses UCM, build the model without a connector, and keep vLLM's reason."""
    try:
        return build(family, folder, tp, pp)
    except (ValueError, NotImplementedError) as error:
        return build(family, folder, tp, pp, connector=False)._replace(refusal=str(error))


if __name__ == "__main__":
    install_fakes()
    folder = Path(sys.argv[1])
    built = {(n, *s): try_to_build(FAMILIES[n], folder / n, *s) for n in FAMILIES for s in SPLITS}
    (folder / "built.pickle").write_bytes(pickle.dumps(built))
