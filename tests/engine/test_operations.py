"""One real engine, as an operator meets it. It starts on another project's settings."""

import json
import re
from functools import partial
from itertools import count
from pathlib import Path

import msgspec
import pytest
import yaml
import zmq
from vllm.distributed.kv_events import KVEventBatch

from tests.command_line import ucm
from tests.engine.models import tokens
from tests.engine.preloaded import PreloadedEngine
from tests.engine.serving import ask, flush
from tests.fleet.servers import Prometheus
from tests.versions.router import Router
from tests.waiting import settles_at, until
from ucm.bench.private_store import empty_memory_tier
from ucm.metrics import METRICS
from ucm.store.catalog import salt_label

pytestmark = pytest.mark.engine

EXAMPLES = Path(__file__).parents[2] / "examples"
THEIR_FILE = """
ucm_connectors:
  - ucm_connector_name: "UcmPipelineStore"
    ucm_connector_config:
      store_pipeline: "Cache|Posix"
      storage_backends: "{}"
      io_direct: true
      stream_number: 8
      cache_buffer_capacity_gb: 0.0625
      posix_capacity_gb: 1
"""
_seeds = count()


@pytest.fixture(scope="module")
def engine(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operations")
    theirs = folder / "kv/data/ab/abcdef"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("their block")
    (folder / "ucm.yaml").write_text(THEIR_FILE.format(folder / "kv"))
    config = {"kv_connector": "UCMConnector", "kv_role": "kv_both"}
    config["kv_connector_module_path"] = "ucm.integration.vllm.ucm_connector"
    config["kv_connector_extra_config"] = {"UCM_CONFIG_FILE": str(folder / "ucm.yaml")}
    config["kv_load_failure_policy"] = "recompute"
    events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{folder}/events"}
    arguments = [
        "--kv-transfer-config",
        json.dumps(config),
        "--kv-events-config",
        json.dumps(events),
    ]
    arguments += ["--dtype", "float32", "--served-model-name", 'my "model"']
    arguments += ["--chat-template", "{% for m in messages %}{{ m['content'] }} {% endfor %}"]
    arguments += ["--chat-template-content-format", "string"]
    environment = {"UCM_PIN_SIZE": "8MiB", "UCM_REQUEST_LOG": str(folder / "requests")}
    with PreloadedEngine(str(llama), None, folder / "log", arguments, environment) as engine:
        engine.folder = folder
        engine.disk = ["--disk-path", folder / "kv"]
        yield engine
    assert theirs.read_text() == "their block" and "unexpected" not in engine.log.read_text()


def nudge(engine):
    """Makes the engine take a step, because an idle one reports nothing. Returns a true value."""
    return engine.complete([1], 1)


def status(engine):
    """What `ucm status` says of the engine's store."""
    (store,) = [s for s in ucm("status", "--json").json if s["disk_path"] == [str(engine.disk[1])]]
    return store


def written(engine, prompt, **options):
    """Waits until the prompt's chunks are on disk, and returns the answer of vLLM's own hit."""
    writes = partial(engine.metric, "ucm_tier_seconds_count", 'operation="write",tier="disk"')
    expected = writes() + len(prompt) // 256
    engine.complete(prompt, 4, **options)
    answer = engine.complete(prompt, 4, **options)
    flush(engine)
    until(lambda: nudge(engine) and writes() >= expected)
    return answer


def test_a_hit_shows_in_the_metrics_and_in_status(engine):
    prompt = tokens(513, next(_seeds))
    own = written(engine, prompt)
    hit, loaded = ask(engine, prompt)
    assert loaded == {"memory": 512} and hit.same_as(own)
    until(lambda: nudge(engine) and status(engine)["hit_rate"] == 0.5)
    nudge(engine)
    assert engine.metric("ucm_asked_tokens_total") == 1024 and engine.metric("ucm_up") == 1
    assert engine.metric("ucm_hit_tokens_total", 'tier="memory"') == 512
    assert engine.metric("ucm_missed_tokens_total", 'reason="absent"') == 512
    assert engine.metric("ucm_tier_capacity_bytes") == (64 << 20) + (1 << 30)
    (row,) = ucm("ls", "--json", *engine.disk).json
    assert (row["model"], row["chunks"]) == ('my "model"', 2)
    assert engine.metric("ucm_tier_used_bytes", 'tier="disk"') == row["bytes"]
    assert engine.log.read_text().count("UCM ignores") == 1


def test_a_streamed_hit_is_logged_valued_and_billed_to_its_tenant(engine):
    def lines():
        every = map(json.loads, (engine.folder / "requests").read_text().splitlines())
        return [line for line in every if line["tenant"] == salt_label("billed")]

    def account():
        flags = ["--store", status(engine)["metrics_label"], "--salt", "billed"]
        return ucm("status", "--json", *flags).json[0]["by_tenant"][salt_label("billed")]

    prompt = tokens(600, next(_seeds))
    own = written(engine, prompt, cache_salt="billed")
    before = engine.metric("ucm_saved_prefill_seconds_total")
    hit = engine.complete(prompt, 4, cache_salt="billed")
    assert hit.cached_tokens == 512 and hit.same_as(own)
    until(lambda: len(lines()) == 3)
    cold, on_device, loaded = lines()
    assert (cold["miss"], on_device["device_tokens"]) == ("new", 512)
    assert (loaded["hit_tokens"], loaded["model"]) == ({"memory": 512}, 'my "model"')
    assert loaded["missed_tokens"] == on_device["missed_tokens"] == {"partial_chunk": 87}
    saved = until(
        lambda: nudge(engine) and engine.metric("ucm_saved_prefill_seconds_total") - before
    )
    assert saved == pytest.approx(loaded["saved_prefill_seconds"], abs=1e-5)
    billed = until(lambda: (found := account())["hit_tokens"] and found)
    assert (billed["requests"], billed["hit_tokens"]) == (3, 512)
    assert min(billed["stored_bytes"].values()) >= billed["hit_bytes"] > 0
    with engine.open("/metrics") as response:
        assert salt_label("billed") not in response.read().decode()


def test_a_reply_explains_its_miss_and_a_reset_of_the_external_cache_holds(engine):
    def explain(prompt):
        engine.forget()
        body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"explain": True}}
        return engine.post("/v1/completions", body)["kv_transfer_params"]["ucm"]

    prompt = tokens(700, next(_seeds))
    assert explain(prompt)["missed_tokens"] == {"new": 699}
    told = explain([*prompt[:300], prompt[300] ^ 1, *prompt[301:]])
    assert (told["miss"], told["diverged_at"]) == ("changed_prefix", 288)
    assert told["hit_tokens"] == {"memory": 256} and told["missed_tokens"] == {told["miss"]: 443}
    until(lambda: [each["position"] for each in status(engine)["divergences"]] == [288])
    assert status(engine)["estimated_hit_rates"].keys() == {"memory", "disk"}
    assert explain(prompt)["hit_tokens"] == {"memory": 640}
    engine.forget()
    assert engine.post("/reset_prefix_cache?reset_external=true", {})["success"]
    assert [explain(prompt)["hit_tokens"] for _ in range(2)] == [{}, {"memory": 640}]


