"""What the simulator does differently around each version of vLLM."""

from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

_, MINOR, PATCH = map(int, vllm.__version__.split("+")[0].split(".")[:3])
SAMPLES_APART = (MINOR, PATCH) >= (11, 1)  # vLLM samples apart from the forward pass.
OLDER = MINOR < 32
RUNNERS = [1] if MINOR < 35 else []  # The model runners that this version has.
if MINOR >= 22:
    RUNNERS += [2]
KINDS = ["full", "mla"]
if MINOR >= 22:
    KINDS += ["window", "only window", "two block sizes", "chunked"]
if MINOR >= 32:
    KINDS += ["sparse mla", "mamba"]
# These kinds have a group that vLLM does not cache, or not whole.
PARTIAL_KINDS = ["ring", "replay"] if MINOR >= 32 else []
if MINOR >= 35:
    PARTIAL_KINDS += ["draft window"]


def build(kind, **values):
    """Make a dataclass from those of the values for which this version's class has a field."""
    names = {field.name for field in fields(kind)}
    return kind(**{name: value for name, value in values.items() if name in names})


class Cache(NamedTuple):
    """Describes one layer's cache for the stand-in model."""

    spec: object
    window: int = 0
    chunk: int = 0
    latent: bool = False
    state: bool = False
    ring: int = 0  # It holds the tokens since the last multiple of this.
    replayed: bool = False  # A window that vLLM rebuilds after a hit.
    draft: bool = False  # A window that is read only before the request's last token.
    config: object = None  # What the layer declares to vLLM 0.35, unless the above says it.
    layer: object = None  # vLLM's own layer, which names its backend.

    def declared(self):
        """Return the cache as a worker tells the engine core of it."""
        if MINOR < 35:
            return self.spec
        if self.config:
            return self.config
        if self.state:
            return managers.MambaManager.layer_config(self.spec, enable_prefix_caching=True)
        if self.window:
            return managers.SlidingWindowManager.layer_config(self.spec, sliding_window=self.window)
        if self.chunk:
            manager = managers.ChunkedLocalAttentionManager
            return manager.layer_config(self.spec, attention_chunk_size=self.chunk)
        return managers.FullAttentionManager.layer_config(self.spec)


def attention(block, heads, words=1, window=0, chunk=0, latent=False, **others):
    """A row is `words` int64s: in older versions one of K and one of V, in later ones of both."""
    name = "FullAttention"
    if window:
        name = "SlidingWindow"
    elif chunk:
        name = "ChunkedLocalAttention"
    plain = getattr(specs, "FullAttentionSpec", specs.AttentionSpec)
    spec = build(
        getattr(specs, "MLAAttentionSpec" if latent else f"{name}Spec", plain),
        block_size=block,
        num_kv_heads=1 if latent else heads,
        head_size=words * (4 if latent or OLDER else 2),
        dtype=torch.half,
        use_mla=latent,
        max_tp_shards=1 if latent else None,
        sliding_window=window or None,
        attention_chunk_size=chunk or None,
        **others,
    )
    return Cache(spec, window, chunk, latent)


def recurrent(block, page_bytes):
    sizes = {"block_size": block, "shapes": ((4,),), "page_size_padded": page_bytes}
    spec = build(specs.MambaSpec, dtypes=(torch.float,), mamba_cache_mode="align", **sizes)
    return Cache(spec, state=True)


def with_checkpoints(cache, alignment):
    """Let a state be kept within a step too, as Mamba-2 and KDA declare theirs."""
    if not cache.state:
        return cache
    params = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": alignment}
    if MINOR < 35:
        return cache._replace(spec=replace(cache.spec, **params))
    config = _declare("Mamba", cache.spec, enable_prefix_caching=True, **params)
    return cache._replace(config=config)


def checkpoints(engine, output, name, start):
    """Yield the group, the block and the tokens of each state that a request's step must keep."""
    if not engine.shape.checkpoints and not engine.shape.family:
        return
    if MINOR >= 36:
        for group, by_request in (output.mamba_prefill_checkpoints or {}).items():
            if name in by_request:
                offset, block = by_request[name]
                yield group, block, start + offset
        return
    singles = engine.scheduler.kv_cache_manager.coordinator.single_type_managers
    for group, manager in enumerate(singles):
        if name in getattr(manager, "_checkpoints", ()):
            tokens, column = manager._checkpoints[name]
            yield group, manager.req_to_blocks[name][column].block_id, tokens


def ring(block, ratio):
    """Return a ring buffer that has the name and the page of a block, as Step5's does."""
    spec = attention(block, 1, latent=True).spec
    if MINOR >= 35:
        return Cache(spec, latent=True, ring=ratio, config=_declare("CircularBuffer", spec))
    spec = build(specs.CircularBufferSpec, **vars(spec))
    return Cache(spec, latent=True, ring=ratio)


def replayed_window(block, window):
    spec = attention(block, 1, latent=True).spec
    config = None
    if MINOR >= 35:
        config = _declare("SlidingWindow", spec, sliding_window=window, bounded_replay=True)
    else:
        values = vars(spec) | {"sliding_window": window, "bounded_replay": True}
        spec = build(specs.SlidingWindowMLASpec, **values)
    return Cache(spec, window, latent=True, replayed=True, config=config)


def draft_window(block, heads, window):
    spec = attention(block, heads).spec
    drafts = {"num_speculative_tokens": 3, "max_in_flight_steps": 2, "num_lookahead_tokens": 4}
    config = _declare("DFlashSlidingWindow", spec, sliding_window=window, **drafts)
    return Cache(spec, window, draft=True, config=config)


