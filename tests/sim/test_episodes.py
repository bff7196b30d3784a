"""Random traffic and faults, and proof that the simulator notices when UCM is wrong."""

import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.sim.engine import Shape
from tests.sim.run import Simulation, episode
from ucm.connector.connector import UCMConnector
from ucm.connector.keys import hashing, weights
from ucm.connector.metadata import Save, WorkerMetadata
from ucm.connector.patches import rollback
from ucm.connector.scheduler import jobs, scheduler, state
from ucm.connector.scheduler.load import synchronous
from ucm.connector.scheduler.save import block_refs, planner
from ucm.connector.scheduler.state import TRANSITIONS
from ucm.store import chunk


def failed_load_beside_another_connector():
    """vLLM takes the blocks back, and asks both connectors again. That is rare by chance."""
    with Simulation(sync_load_budget=0) as sim:
        sim.start(Shape(connectors=("first", "second"), recomputes=True))
        sim.ask(prompt := sim.text(200))
        assert sim.engine.reset()
        sim.engine.workers[0].links[0].faults, sim.engine.has_failed_loads = 2, True
        sim.submit(prompt)
        sim.stop()
        return sim.counts


@pytest.mark.slow
@pytest.mark.timeout(1800)  # It computes for minutes, and its lane gets only spare time.
def test_every_request_ends_rightly_and_nothing_leaks():
    counts = sum((episode(seed, 300, fault_rate=0.02) for seed in range(20)), Counter())
    outages = [Simulation.hang_mount, Simulation.break_remote]  # These are rare among all faults.
    for seed in range(20, 30):
        counts += episode(seed, 80, faults=outages, fault_rate=0.3)
    changes = [Simulation.resize_store, Simulation.rotate_keys]
    for seed in range(3, 30, 5):  # These seeds have a key file, and tenants' shares.
        counts += episode(seed, 150, faults=changes, fault_rate=0.1)
    happened = ["host", "disk", "aborts", "preemptions", "damaged_chunks", "dropped_saves"]
    happened += ["store_outages", "disk_hangs", "write_errors", "sleep", "update_weights"]
    happened += ["remote", "remote_outages", "unknown_keys", "resize_store", "injected_errors"]
    happened += ["sync loads", "async loads", "failed requests", "repeated_loads", "rollbacks"]
    happened += ["read back"]
    happened += [f"{a.name} -> {b.name}" for a, to in TRANSITIONS.items() for b in to]
    counts += failed_load_beside_another_connector()
    for seed in range(30, 60):  # Go on until the rarest event has happened too.
        if all(map(counts.get, happened)):
            break
        counts += episode(seed, 300, fault_rate=0.02)
    assert [name for name in happened if not counts[name]] == []


def test_the_manual_draws_every_transition():
    manual = (Path(__file__).parents[2] / "docs/internals/architecture.md").read_text()
    drawn = set(re.findall(r"^ +([A-Z]+) --> ([A-Z]+)", manual, re.MULTILINE))
    assert drawn == {(a.name, b.name) for a, to in TRANSITIONS.items() for b in to}


def test_a_seed_replays():
    assert episode(3, 150) == episode(3, 150)


def saves_the_last_sampled_token(patch):
    """The bug spares a token that begins a new block, where it would be a mere IndexError."""
    final = state.RequestState.num_final_tokens.fget
    more = property(lambda self: final(self) + bool(final(self) % 16))
    patch.setattr(state.RequestState, "num_final_tokens", more)


def saves_from_blocks_that_it_does_not_hold(patch):
    patch.setattr(block_refs.BlockRefs, "add", lambda self, pieces: None)
    patch.setattr(block_refs.BlockRefs, "remove", lambda self, pieces: None)


def leaves_the_salt_out_of_the_key(patch):
    patch.setattr(hashing, "field", lambda tag, value: b"")


