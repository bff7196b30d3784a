"""Seeded episodes of traffic and faults. `python -m tests.sim.run --help` runs or replays them."""

import argparse
import errno
import logging
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from tests.sim.broken_features import FeatureFault, break_features
from tests.sim.device import Lane
from tests.sim.engine import MAX_TOKENS, Engine, Shape
from tests.sim.model import VOCABULARY, Sequence, WrongBytes
from tests.sim.store import compression, peers
from tests.sim.store.freezes import freeze_engine
from tests.sim.store.handoff import replace_server
from tests.sim.store.invalidation import invalidate_chunks
from tests.sim.versions import KINDS, MINOR, OLDER, PATCH, RUNNERS
from tests.sim.world import FIRST_HOST, World
from ucm.connector.patches import rollback
from ucm.connector.scheduler.params import RequestParams
from ucm.connector.scheduler.state import KVStatus, RequestState
from ucm.monitor import Monitor, labelled
from ucm.store.catalog import ChunkFilter
from ucm.store.config import Tiers
from ucm.store.features.device_copies import DeviceCopies
from ucm.store.features.erase import Eraser
from ucm.store.features.resize.feature import Resizing
from ucm.store.messages import Resize

TIERS = ("host", "disk", "p2p", "remote")
SLOT = 8192  # What nearly every chunk here takes.
SETTINGS = {"model_id": "stand-in", "chunk_tokens": 32, "checkpoint_tokens": 128, "load_timeout": 4}


