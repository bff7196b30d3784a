"""vllm-ascend's own cache allocation, hooks and scheduler, as the simulator's model runner."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.forward_context import set_forward_context

from tests.sim import versions
from tests.sim.versions import MINOR, PATCH

# The release of vllm-ascend for each version of vLLM.
RELEASE = {(9, 1): "0.9.1", (11, 0): "0.11.0", (35, 0): "0.35.0rc1"}.get((MINOR, PATCH))


class Ascend:
    def __init__(self, own_scheduler=False, sparse=False):
        self.own_scheduler, self.sparse = own_scheduler, sparse

    def configure(self, config):
        config.model_config.hf_text_config.qk_rope_head_dim = 64
        if self.own_scheduler:
            from vllm_ascend.core.schedule_config import AscendSchedulerConfig

            make = AscendSchedulerConfig.initialize_from_config
            config.scheduler_config = make(config.scheduler_config, SimpleNamespace())

    def start_runner(self, worker, kv_cache_config):
        config = worker.engine.config
        latent = next(iter(worker.caches.values())).latent
        start = self._second_runner if MINOR >= 35 else self._first_runner
        tensors, hooks = start(worker, config, kv_cache_config, latent)
        assert {len(parts) for parts in tensors.values()} == {2 + self.sparse}
        parts = {name: [t.transpose(1, 2) for t in each] for name, each in tensors.items()}
        return parts, hooks

    def _first_runner(self, worker, config, kv_cache_config, latent):
        from vllm_ascend.attention.attention_v1 import AscendAttentionBackend
        from vllm_ascend.attention.mla_v1 import AscendMLABackend
        from vllm_ascend.worker import model_runner_v1

        backend = AscendMLABackend if latent else AscendAttentionBackend
        layers = {name: SimpleNamespace(get_attn_backend=lambda: backend) for name in worker.caches}
        config.compilation_config.static_forward_context.update(layers)
        model = SimpleNamespace(
            is_deepseek_mla=latent,
            hf_text_config=config.model_config.hf_text_config,
            max_model_len=400,
            get_vocab_size=lambda: 500,
        )
        groups = [
            [SimpleNamespace(backend=backend, **vars(group))]
            for group in kv_cache_config.kv_cache_groups
        ]
        # Its constructor needs the device, so this has only what the methods below read.
        runner = object.__new__(model_runner_v1.NPUModelRunner)
        vars(runner).update(
            vars(config),
            vllm_config=config,
            model_config=model,
            device=torch.device("cpu"),
            attn_backend=backend,
            attn_groups=groups,
            use_sparse=self.sparse,
            kv_caches=[],
            runner_only_attn_layers=set(),
            max_num_reqs=1,
            max_num_tokens=1,
        )
        for name in ("initialize_attn_backend", "may_reinitialize_input_batch"):
            setattr(runner, name, lambda _: None)
        runner.may_add_encoder_only_layers_to_kv_cache_config = lambda: None
        with patch.object(model_runner_v1, "InputBatch"):
            runner.initialize_kv_cache(kv_cache_config)  # It registers them.

        @contextmanager
        def hooks(output, result):
            with set_forward_context(None, config):
                runner.maybe_setup_kv_connector(output)
                yield
            runner.maybe_wait_for_kv_save()
            assert runner.get_finished_kv_transfer(output) == (None, None)
            worker.connector.clear_connector_metadata()

        return dict(zip(worker.caches, runner.kv_caches, strict=True)), hooks

    def _second_runner(self, worker, config, kv_cache_config, latent):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.attention import Attention, MLAAttention
        from vllm.v1.kv_cache_layout import KVCacheLayout
        from vllm_ascend.ascend_config import init_ascend_config
        from vllm_ascend.attention.attention_v1 import AscendAttentionBackend
        from vllm_ascend.attention.mla_v1 import AscendMLABackend
        from vllm_ascend.worker.v2.attn_utils import allocate_kv_cache_main

        for name in worker.caches:
            layer = object.__new__(MLAAttention if latent else Attention)
            torch.nn.Module.__init__(layer)
            layer.attn_backend = AscendMLABackend if latent else AscendAttentionBackend
            layer.kv_lora_rank, layer.qk_rope_head_dim = 512, 64
            layer.impl = SimpleNamespace(use_flashmla=False)
            layer.kv_sharing_target_layer_name = None
            config.compilation_config.static_forward_context[name] = layer
        sizes = [group.block_size for group in kv_cache_config.kv_cache_groups]
        with set_current_vllm_config(config):
            init_ascend_config(config)
            layout = KVCacheLayout[worker.engine.shape.layout]
            tensors = allocate_kv_cache_main(kv_cache_config, torch.device("cpu"), layout, sizes)
        return tensors, versions.runner_hooks(config, worker.connector, 2, tensors)

    def declare(self, cache):
        """Its K and V are apart in every version, and in 0.35 its MLA has a spec of its own."""
        spec = cache.spec
        if MINOR < 35:
            return cache
        sizes = {"block_size": spec.block_size, "num_kv_heads": spec.num_kv_heads}
        if not cache.latent:
            return cache._replace(spec=type(spec)(head_size=4, dtype=spec.dtype, **sizes))
        from vllm_ascend.core.kv_cache_interface import AscendMLAAttentionSpec

        return cache._replace(spec=AscendMLAAttentionSpec(head_size=576, dtype=spec.dtype, **sizes))
