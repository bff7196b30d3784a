"""vLLM's real engine core, scheduler, cache tensors and connector drivers, around the stand-in."""

import copy
import json
import pickle
from collections import Counter
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm import config as configs
from vllm.distributed import kv_events
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.v1.engine import core
from vllm.v1.executor.abstract import Executor

from tests.sim import versions
from tests.sim.device import FakeDevice, FakeRegistration, Speeds
from tests.sim.model import GARBAGE, VOCABULARY, Layer, WrongBytes, layer_caches
from tests.sim.slot_mapping import dcp_rows
from tests.sim.versions import MINOR, OLDER
from ucm.connector.layout.groups import Rank
from ucm.connector.scheduler.load.manager import LoadManager
from ucm.kernels.device import transfers_for
from ucm.store.protocol import Tier

MAX_TOKENS = 400


@dataclass
class Shape:
    """One engine's configuration."""

    kind: str = "full"
    backend: str = "FLASH_ATTN"
    layout: str = "LBNHC"
    block: int = 16
    split: int = 1  # Each of vLLM's blocks has this many of the kernel's.
    kv_heads: int = 2
    tp: int = 1
    pp: int = 1
    pcp: int = 1
    dcp: int = 1
    interleave: int = 1  # Tokens in a run, under decode context parallelism.
    hosts: int = 1
    first_host: int = 0  # The number of rank 0's host. The scheduler runs on host 0.
    runner: int = versions.RUNNERS[-1]
    asynchronous: bool = False
    drafts: str | None = None  # "ngram" or "eagle"
    prefix_caching: bool = True
    match_unit: int | None = None  # vLLM's prefix_match_unit, for a model with recurrent state.
    checkpoints: int = 0  # The state's kernel can keep a state within a step, at multiples of this.
    blocks: int = 120
    batch_tokens: int = 128
    max_tokens: int = MAX_TOKENS
    max_num_seqs: int = 12  # vLLM runs at most this many requests at once.
    connectors: tuple = ("ucm",)  # Several make a MultiConnector.
    role: str = "kv_both"
    recomputes: bool = False  # vLLM recomputes a failed load, and does not fail its request.
    events: bool = False
    early_loads: int = 0  # vLLM 0.35's max_num_inflight_kv_loads.
    prefill_slice: int = 0  # vLLM's long_prefill_token_threshold.
    speeds: Speeds = field(default_factory=Speeds)
    family: object = None  # Gives vLLM's own layers in place of `kind`; see tests/kinds.
    plugin: object = None  # Takes the place of vLLM's model runner; see tests/vendors.


@patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
def make_config(shape, folder, settings):
    model = folder / f"model-{shape.kv_heads}"
    model.mkdir(exist_ok=True)
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": shape.kv_heads}
    sizes["max_position_embeddings"] = max(shape.max_tokens, 2048)
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY}
    (model / "config.json").write_text(json.dumps(llama | sizes | {"torch_dtype": "float16"}))
    model_config = configs.ModelConfig(
        str(model),
        skip_tokenizer_init=True,
        max_model_len=shape.max_tokens,
        dtype="half",
        enforce_eager=True,
    )
    children = [
        {
            "kv_connector": "UCMConnector",
            "kv_connector_module_path": "ucm.connector",
            "kv_role": shape.role,
            "kv_connector_extra_config": settings | {"namespace": namespace},
        }
        for namespace in shape.connectors
    ]
    multi = {"kv_connector": "MultiConnector", "kv_role": shape.role}
    multi["kv_connector_extra_config"] = {"connectors": children}
    transfer = multi if len(children) > 1 else children and children[0]
    if shape.recomputes:
        transfer = transfer | {"kv_load_failure_policy": "recompute"}
    events = shape.events and configs.KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    speculative = shape.drafts and configs.SpeculativeConfig(
        method=shape.drafts,
        model=str(model) if shape.drafts == "eagle" else None,
        num_speculative_tokens=3,
        target_model_config=model_config,
        target_parallel_config=configs.ParallelConfig(),
    )
    limits = {"max_num_batched_tokens": shape.batch_tokens, "max_model_len": shape.max_tokens}
    limits |= {"max_num_seqs": shape.max_num_seqs, "enable_chunked_prefill": True}
    limits["long_prefill_token_threshold"] = shape.prefill_slice
    if shape.early_loads:
        limits["max_num_inflight_kv_loads"] = shape.early_loads
    if MINOR >= 22:
        limits["is_encoder_decoder"] = False
    elif not versions.SAMPLES_APART:
        name = "async_scheduler.AsyncScheduler" if shape.asynchronous else "scheduler.Scheduler"
        limits["scheduler_cls"] = f"vllm.v1.core.sched.{name}"
    # Only the V2 runner is left in 0.35, and that needs Triton.
    with patch("vllm.triton_utils.HAS_TRITON", True) if MINOR >= 35 else nullcontext():
        config = configs.VllmConfig(
            model_config=model_config,
            cache_config=configs.CacheConfig(
                block_size=shape.block,
                enable_prefix_caching=shape.prefix_caching,
                num_gpu_blocks_override=shape.blocks,
            ),
            scheduler_config=configs.SchedulerConfig(**limits),
            speculative_config=speculative or None,
            kv_events_config=events or None,
            kv_transfer_config=configs.KVTransferConfig(**transfer) if transfer else None,
        )
    if shape.plugin:
        shape.plugin.configure(config)
    # The CPU platform has turned off some of what GPU users run.
    config.scheduler_config.async_scheduling = shape.asynchronous
    config.scheduler_config.disable_hybrid_kv_cache_manager = MINOR < 22
    config.cache_config.kv_cache_layout = shape.layout
    config.cache_config.block_size = shape.block
    if "mamba" in shape.kind:
        config.cache_config.mamba_cache_mode = "align"
        config.cache_config.prefix_match_unit = shape.match_unit
    parallel = config.parallel_config
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size = shape.tp, shape.pp
    parallel.world_size = shape.tp * shape.pp * shape.pcp
    if shape.dcp > 1 or shape.pcp > 1:
        parallel.decode_context_parallel_size = shape.dcp
        parallel.prefill_context_parallel_size = shape.pcp
        parallel.cp_kv_cache_interleave_size = shape.interleave
    return config


def attention_layer(backend, module="vllm.stand_in"):
    kind = type("Backend", (), {"__module__": module, "get_name": staticmethod(lambda: backend)})
    return SimpleNamespace(get_attn_backend=lambda: kind)


def members(connector):
    """Return the connectors within a MultiConnector, or else the connector itself."""
    return getattr(connector, "_connectors", [connector] if connector else [])