class Simulation:
    """One disk, and one engine after another on it."""

    def __init__(self, seed=0, pool_slots=400, disk_slots=4000, remote=False, **settings):
        self.random = random.Random(seed)
        self.world = World(self.random)
        self.engine = None
        self.counts = Counter()
        self.settings = SETTINGS | settings
        self.replies = {}
        self.promises = {}  # The kv_transfer_params of each request's reply.
        self.version = 0  # This stands for the model's weights.
        self.shares_disk = False
        self.network = self.neighbour = None  # `join_peers` sets the first, and an episode both.
        self._slots = (pool_slots * SLOT, disk_slots * SLOT)
        self._remote_url = "simulated://" if remote else ""
        self._texts = []
        self._stack = ExitStack()

    def __enter__(self):
        shared_memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
        self.folder = Path(
            self._stack.enter_context(tempfile.TemporaryDirectory(dir=shared_memory))
        )
        self.disk = self.folder / "disk"
        pool, quota = self._slots
        folders, max_age = (str(self.disk),) if quota else (), self.settings.get("max_age", 0)
        self.tiers = Tiers(pool, folders, quota, self._remote_url, max_age)
        self.tiers = replace(self.tiers, invalidation_folders=(str(self.folder / "condemned"),))
        self._stack.enter_context(self.world.patches())
        self._stack.enter_context(Engine.patches(lambda: self.engine))
        for patcher in (
            patch("ucm.connector.local_store.size_tiers", lambda *_: self._tiers_of_host()),
            patch("ucm.runtime.executor", lambda name: Lane(self.world)),
            patch.object(RequestState, "_enter", self._count_transitions(RequestState._enter)),
            patch.object(rollback, "_roll_back", self._count_rollbacks(rollback._roll_back)),
        ):
            self._stack.enter_context(patcher)
        if MINOR >= 35:  # Its polls follow the clock.
            clock = SimpleNamespace(monotonic=lambda: self.world.time)
            self._stack.enter_context(patch("vllm.v1.worker.gpu.kv_connector.time", clock))
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    def start(self, shape):
        """Start an engine with a new store, after stopping the one that runs."""
        if self.engine:
            self.stop()
        self.version = 0
        self.engine = Engine(self.world, shape, self.folder, self.settings, self.counts)

    def stop(self):
        self.settle()
        self.engine.core.shutdown()
        for connector in (*self.engine.connectors, *self._worker_connectors()):
            self.counts += connector.monitor.faults
            for mode, count in labelled(connector.monitor.totals, "loads").items():
                self.counts[f"{mode} loads"] += count
        for server in filter(None, self.world.hosts.values()):
            server.kill()
        self.engine = None

    def protect(self, keys=(1,), **others):
        """Have later stores encrypt with these keys. `others` sets more fields of `tiers`."""
        (path := self.folder / "keys").write_text("\n".join(f"{key:064x}" for key in keys))
        path.chmod(0o600)
        self.tiers = replace(self.tiers, key_file=str(path), **others)

    def join_peers(self):
        """Have later stores be each other's peers."""
        self.network = self._stack.enter_context(peers.Network(self.world))
        self.tiers = replace(self.tiers, **peers.SETTINGS)
        self.settings |= {"peer_directory": self.tiers.peer_directory}

    def disk_of(self, host):
        """With `shares_disk`, all hosts have one folder."""
        return self.disk if host == FIRST_HOST or self.shares_disk else self.folder / f"disk-{host}"

    # Traffic.

    def text(self, length):
        return [self.random.randrange(VOCABULARY) for _ in range(length)]

    def submit(self, prompt, reply=1, salt=None, lora=None, wishes=None, told=(), **params):
        """Add a request for `reply` tokens, and return its id.

        `wishes` are its kv_transfer_params, `told` further arguments of vLLM's Request, and
        `params` its sampling parameters.
        """
        name = f"r{self.counts['requests']}"
        self.counts["requests"] += 1
        # Equal prompts get equal replies, as under greedy sampling.
        tail = np.random.default_rng(sum(prompt) + len(prompt)).integers(
            VOCABULARY, size=reply + 16
        )
        self.engine.sequences[name] = Sequence(np.concatenate([prompt, tail]), salt)
        if wishes:
            params["extra_args"] = {"kv_transfer_params": wishes}
        sampling = SamplingParams(max_tokens=reply, ignore_eos=True, **params)
        self.replies[name] = (len(prompt), reply, [])
        self.engine.submit(
            name, list(prompt), sampling, cache_salt=salt, lora_request=lora, **dict(told)
        )
        return name

    def ask(self, prompt, reply=1, **options):
        """Run one request alone, on an empty device. Returns the tokens that UCM loaded, by tier,
        and the prompt with its reply."""
        assert self.engine.reset()
        before = self.counts.copy()
        name = self.submit(prompt, reply, **options)
        whole = self.engine.sequences[name].tokens[: len(prompt) + reply].tolist()
        self.settle()
        loaded = {tier: self.counts[tier] - before[tier] for tier in TIERS}
        assert sum(loaded.values()) == self.counts["skipped"] - before["skipped"]
        return {tier: tokens for tier, tokens in loaded.items() if tokens}, whole

    def abort(self, name):
        self.engine.core.abort_requests([name])
        del self.replies[name], self.engine.sequences[name]
        self.counts["aborts"] += 1

    def step(self):
        """Run one step of the engine, and check its tokens and each request's status."""
        engine = self.engine
        for output in engine.step():
            name = output.request_id
            prompt, reply, tokens = self.replies[name]
            tokens += output.new_token_ids
            expected = engine.sequences[name].tokens[prompt : prompt + reply].tolist()
            if tokens != expected[: len(tokens)]:
                raise WrongBytes(f"{name} got a wrong token")
            if failed := output.finish_reason not in (None, FinishReason.LENGTH):
                assert engine.has_failed_loads and not engine.shape.recomputes, "a request failed"
                self.counts["failed requests"] += 1
            if output.finished:
                assert failed or len(tokens) == reply
                del self.replies[name], engine.sequences[name]
                self.promises[name] = output.kv_transfer_params
        self._check_states()

    def drain(self):
        deadline = self.world.time + 120
        while self.engine.has_work():
            assert self.world.time < deadline, f"stuck, with requests {list(self.replies)}"
            self.step()

    def settle(self):
        """Let all work end, and check that nothing has leaked."""
        engine = self.engine
        self.drain()
        assert not self.replies, "a request never finished"
        pool = engine.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1, "a block leaked"
        assert not engine.device.touched_asleep, "a transfer touched a sleeping cache"
        injected = {
            "failed_loads": engine.has_failed_loads,
            "failed_saves": engine.has_failed_saves,
        }
        for connector in (*engine.connectors, *self._worker_connectors()):
            for kind in ("unexpected_errors", "failed_loads", "failed_saves", "failed_audits"):
                assert injected.get(kind) or not connector.monitor.faults[kind], kind
            totals = connector.monitor.totals
            answered = [
                sum(labelled(totals, f"{each}_tokens").values()) for each in ("hit", "missed")
            ]
            assert totals[("asked_tokens",)] == sum(answered), "the metrics do not add up"
        for side in self._schedulers():
            assert not +side.status_counts - Counter(
                {KVStatus.DONE: side.status_counts[KVStatus.DONE]}
            )
        self.world.settle()

    def random_request(self):
        choose = self.random
        prompt = self.text(choose.choice([3, 20, 70]))
        if self._texts and choose.random() < 0.9:
            old = choose.choice(self._texts)
            cut = choose.choice(
                [len(old), len(old), choose.randint(1, len(old)), len(old) // 16 * 16]
            )
            prompt = old[:cut] + (prompt if choose.random() < 0.6 or not cut else [])
        reply = choose.choice([1, 1, 1, 1, 2, 2, 3, 5, 8, 20 if choose.random() < 0.8 else 70])
        if len(prompt) + reply > MAX_TOKENS - 100:
            prompt = self.text(choose.randint(1, 200))
        salt = choose.choice([None] * 8 + ["a", "b"])
        unread = {"prompt_logprobs": 0} if choose.random() < 0.02 else {}
        wishes = {
            key: choose.randrange(200) for key in RequestParams._fields if choose.random() < 0.04
        }
        if self.tiers.tenant_share and (roll := choose.random()) < 0.2:
            wishes[["pin_name", "unpin", "kv_load_tiers"][int(roll * 15)]] = choose.choice(
                ["a", []]
            )
            wishes.setdefault("pin_seconds", 2)
        if len(prompt) % 11 == 0:  # This draws no number, so a seed's episode stays the same.
            wishes["label"] = ["a", "b"][: 1 + reply % 2]
        name = self.submit(prompt, reply, salt, wishes=wishes, **unread)
        whole = self.engine.sequences[name].tokens[: len(prompt) + reply].tolist()
        self._texts = [*self._texts[-30:], choose.choice([prompt, whole])]

    # Faults.

    def damage_files(self):
        files = sorted(self.disk_of(self._any_host()).glob("*/*/*.ucm"))
        for file in self.random.sample(files, min(len(files), self.random.choice([1, 5, 50]))):
            data, how = bytearray(file.read_bytes()), self.random.randrange(5)
            if how == 0 and len(data) > 4096:
                data[self.random.choice([40, 4096, 4100])] ^= 1
            elif how == 1:
                del data[self.random.choice([0, 1, 4096, 5000]) :]
            elif how == 2 and (other := self.random.choice(files)).exists():
                data = other.read_bytes()
            file.unlink() if how == 3 else file.write_bytes(data)

    def remove_folder(self):
        shutil.rmtree(self.disk_of(self._any_host()), ignore_errors=True)

    def fail_writes(self):
        self.world.write_error = self.random.choice([errno.ENOSPC, errno.EROFS])
        self.world.writes_fail_until = self.world.time + self.random.random()

    def hang_mount(self):
        self.world.mount_hangs_until = self.world.time + self.random.choice([0.2, 0.2, 4])

    def break_remote(self):
        remote = self.world.remote
        until = self.world.time + self.random.choice([0.2, 0.2, 5])
        setattr(remote, self.random.choice(["hangs_until", "down_until", "full_until"]), until)
        for name in self.random.sample(list(remote.values), min(len(remote.values), 20)):
            remote.values[name] = self.random.choice([b"", remote.values[name][:-1] + b"?"])

    def kill_server(self):
        if server := self._any_server():
            server.kill()

    def stop_server(self):
        if server := self._any_server():
            server.stopped_until = self.world.time + self.random.choice([0.1, 3, 15])

    def delay_server(self):
        if server := self._any_server():
            server.lag = self.random.choice([0, 0.01, 0.05])

    def erase_memory(self):
        if server := self._any_server():
            server.service.feature(Eraser).erase(ChunkFilter(), pretend=False)

    def pause_store(self):
        if server := self._any_server():
            paused = self.random.choice([(), (), (), ["loads"], ["saves"]])
            server.service.cache.paused = set(paused)

    def resize_store(self):
        if server := self._any_server():
            (pool, disk), choose = self._slots, self.random.choice
            sizes = [choose([None, pool, pool // 2, pool * 3 // 4]), choose([0, disk, disk // 4])]
            limits = [choose([None, 0, 0.1, 0.5]), choose([None, 0, 24 * disk])]
            server.service.feature(Resizing).resize(Resize(sizes[0], sizes[1] or None, *limits))

    def rotate_keys(self):
        if self.tiers.key_file:
            self.protect(self.random.choice([[1], [2, 1], [2], [1, 2]]))
            self.kill_server()

    def pass_time(self):
        self.world.run_for(self.random.choice([1, 1, 7, 70]))

    def reset(self):
        """Reset vLLM's prefix cache, and return whether that worked. A load's blocks prevent it."""
        with suppress(RuntimeError):
            return self.engine.reset(self._can_preempt_all, self.random.random() < 0.15)
        return False

    def update_weights(self):
        """Change the weights without a pause, by a call to the workers or behind vLLM's back."""
        self.version = self.random.choice([v for v in range(3) if v != self.version])
        self.engine.lenient = True
        if self.random.random() < 0.7:
            self.engine.core.collective_rpc("reload_weights", args=(self.version,))
            for _ in range(self.random.randrange(30)):
                if self.random.random() < 0.5:
                    self.random_request()
                self.step()
        else:
            self.drain()
            for worker in self.engine.workers:
                worker.reload_weights(self.version)
        if not self.reset():
            self.drain()
            assert self.reset()
        self.engine.lenient = False

    def fail_load(self):
        """Fail the next load on one rank, and half of the time its second try too."""
        worker = self.random.choice(self.engine.workers)
        if worker.links:
            self.random.choice(worker.links).faults = self.random.choice([1, 2])
            self.engine.has_failed_loads = True

    def sleep(self):
        core, level = self.engine.core, self.random.choice([1, 2])
        if MINOR < 22:  # It cannot pause, so its user waits for the replies.
            while self.replies or self.engine.in_flight():
                self.step()
            core.sleep(level)
            assert self.reset()
        else:
            if not self._can_preempt_all:
                self.drain()
            try:
                core.sleep(level, mode="keep")
            except RuntimeError:  # As in reset.
                core.resume_scheduler()
                self.drain()
                core.sleep(level)
        self.world.run_for(0.5)
        for _ in range(self.random.choice([1, 2])):
            core.wake_up()
        if level == 2:
            core.collective_rpc("reload_weights", args=(self.version,))

    def wake_without_sleep(self):
        self.engine.core.wake_up()

    FAULTS = (
        *[damage_files] * 4,
        *[reset] * 4,
        *[fail_load] * 2,
        remove_folder,
        fail_writes,
        hang_mount,
        break_remote,
        *[peers.break_peers] * 2,
        kill_server,
        stop_server,
        freeze_engine,
        break_features,
        erase_memory,
        pause_store,
        resize_store,
        rotate_keys,
        replace_server,
        invalidate_chunks,
        pass_time,
        update_weights,
        sleep,
        wake_without_sleep,
    )

    def traffic(self, requests, faults=FAULTS, fault_rate=0.01):
        """Submit random requests. Each is followed by one of the `faults` at `fault_rate`."""
        goal = self.counts["requests"] + requests
        crowd = self.random.choice([2, 8, 16, 30])
        deadline = self.world.time + 300
        while self.counts["requests"] < goal:
            assert self.world.time < deadline, f"stuck, with requests {list(self.replies)}"
            for _ in range(self.random.randint(0, 4) * (len(self.replies) < crowd)):
                self.random_request()
                if self.random.random() < 0.08:
                    self.abort(self.random.choice(list(self.replies)))
                if faults and self.random.random() < fault_rate:
                    fault = self.random.choice(faults)
                    self.counts[fault.__name__] += 1
                    fault(self)
                deadline = self.world.time + 300
            self.step()

    @property
    def _can_preempt_all(self):
        """An older vLLM would lose tokens under async speculation, also without a connector."""
        shape = self.engine.shape
        return not (OLDER and shape.drafts and shape.asynchronous)

    def _tiers_of_host(self):
        if self.world.host == FIRST_HOST or not self.tiers.disk_path:
            return self.tiers
        return replace(self.tiers, disk_path=(str(self.disk_of(self.world.host)),))

    def _any_host(self):
        hosts = sorted({worker.place.host for worker in self.engine.workers})
        return self.random.choice(hosts) if len(hosts) > 1 else hosts[0]

    def _any_server(self):
        return self.world.hosts.get(self._any_host())

    def _schedulers(self):
        return [each._scheduler for each in self.engine.connectors if each._active]

    def _check_states(self):
        """UCM's idea of each request must fit vLLM's."""
        for side in self._schedulers():
            for state in side.states.values():
                theirs = state.request.status
                if theirs == RequestStatus.RUNNING:
                    assert state.status is KVStatus.RUNNING, f"{state.status}, but it runs"
                if state.status is KVStatus.LOADING:
                    assert theirs == RequestStatus.WAITING_FOR_REMOTE_KVS, f"it loads, in {theirs}"

    def _count_transitions(self, enter):
        def counted(state, phase):
            self.counts[f"{state.status.name} -> {phase.status.name}"] += 1
            enter(state, phase)

        return counted

    def _count_rollbacks(self, roll_back):
        def counted(scheduler):
            self.counts["rollbacks"] += 1
            roll_back(scheduler)

        return counted

    def _worker_connectors(self):
        return [connector for worker in self.engine.workers for connector in worker.connectors]


def random_shape(choose, model=None):
    """Draw an engine for the same model as the shape `model`, or for a new one."""
    model = model or Shape(
        kind=choose.choice(["full", *KINDS]),
        backend=choose.choice(["FLASH_ATTN", "FLASH_ATTN", "CPU_ATTN", "OTHER"]),
        kv_heads=choose.choice([1, 2, 4]),
        drafts=choose.choice([None, None, "ngram", "eagle"]),
        prefix_caching=choose.random() < 0.4,
    )
    uniform = model.kind in ("full", "mla", "window", "only window", "chunked")
    layout = model.layout
    if not OLDER:
        from vllm.v1.kv_cache_layout import KVCacheLayout

        free = model.kind in ("full", "mla", "only window")
        layout = choose.choice(
            [each for each in KVCacheLayout if free or each.is_block_compact]
        ).name
    # The stand-in has no draft states, and vLLM has no draft model with chunked attention.
    drafts = None if model.kind in ("mamba", "chunked") else model.drafts
    pp = 1 if drafts or model.kind == "two block sizes" else choose.choice([1, 1, 1, 2])
    prefix_caching = model.kind == "mamba" or choose.random() < 0.7
    may_run_ahead = MINOR > 9 and pp == 1 and drafts != "ngram"
    may_run_ahead &= not drafts or (MINOR, PATCH) > (11, 0)  # vLLM itself refuses it.
    may_run_ahead &= not (OLDER and drafts and model.kind not in ("full", "mla"))  # Declined.
    if model.kind == "mamba":
        match_unit, checkpoints = choose.choice([None, 4]), choose.choice([0, 1, 8])
        model = replace(model, match_unit=match_unit, checkpoints=checkpoints)
    return replace(
        model,
        drafts=drafts,
        layout=layout,
        block=choose.choice([16, 16, 32]),
        split=choose.choice([1, 2]) if uniform and layout in ("LBHNC", "LBNHC") else 1,
        tp=choose.choice([1, 1, 1, 2, 2, 4]),
        pp=pp,
        runner=choose.choice(RUNNERS),
        asynchronous=may_run_ahead and choose.random() < 0.6,
        # With a draft model this decides the stand-in's bytes, so both engines must agree.
        prefix_caching=model.prefix_caching if drafts == "eagle" else prefix_caching,
        blocks=choose.choice([90, 130, 300]) // (2 if model.kind in ("full", "mla") else 1),
        batch_tokens=choose.choice([64, 128, 400]),
        role=choose.choice(["kv_both", "kv_both", "kv_producer", "kv_consumer"]),
        connectors=choose.choice([("ucm",)] * 6 + [("first", "second")]),
        recomputes=not OLDER and choose.random() < 0.5,
        early_loads=choose.choice([0, 4]) if MINOR >= 35 else 0,
        events=MINOR > 9 and choose.random() < 0.3,
    )


def spread(choose, shape, hosts):
    """Return the same engine over this many hosts, perhaps with context parallelism."""
    pp = shape.pp if hosts > 2 else choose.choice([1, shape.pp])
    tp = choose.choice([size for size in (1, 2, 4) if size * pp % hosts == 0])
    replicas = tp if shape.kind == "mla" else tp // shape.kv_heads if shape.kind == "full" else 1
    dcp = choose.choice([1, 2]) if replicas > 1 and not shape.drafts else 1
    sizes = {"tp": tp, "pp": pp, "dcp": dcp, "interleave": choose.choice([1, 4])}
    split, first_host = shape.split if dcp == 1 else 1, choose.choice([0, 0, 0, 1])
    return replace(shape, hosts=hosts, first_host=first_host, split=split, **sizes)


def episode(seed, requests=400, model=None, hosts=1, **traffic):
    """Run two engines in turn, on one disk and with one model. Return counts of what happened."""
    choose = random.Random(seed)
    pool, disk = choose.choice([12, 40, 400]), choose.choice([0, 60, 600, 600])
    remote, max_age = choose.random() < 0.3, choose.choice([0, 0, 0, 5])
    settings = {"max_age": max_age, "sync_load_budget": choose.choice(["5ms", "5ms", "0.3ms", 0])}
    settings["audit_rate"] = 0.2 if seed % 3 == 1 else 0.0
    compresses = seed % 7 == 6 and not model
    if compresses:
        model = compression.MODEL
        pool *= compression.SLOTS
        disk *= compression.SLOTS
        traffic.setdefault("faults", (*Simulation.FAULTS, *compression.FAULTS))
    with Simulation(seed, pool, disk, remote, **settings) as simulation:
        if compresses:
            simulation.tiers = replace(simulation.tiers, compression="on")
        simulation.settings["trace_path"] = (
            str(simulation.folder / "trace") if seed % 4 == 2 else ""
        )
        if seed % 2:
            simulation.settings["request_log"] = str(simulation.folder / "requests")
        simulation.tiers = replace(simulation.tiers, pin_size=pool * SLOT // 10, max_pin_time=3)
        if seed % 5 == 3:
            simulation.protect(tenant_share=0.4, disk_writes_per_day=2400 * SLOT * (seed % 2))
        if seed % 11 == 8:
            simulation.join_peers()
            simulation.neighbour = peers.Neighbour(simulation)
        simulation.shares_disk = hosts > 1 and choose.random() < 0.4
        for _ in range(2):
            shape = model = random_shape(choose, model)
            shape = spread(choose, shape, hosts) if hosts > 1 else shape
            try:
                simulation.start(shape)
                simulation.traffic(requests // 2, **traffic)
                simulation.stop()
            except Exception as error:
                raise AssertionError(f"seed {seed}, {shape}: {error!r}") from error
        for server in simulation.world.servers:
            simulation.counts += server.service.monitor.faults
            simulation.counts["read back"] += server.service.feature(DeviceCopies).read_back
        return simulation.counts


@contextmanager
def quiet():
    """Silence the logs, and let out the errors that the connector would turn into misses."""
    note = Monitor.note

    def strict(monitor, kind, message, traceback=False, **others):
        if traceback:
            if not isinstance(sys.exc_info()[1], FeatureFault):
                raise
            kind = "injected_errors"
        note(monitor, kind, message, **others)

    logging.disable(logging.ERROR)
    try:
        with patch.object(Monitor, "note", strict):
            yield
    finally:
        logging.disable(logging.NOTSET)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    parser.add_argument("--episodes", type=int, default=1)
    parser.add_argument("--requests", type=int, default=400, help="in each episode")
    parser.add_argument("--hosts", type=int, default=1, choices=[1, 2, 4], help="of each engine")
    arguments = parser.parse_args()
    counts, began = Counter(), time.monotonic()
    with quiet():
        for seed in range(arguments.seed, arguments.seed + arguments.episodes):
            counts += episode(seed, arguments.requests, hosts=arguments.hosts)
            print(
                f"seed {seed}: {counts['requests']} requests, {time.monotonic() - began:.0f} s",
                flush=True,
            )
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    main()