def announced_tokens(blocks):
    return [token for _, block, _ in blocks.values() for token in block]


def test_events_reach_a_subscriber_of_vllms_publisher(engine):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.connect(f"ipc://{engine.folder}/events")
        socket.subscribe(b"")

        def has_message(milliseconds):
            if socket.poll(milliseconds):
                return True
            nudge(engine)
            return False

        def is_subscribed():
            engine.forget()  # The engine publishes an event for this.
            return has_message(200)

        def announcements_up_to(prompt):
            events = []
            engine.forget()
            engine.complete(prompt, 1)
            while announced_tokens(Router(events).media["STORAGE"])[-512:] != prompt[:512]:
                until(lambda: has_message(1000))
                batch = msgspec.msgpack.decode(socket.recv_multipart()[-1], type=KVEventBatch)
                events += batch.events
            return Router(events).media

        until(is_subscribed)
        # Requests are announced in order, so none of an earlier test's can follow this one.
        announcements_up_to(tokens(513, next(_seeds)))
        prompt = tokens(513, next(_seeds))
        media = announcements_up_to(prompt)
    assert media["CPU"] == media["STORAGE"] and len(media["CPU"]) == 4
    assert announced_tokens(media["CPU"]) == prompt[:512]
    assert media["CPU"] in media.values() and list(media.values()).count(media["CPU"]) == 3