class Worker:
    """One rank. The executor calls its methods by name, as vLLM calls a real worker's."""

    def __init__(self, engine, number):
        shape = engine.shape
        (stage, pcp), rank = divmod(number // shape.tp, shape.pcp), number % shape.tp
        host = shape.first_host + number * shape.hosts // (shape.tp * shape.pp * shape.pcp)
        dcp = (rank * shape.pcp + pcp) % shape.dcp
        self.engine = engine
        self.rank = rank
        self.place = Rank(rank, shape.tp, stage, pcp, dcp, f"host{host}/")
        layers = list(layer_caches(shape.kind, shape.block, shape.tp, shape.kv_heads).items())
        self.caches = dict(layers[stage * 4 // shape.pp : (stage + 1) * 4 // shape.pp])
        if shape.checkpoints:
            self.caches = {
                name: versions.with_checkpoints(cache, shape.checkpoints)
                for name, cache in self.caches.items()
            }
        if shape.family:
            self.caches = shape.family.caches(shape, stage)
        if shape.plugin:
            self.caches = {name: shape.plugin.declare(c) for name, c in self.caches.items()}
        self.model = torch.nn.Linear(1, 1, bias=False)
        self.reload_weights(0)
        self.connector = None
        self.links = []

    def call(self, function, args):
        """Call a function on this rank, as if it were the only rank in its process."""
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        with self.engine.world.on(self.place.host):
            return function(self, *args)

    @property
    def connectors(self):
        return members(self.connector)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def get_kv_cache_spec(self):
        return {name: cache.declared() for name, cache in self.caches.items()}

    get_kv_cache_layer_configs = get_kv_cache_spec

    def determine_available_memory(self):
        if MINOR < 11:  # It ignores num_gpu_blocks_override.
            return self.engine.shape.blocks * sum(
                c.spec.page_size_bytes for c in self.caches.values()
            )
        return 1 << 30

    def compile_or_warm_up_model(self):
        return SimpleNamespace(language_model=0, encoder=0)

    def reload_weights(self, version):
        self.model.weight.data.fill_(version)

    def sleep(self, level):
        if MINOR >= 35 and self.connector:
            self.connector.unregister_kv_caches()
        self.engine.device.asleep = True
        for layer in self.layers:
            layer.cache[:] = GARBAGE
        if level == 2:
            self.reload_weights(GARBAGE)

    def wake_up(self, tags):
        self.engine.device.asleep = False
        if MINOR >= 35 and self.connector:
            self.connector.restore_kv_caches()

    def shutdown(self):
        if self.connector:
            self.connector.shutdown()

    def initialize_from_config(self, kv_cache_configs):
        engine, shape = self.engine, self.engine.shape
        kv_cache_config = self.cache_config = kv_cache_configs[engine.workers.index(self)]
        if shape.connectors:
            self.connector = versions.worker_connector(engine.config, kv_cache_config)
        self.allocate()

    def allocate(self):
        engine, shape, kv_cache_config = self.engine, self.engine.shape, self.cache_config
        context = engine.config.compilation_config.static_forward_context
        for name, cache in self.caches.items():
            context[name] = cache.layer or attention_layer(shape.backend)
        with (
            patch("ucm.connector.connector.find_rank", lambda _: self.place),
            engine.world.on(self.place.host),
            patch("ucm.connector.worker.worker.transfers_for", self._connect),
        ):
            kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
            parts, self.hooks = (shape.plugin or versions).start_runner(self, kv_cache_config)
        self.layers = []
        for index, group in enumerate(kv_cache_config.kv_cache_groups):
            block = (group if MINOR >= 35 else group.kv_cache_spec).block_size
            for name in group.layer_names:
                cache = self.caches[name]
                heads = 1 if cache.latent else shape.kv_heads
                if cache.state:
                    heads = shape.tp
                # vLLM's own hits can hold a draft's KV for another next token. That is harmless,
                # but only without them can the stand-in insist.
                is_draft = shape.drafts == "eagle" and ".3." in name and not shape.prefix_caching
                place = (kv_cache_config.num_blocks, self.rank * heads // shape.tp, is_draft)
                for number, part in enumerate(parts[name]):
                    layer = Layer(f"{name} {number}", cache, index, block, part, *place)
                    if shape.dcp > 1 and cache.spec.dcp_sharded:
                        layer.spread(dcp_rows(shape.dcp, shape.interleave, block, self.place.dcp))
                    self.layers.append(layer)

    def _connect(self, device):
        self.links.append(self.engine.device.connect(transfers_for(device)))
        return self.links[-1]

    def step(self, output, work, result):
        """A context for the forward pass. vLLM's runners copy blocks before they enter it."""
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        for copied in getattr(output, "kv_cache_block_copies", None) or ():
            for layer in self.layers:
                layer.copy_block(*copied)
        for _, table, start, _, end, _ in work:
            for layer in self.layers:
                layer.copy_state(table, start, end)
        return self.hooks(output, result) if self.connector else nullcontext()


class Unstructured:
    """Stands in for vLLM's manager of structured outputs."""

    def __init__(self, config):
        self.grammar_bitmask = self.should_advance = self.clear_backend = lambda *_: None


class InFlight(Future):
    """Looks unfinished until it is waited for, so that the engine schedules ahead."""

    def __init__(self, wait):
        super().__init__()
        self._wait = wait

    def done(self):
        return False

    def result(self, timeout=None):
        if not super().done():
            self.set_result(self._wait())
        return super().result()


class Engine:
    """One vLLM engine of a given `Shape`, with all its ranks in this process."""

    def __init__(self, world, shape, folder, settings, counts, device=None):
        self.world = world
        self.shape = shape
        self.device = device or FakeDevice(world, shape.speeds)
        self.config = make_config(shape, folder, settings)
        self.sequences = {}
        self.has_failed_loads = False  # Then wrong bytes give wrong tokens, which vLLM must drop.
        self.has_failed_saves = False
        self.lenient = False  # This is set while vLLM itself mixes old and new weights' KV.
        self.counts = counts
        self.exported = Counter()  # What vLLM has taken for its /metrics, by series.
        self.gauges = {}
        self._last_batch = []
        self.workers = [Worker(self, number) for number in range(shape.pp * shape.pcp * shape.tp)]
        engine = self

        class SimulatedExecutor(Executor):
            def _init_executor(self):
                pass

            def check_health(self):
                pass

            def collective_rpc(self, method, timeout=None, args=(), kwargs=None, **_):
                if callable(method):
                    return [worker.call(method, args) for worker in engine.workers]
                calls = [getattr(worker, method, None) for worker in engine.workers]
                return [call(*args, **kwargs or {}) if call else None for call in calls]

            def execute_model(self, output, non_block=False):
                self.result = engine.execute(output, getattr(self, "kv_output_aggregator", None))
                if not versions.SAMPLES_APART:
                    return self.result if self.max_concurrent_batches > 1 else self.result.result()
                sampling_is_next = MINOR < 22 and output.total_num_scheduled_tokens
                return InFlight(lambda: None) if sampling_is_next else self.result

            def sample_tokens(self, grammar, non_block=False):
                return self.result if non_block else self.result.result()

            def take_draft_token_ids(self):
                from vllm.v1.outputs import DraftTokenIds

                return DraftTokenIds(engine._last_batch, [[1, 2, 3] for _ in engine._last_batch])

            if OLDER:
                max_concurrent_batches = max(shape.pp, 1 + shape.asynchronous)

                def shutdown(self):
                    if MINOR > 9:
                        self.collective_rpc("shutdown")

                def __del__(self):
                    pass

        self.core = core.EngineCore(self.config, SimulatedExecutor, True)
        self.scheduler = self.core.scheduler
        self.events = []
        self.scheduler.kv_event_publisher.publish = lambda batch: self.events.extend(batch.events)

    @staticmethod
    def patches(current):
        """Return a context in which vLLM can run here. `current` returns the running engine."""

        def start_load(loads, *args, start=LoadManager.start):
            loaded = start(loads, *args)
            for tier, tokens in loaded.items():
                current().counts[["host", "disk", "p2p", "remote"][tier - Tier.MEMORY]] += tokens
            return loaded

        stack = ExitStack()
        for name in ("freeze_gc_heap", "cleanup_dist_env_and_memory", "enable_envs_cache"):
            stack.enter_context(patch.object(core, name, create=True))  # Slow, or irreversible.
        if MINOR == 11:  # 0.11.0 cannot make its own null publisher.
            null = kv_events.NullEventPublisher
            stack.enter_context(
                patch.object(kv_events.EventPublisherFactory, "create", lambda *_: null())
            )
        if MINOR < 11:  # Its structured outputs want a tokenizer.
            stack.enter_context(patch.object(core, "StructuredOutputManager", Unstructured))
        if OLDER:  # It has no metric of a hit's tier.
            stack.enter_context(patch.object(LoadManager, "start", start_load))
        stack.enter_context(patch("ucm.connector.compat.runs_on_cpu", lambda: False))
        stack.enter_context(patch("ucm.connector.worker.worker.Registration", FakeRegistration))
        stack.enter_context(patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", None))
        return stack

    @property
    def connectors(self):
        return members(self.scheduler.connector)

    def step(self):
        queued = self.core.batch_queue is not None
        outputs, executed = self.core.step_with_batch_queue() if queued else self.core.step()
        if MINOR > 9:
            self.core.post_step(executed)
        self.world.run_for(0.0002 if executed else 0.002)  # The host's own time.
        for batch in () if OLDER else (outputs or {}).values():
            if (stats := batch.scheduler_stats) and stats.kv_connector_stats:
                self.exported.update(stats.kv_connector_stats.get("counts"))
                self.gauges |= stats.kv_connector_stats.get("levels", {})
            if stats and (hits := stats.connector_prefix_cache_stats):
                for source, tokens in hits.hits_by_source.items():
                    self.counts[source.value.replace("external_unspecified", "remote")] += tokens
        return [output for batch in (outputs or {}).values() for output in batch.outputs]

    def has_work(self):
        return self.scheduler.has_requests() or self.in_flight()

    def in_flight(self):
        return bool(getattr(self.core.batch_queue, "queue", self.core.batch_queue))

    def submit(self, name, prompt, sampling, **others):
        self.scheduler.add_request(
            versions.new_request(self.core, name, prompt, sampling, **others)
        )

    def reset(self, running=False, connector=False):
        """Reset vLLM's prefix cache, and return whether it is now empty."""
        return self.scheduler.reset_prefix_cache(*(running, connector) if MINOR >= 22 else ())

    def execute(self, output, aggregator):
        """Run a step's forward pass on every rank. Its result comes when the device ends it."""
        admitted, counts = versions.admitted(output), output.num_scheduled_tokens.items()
        work = [self._prepare(output, name, count, name in admitted) for name, count in counts]
        ids = list(output.num_scheduled_tokens)
        at_end = []
        sampled = [tokens for *_, tokens in work]
        self._last_batch = [name for name, tokens in zip(ids, sampled, strict=True) if tokens]
        result = versions.runner_output(ids, sampled, self.shape.drafts and [1, 2, 3])
        results = [copy.copy(result) for _ in self.workers]
        plan = pickle.dumps(output.kv_connector_metadata)
        for worker, own in zip(self.workers, results, strict=True):
            output.kv_connector_metadata = pickle.loads(plan)
            weights = int(worker.model.weight.item()) * 1_000_003
            with self.world.on(worker.place.host), worker.step(output, work, own) as take_results:
                if take_results:
                    at_end.append(take_results)
                for name, (sequence, table, start, accepted, end, _) in zip(ids, work, strict=True):
                    for layer in worker.layers:
                        if not layer.forward(sequence, table, start, accepted, end, weights):
                            if not (self.lenient or self.has_failed_loads):
                                raise WrongBytes(f"{name} at token {start}, group {layer.group}")
                            sequence.tainted = True
                            sequence.misled |= not self.lenient
                    for group, block, at in versions.checkpoints(self, output, name, start):
                        for layer in worker.layers:
                            if layer.group == group:
                                layer.keep_state(sequence, block, at, weights)
        for sequence, *_, tokens in work:
            if sequence.misled:
                tokens[:] = [(token + 1) % VOCABULARY for token in tokens]
        ends_at = self.device.launch(output.total_num_scheduled_tokens, len(ids))

        def wait():
            self.device.wait(ends_at)
            for take_results in at_end:
                take_results()
            return (
                aggregator.aggregate(results)
                if aggregator
                else results[-self.shape.tp * self.shape.pcp]
            )

        return InFlight(wait)

    def _prepare(self, output, name, count, admitted):
        sequence, request = self.sequences[name], self.scheduler.requests[name]
        if admitted:
            self.counts["preemptions"] += sequence.prefill > 0
            sequence.computed = request.num_computed_tokens - count
            replay = getattr(self.scheduler, "prefix_replay_tokens", 0) if sequence.computed else 0
            sequence.hit, sequence.replay_start = sequence.computed + replay, sequence.computed
            self.counts["skipped"] += sequence.hit
            sequence.prefill, sequence.tainted, sequence.misled = request.num_tokens, False, False
            sequence.first_step = sequence.first_step or self.device.steps + 1
        start, end = sequence.computed, sequence.computed + count
        drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
        accepted = end - self.world.random.randint(0, drafts)
        tokens = sequence.tokens[end - drafts : accepted + 1].tolist()
        sequence.computed = accepted
        self.counts["rows_checked"] += start
        table = self.scheduler.kv_cache_manager.get_block_ids(name)
        return sequence, table, start, accepted, end, tokens if end >= sequence.prefill else []