def leaves_the_next_token_out_of_a_draft_models_key(patch):
    init = hashing.Chain.__init__
    patch.setattr(hashing.Chain, "__init__", lambda self, *args: init(self, *args[:-1], 0))


def trusts_files(patch):
    hasher = SimpleNamespace(update=lambda data: None, digest=lambda: bytes(16))
    patch.setattr(chunk, "xxhash", SimpleNamespace(xxh3_128=lambda: hasher))


def commits_at_the_first_rank(patch):
    add, hear = jobs.TransferJobs.add, jobs.TransferJobs.hear

    def for_one_rank(self, work, on_done):
        job = add(self, work, on_done)
        job.pending_count = 1 if isinstance(work, Save) else job.pending_count
        return job

    def ignoring_the_others(self, metadata):
        for result in metadata.results if metadata else ():
            if result.job_id in self._jobs:
                hear(self, WorkerMetadata([result]))

    patch.setattr(jobs.TransferJobs, "add", for_one_rank)
    patch.setattr(jobs.TransferJobs, "hear", ignoring_the_others)


def swallows_a_failed_synchronous_load(patch):
    patch.setattr(UCMConnector, "get_block_ids_with_load_errors", lambda self: set())


def rolls_no_step_back(patch):
    patch.setattr(rollback, "_roll_back", lambda scheduler: None)


def loads_a_state_only_where_vllm_has_copied_it_from(patch):
    patch.setattr(synchronous.SyncLoads, "_with_copies", lambda self, moves, targets: moves)


def overlooks_new_weights(patch):
    patch.setattr(weights.Weights, "changed", lambda self: False)


def keeps_the_blocks_of_an_aborted_request(patch):
    patch.setattr(planner.SavePlanner, "drop", lambda self, state: None)


def keeps_the_lease_of_a_cancelled_request(patch):
    patch.setattr(scheduler.LoadManager, "release", lambda self, state: None)


DAMAGE = {"faults": [Simulation.damage_files, Simulation.kill_server], "fault_rate": 0.1}
UPDATES = {"faults": [Simulation.update_weights], "fault_rate": 0.05}
FAILED_LOADS = {"faults": [Simulation.fail_load], "fault_rate": 0.1, "model": Shape()}
DRAFTS = {"model": Shape(drafts="eagle", prefix_caching=False)}
# The search for these bugs begins at the seed that has last shown them, which saves minutes.
FIRST_SEEDS = {
    saves_the_last_sampled_token: 4,
    trusts_files: 4,
    commits_at_the_first_rank: 2,
    swallows_a_failed_synchronous_load: 2,
    rolls_no_step_back: 2,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant, traffic, symptom",
    [
        (saves_the_last_sampled_token, {}, "WrongBytes"),
        (saves_from_blocks_that_it_does_not_hold, {}, "WrongBytes"),
        (leaves_the_salt_out_of_the_key, {}, "WrongBytes"),
        (leaves_the_next_token_out_of_a_draft_models_key, DRAFTS, "WrongBytes"),
        (trusts_files, DAMAGE | {"model": Shape()}, "WrongBytes"),
        (commits_at_the_first_rank, {}, "WrongBytes"),
        (swallows_a_failed_synchronous_load, FAILED_LOADS, "WrongBytes"),
        (rolls_no_step_back, FAILED_LOADS | {"model": Shape("window")}, "WrongBytes"),
        (loads_a_state_only_where_vllm_has_copied_it_from, {"model": Shape("mamba")}, "WrongBytes"),
        (overlooks_new_weights, UPDATES, "WrongBytes"),
        (keeps_the_blocks_of_an_aborted_request, {"faults": []}, "a block leaked"),
        (keeps_the_lease_of_a_cancelled_request, {"faults": []}, "a lease leaked|stuck"),
    ],
)
def test_a_planted_bug_is_caught(plant, traffic, symptom, monkeypatch):
    """`traffic` only makes the search end sooner."""
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(FIRST_SEEDS.get(plant, 0), 60):
            episode(seed, **traffic)