def _declare(manager, spec, **params):
    return getattr(managers, f"{manager}Manager").layer_config(spec, **params)


def allocate(cache_config, caches, shape):
    """Return, by layer, what the runner registers, and its views as [block, head, row, value]."""
    if not OLDER:
        from vllm.v1.kv_cache_layout import KVCacheLayout
        from vllm.v1.worker.utils import allocate_kv_cache

        groups = [g if MINOR >= 35 else g.kv_cache_spec for g in cache_config.kv_cache_groups]
        sizes = [group.block_size // shape.split for group in groups]
        tensors = allocate_kv_cache(cache_config, "cpu", KVCacheLayout[shape.layout], sizes)
        return {name: (tensor, [tensor]) for name, tensor in tensors.items()}
    allocated = {}
    for tensor in cache_config.kv_cache_tensors:
        raw = torch.zeros(tensor.size // 2, dtype=torch.half)
        for name in tensor.shared_by:
            allocated[name] = _older_view(raw, caches[name], shape)
    return allocated


def _older_view(raw, cache, shape):
    spec = cache.spec
    rows, heads, width = spec.block_size // shape.split, spec.num_kv_heads, spec.head_size
    if cache.latent:
        whole = raw.view(-1, rows, width)
        return whole, [whole.unsqueeze(1)]
    if shape.backend == "CPU_ATTN":
        whole = raw.view(2, -1, heads, rows, width)
        return whole, list(whole)
    if shape.backend == "FLASH_ATTN":
        whole = raw.view(2, -1, rows, heads, width)
        return whole, list(whole.transpose(2, 3))
    whole = raw.view(-1, 2, rows, heads, width)
    return whole, list(whole.transpose(2, 3).unbind(1))


def new_request(core, name, prompt, sampling, **others):
    if MINOR < 11:
        return Request(name, prompt, None, None, None, sampling, None, **others)
    unused = [None] * (2 if MINOR < 22 else 1)
    return Request(
        name, prompt, sampling, *unused, block_hasher=core.request_block_hasher, **others
    )


def admitted(output):
    """Return the requests that begin or resume in this step."""
    cached = output.scheduled_cached_reqs
    if isinstance(cached, list):
        resumed = [each.req_id for each in cached if each.resumed_from_preemption]
    elif (MINOR, PATCH) == (11, 0):
        resumed = compress(cached.req_ids, cached.resumed_from_preemption)
    else:
        resumed = getattr(cached, "resumed_req_ids", ())
    return {*resumed, *(new.req_id for new in output.scheduled_new_reqs)}


def runner_output(ids, sampled, drafts):
    arrays = (MINOR, PATCH) == (11, 1)
    return build(
        ModelRunnerOutput,
        req_ids=ids,
        req_id_to_index={name: index for index, name in enumerate(ids)},
        sampled_token_ids=[np.array(each, int) for each in sampled] if arrays else sampled,
        spec_token_ids=drafts and [drafts if each else [] for each in sampled],
        logprobs=None,
        prompt_logprobs_dict={},
        pooler_output=None,
    )


def worker_connector(config, kv_cache_config):
    if MINOR < 11:
        return KVConnectorFactory.create_connector_v1(config, KVConnectorRole.WORKER)
    given = [kv_cache_config] if (MINOR, PATCH) >= (11, 1) else []
    return KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, *given)


def start_runner(worker, kv_cache_config):
    """Returns each layer's parts, and the hooks."""
    engine = worker.engine
    allocated = allocate(kv_cache_config, worker.caches, engine.shape)
    tensors = {name: tensor for name, (tensor, _) in allocated.items()}
    parts = {name: parts for name, (_, parts) in allocated.items()}
    runner, connector = engine.shape.runner, worker.connector
    return parts, connector and runner_hooks(
        engine.config, connector, runner, tensors, kv_cache_config
    )


def runner_hooks(config, connector, runner, tensors, cache_config=None):
    """Registers the caches. Returns a context manager that calls the connector around a forward
    pass, through the model runner's own code."""

    def first(output, result):
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        with set_forward_context(None, config):
            GPUModelRunner.maybe_setup_kv_connector(output)
            yield
            GPUModelRunner.maybe_wait_for_kv_save()
            finished = GPUModelRunner.get_finished_kv_transfers(output)
        result.finished_sending, result.finished_recving = finished
        connector.clear_connector_metadata()

    def mixin(output, result):
        from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin

        if MINOR >= 22:
            connector.handle_preemptions(output.kv_connector_metadata)
        with (
            set_forward_context(None, config),
            KVConnectorModelRunnerMixin.maybe_get_kv_connector_output(output) as connector_output,
        ):
            yield
        result.kv_connector_output = connector_output

    def second(output, result):
        if MINOR >= 36:
            driver.handle_preemptions(output)
        if MINOR >= 35 and not output.total_num_scheduled_tokens:
            yield
            result.kv_connector_output = driver.no_forward(output).kv_connector_output
            return
        driver.pre_forward(output)
        # With polling, vLLM adds the results to the output when the device has ended the step.
        taker = []
        yield lambda: taker and taker[0](result)
        if not OLDER:
            driver.finish_forward()
        if MINOR >= 35 and (take := driver.transfer_results_taker()):
            taker.append(take)
        result.kv_connector_output = driver.post_forward(output.finished_req_ids)

    if runner == 1:
        connector.register_kv_caches(tensors)
        return contextmanager(first if MINOR < 11 else mixin)
    from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

    arguments = (cache_config, tensors, None) if MINOR >= 36 else (tensors,)
    driver = ActiveKVConnector(config, *arguments)
    return contextmanager(second)
