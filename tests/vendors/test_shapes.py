"""Stand-ins for plugins that have no package, with the shapes and the order of calls that their
source has: vLLM-metax 0.11.2 and vllm-gaudi of August 2026."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from vllm.v1 import outputs

from tests.sim import versions
from tests.sim.engine import Shape, attention_layer
from tests.sim.versions import MINOR, OLDER
from ucm.connector import compat
from ucm.kernels import device
from ucm.kernels.kernel import TorchKernel


class Plugin:
    def configure(self, config):
        pass

    def declare(self, cache):
        if cache.latent or OLDER:
            return cache
        sizes = {name: getattr(cache.spec, name) for name in ("block_size", "num_kv_heads")}
        return cache._replace(spec=type(cache.spec)(head_size=4, dtype=torch.half, **sizes))


class MetaX(Plugin):
    """It has vLLM's model runner and shapes, and backends of its own under vLLM's names."""

    def start_runner(self, worker, kv_cache_config):
        layer = attention_layer(worker.engine.shape.backend, "vllm_metax.v1.attention")
        context = worker.engine.config.compilation_config.static_forward_context
        context.update(dict.fromkeys(worker.caches, layer))
        return versions.start_runner(worker, kv_cache_config)

    def declare(self, cache):
        return cache


class Gaudi(Plugin):
    """K and V are apart, as [block, token, head, value], and a pad block follows them. They are
    freed in a sleep, and new ones are registered after it. In a step that computes, its runner asks
    a connector only for `get_finished`."""

    def __init__(self, scales=False, defragmenter=False):
        self.scales, self.defragmenter = scales, SimpleNamespace(enabled=defragmenter)

    def start_runner(self, worker, kv_cache_config):
        config, blocks = worker.engine.config, kv_cache_config.num_blocks
        layer = attention_layer("CUSTOM", "vllm_gaudi.v1.attention")
        config.compilation_config.static_forward_context.update(dict.fromkeys(worker.caches, layer))
        tensors, parts = {}, {}
        for name, cache in worker.caches.items():
            spec, latent = cache.spec, cache.latent
            shape = (blocks + 1, spec.block_size, spec.num_kv_heads, spec.head_size)
            pair = tuple(torch.zeros(shape, dtype=torch.half)[:blocks] for _ in range(2 - latent))
            parts[name] = [part.transpose(1, 2) for part in pair]
            # With dynamic fp8 scales it hands over K alone.
            tensors[name] = pair[0].squeeze(2) if latent else pair[0] if self.scales else pair
        runner = versions.RUNNERS[0]
        connector = worker.connector
        vllms_own = versions.runner_hooks(config, connector, runner, tensors)

        @contextmanager
        def its_own(output, result):
            connector.bind_connector_metadata(output.kv_connector_metadata)
            yield
            sending, recving = connector.get_finished(output.finished_req_ids)
            result.kv_connector_output = outputs.KVConnectorOutput(
                finished_sending=sending, finished_recving=recving
            )

        def hooks(output, result):
            computes = output.total_num_scheduled_tokens and not OLDER
            return (its_own if computes else vllms_own)(output, result)

        return parts, hooks


@pytest.fixture
def hpu(monkeypatch, _out_of_tree):
    monkeypatch.setattr(device, "best_kernel", lambda _: TorchKernel())
    monkeypatch.setattr(compat.current_platform, "device_name", "hpu")


@pytest.fixture(autouse=True)
def _out_of_tree(monkeypatch):
    platform = SimpleNamespace(is_out_of_tree=lambda: True, device_name="maca")
    platform.fp8_dtype = lambda: torch.float8_e4m3fn
    monkeypatch.setattr(compat, "current_platform", platform)


@pytest.mark.parametrize(
    "kind, backend", [("full", "FLASH_ATTN"), ("full", "FLASHINFER"), ("mla", "FLASHMLA")]
)
def test_metax_hits_after_sleeps_and_a_restart_and_shares_nothing_with_cuda(sim, kind, backend):
    sim.start(shape := Shape(kind, backend, tp=2, plugin=MetaX()))
    sim.engine.core.wake_up()
    sim.ask(prompt := sim.text(97))
    sim.engine.core.sleep(1)
    sim.engine.core.wake_up()
    assert sim.ask(prompt)[0] == {"host": 96}
    sim.start(Shape(kind, backend, tp=2))
    assert sim.ask(prompt)[0] == {}
    sim.start(shape)
    assert sim.ask(prompt)[0] == {"disk": 96}


@pytest.mark.parametrize("kind", ["full", "mla"])
def test_gaudi_hits_in_the_tensors_that_replace_those_before_a_sleep(sim, hpu, kind):
    sim.start(Shape(kind, tp=2, plugin=Gaudi()))
    sim.ask(prompt := sim.text(97))
    old = weakref.ref(sim.engine.workers[0].connector._tensors["model.layers.0.attn"][0]._base)
    sim.engine.core.sleep(1)
    for worker in sim.engine.workers:
        worker.layers = []
    assert old() is None
    for worker in sim.engine.workers:
        worker.allocate()
    sim.engine.core.wake_up()
    assert sim.ask(prompt)[0] == {"host": 96}


def ends_beside_decoding(sim, prompt):
    """Whether a request ends while another keeps every step busy."""
    decoding = sim.submit(sim.text(5), 150, wishes={"max_offload_tokens": 0})
    name = sim.submit(prompt)
    for _ in range(100):
        sim.step()
    assert decoding in sim.replies
    return name not in sim.replies


@pytest.mark.parametrize("scheduling", ["sync", "async"] if MINOR > 9 else ["sync"])
def test_gaudi_saves_and_loads_while_every_step_computes(sim, hpu, scheduling):
    asynchronous = scheduling == "async"
    sim.start(Shape(tp=2, plugin=Gaudi(), prefix_caching=False, asynchronous=asynchronous))
    assert ends_beside_decoding(sim, prompt := sim.text(97))
    assert ends_beside_decoding(sim, prompt)
    assert sim.counts["host"] == 96


def test_gaudi_recomputes_a_load_that_fails_while_every_step_computes(sim, hpu):
    sim.start(Shape(tp=2, plugin=Gaudi(), prefix_caching=False))
    sim.ask(prompt := sim.text(97))
    sim.engine.workers[1].links[0].faults = 2
    assert ends_beside_decoding(sim, prompt)
    assert sim.engine.connectors[0].monitor.totals["missed_tokens", "unreadable"] == 96


@pytest.mark.skipif(OLDER, reason="older versions always call their ranks")
def test_without_the_calls_to_its_ranks_gaudis_load_waits_for_an_idle_step(sim, hpu):
    sim.start(Shape(plugin=Gaudi(), prefix_caching=False))
    sim.ask(prompt := sim.text(97))
    sim.engine.connectors[0]._runner_reports = True
    assert not ends_beside_decoding(sim, prompt)


@pytest.mark.parametrize(
    "plugin, reason",
    [(Gaudi(scales=True), "layout of the KV cache"), (Gaudi(defragmenter=True), "defragmenter")],
    ids=["scales", "defragmenter"],
)
def test_gaudi_is_declined_where_a_hit_would_be_wrong(sim, hpu, declined, plugin, reason):
    sim.start(Shape(plugin=plugin))
    sim.ask(prompt := sim.text(97))
    assert sim.ask(prompt)[0] == {} and reason in declined[0]