def test_a_tenant_is_erased_from_memory_and_disk_while_the_engine_runs(engine):
    prompt = tokens(513, next(_seeds))
    own = [written(engine, prompt, cache_salt=salt) for salt in ("leaves", "stays")]
    cleared = ucm("clear", "--salt", "leaves", "--yes", "--json", *engine.disk).json
    assert cleared["memory"]["chunks"] == cleared["disk"]["chunks"] == 2
    again = [engine.complete(prompt, 4, cache_salt=salt) for salt in ("leaves", "stays")]
    assert [answer.cached_tokens for answer in again] == [0, 512] and not status(engine)["faults"]
    assert again[0].tokens == own[0].tokens and again[1].same_as(own[1])


def test_a_request_and_an_operator_can_each_turn_loads_off(engine):
    prompt = tokens(513, next(_seeds))
    own = written(engine, prompt)
    store = status(engine)["store"]
    assert not engine.complete(prompt, 4, kv_transfer_params={"max_load_tokens": 0}).cached_tokens
    ucm("pause", "loads", "--store", store)
    assert ask(engine, prompt)[1] == {}
    ucm("resume", "--store", store)
    hit, loaded = ask(engine, prompt)
    assert loaded == {"memory": 512} and hit.same_as(own)


def test_a_session_pins_by_name_and_a_resized_store_goes_on_hitting(engine):
    def pinned():
        return nudge(engine) and status(engine)["pinned_bytes"]

    params = {"pin_seconds": 600, "pin_name": "task"}
    options = {"kv_transfer_params": params, "session_id": "agent", "cache_salt": "team"}
    prompt = tokens(513, next(_seeds))
    own = written(engine, prompt, **options)
    store = status(engine)
    until(pinned)
    engine.complete([1], 1, kv_transfer_params={"unpin": "task"}, cache_salt="team")
    until(lambda: not pinned())
    ucm("resize", "--store", store["store"], "--cpu-size", "56MiB", "--tenant-share", "90%")
    engine.forget()
    hit = engine.complete(prompt, 4, cache_salt="team", kv_transfer_params={"kv_load_tiers": []})
    assert hit.cached_tokens == 512 and hit.same_as(own)
    assert salt_label("team") in status(engine)["tenants"]["memory"]
    ucm("resize", "--store", store["store"], "--tenant-share", "0")


@pytest.mark.extended
def test_the_command_warms_and_pins_documents(engine, tmp_path):
    document = tokens(600, next(_seeds))
    (tmp_path / "a.txt").write_text(" ".join(f"t{token}" for token in document))
    ucm("warm", "--url", engine.url, "--pin-seconds", "600", tmp_path / "a.txt")
    until(lambda: status(engine)["pinned_bytes"] > 2 << 20)
    for _ in range(6):  # Together these prompts are larger than the pool.
        engine.complete(tokens(3000, next(_seeds)), 1)
    question = document + tokens(20)
    hit, loaded = ask(engine, question)
    assert loaded == {"memory": 512} and hit.same_as(engine.complete(question, 4))


@pytest.mark.extended
def test_the_dashboard_and_the_alerts_work_in_prometheus(engine, tmp_path):
    rules = EXAMPLES / "monitoring/alerts.yml"
    alerts = {
        r["alert"]: r["expr"] for r in yaml.safe_load(rules.read_text())["groups"][0]["rules"]
    }
    dashboard = json.loads((EXAMPLES / "monitoring/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert {name for name in METRICS if f"ucm_{name}" not in str(queries)} == {"faults"}

    def raised():
        return {alert["metric"]["alertname"] for alert in prometheus.query("ALERTS")}

    with Prometheus(tmp_path, engine.url.removeprefix("http://"), rules) as prometheus:
        prompt = tokens(3073, next(_seeds))
        written(engine, prompt)
        for query in queries:
            query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
            until(lambda query=query: nudge(engine) and prometheus.query(query))
        for expression in alerts.values():  # Without its threshold, each has a result.
            until(partial(prometheus.query, re.sub(r" (>|==) [\d.]+$", "", expression)))
        assert not raised()

        flush(engine)
        for file in (engine.folder / "kv").glob("v1/*/*.ucm"):
            with file.open("r+b") as opened:
                opened.write(b"damaged!")
        empty_memory_tier(engine)
        assert ask(engine, prompt)[1] == {}
        ucm("pause", "saves", "--store", status(engine)["store"])
        expected = {"UcmDamagedChunks", "UcmLosingHits", "UcmLeftPaused", "UcmNotReady"}
        settles_at(lambda: nudge(engine) and raised(), expected, 60)
