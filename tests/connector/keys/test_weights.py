"""Keys follow the live weights, also where a model's experts lie on other ranks or move.

vLLM runs neither experts over data-parallel ranks nor its load balancer without GPUs. So the models
here are stand-ins, inside vLLM's own engine core and the balancer's own state.
"""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed import parallel_state
from vllm.distributed.eplb import eplb_state

from tests.sim import engine as simulated
from tests.sim.engine import Shape
from tests.sim.run import Simulation, quiet
from ucm.connector.keys.weights import Weights
from ucm.connector.scheduler.save import recent
from ucm.settings import Settings

SLOTS = 3  # Experts that one rank holds.
START = [0, 1, 2, 3, 0, 1]  # The expert in each slot of two ranks. Two have a replica.
BALANCED = [3, 2, 2, 1, 2, 0]


class FakeRank:
    """A worker with one layer of experts, which vLLM's load balancer may move."""

    def __init__(self, number, monkeypatch):
        self.number, self._monkeypatch = number, monkeypatch
        self.model = torch.nn.Linear(2, 2)
        # An odd length, so that the slots differ in their alignment.
        self.model.register_buffer("experts", torch.empty(SLOTS, 20_001, dtype=torch.float16))
        self.model.expert_weights = [[self.model.experts.view(SLOTS, -1)]]
        fields = dict.fromkeys(f.name for f in dataclasses.fields(eplb_state.EplbModelState))
        self.state = eplb_state.EplbModelState(**fields | {"model": self.model})
        balancer = SimpleNamespace(model_states={"model": self.state})
        self.model_runner = SimpleNamespace(eplb_state=balancer)

    def place(self, placement, experts):
        self.state.physical_to_logical_map = torch.tensor([placement])
        self.model.experts[:] = experts[placement[self.number * SLOTS :][:SLOTS]]

    def call(self, function):
        group = SimpleNamespace(rank_in_group=self.number)
        self._monkeypatch.setattr(parallel_state, "_EP", group)
        return function(self)

    def get_model(self):
        return self.model


@pytest.fixture
def experts():
    return torch.randn(4, 20_001, dtype=torch.float16)


@pytest.fixture
def ranks(monkeypatch, experts):
    ranks = [FakeRank(number, monkeypatch) for number in range(2)]
    place(ranks, START, experts)
    return ranks


def place(ranks, placement, experts):
    for rank in ranks:
        rank.place(placement, experts)


def weights_of(ranks, is_moe=True, **parallel):
    config = SimpleNamespace(
        model_config=SimpleNamespace(is_moe=is_moe),
        parallel_config=SimpleNamespace(**{"data_parallel_size": 1} | parallel),
    )
    engine = SimpleNamespace(on_workers=lambda function: [rank.call(function) for rank in ranks])
    return Weights(config, Settings(model_id="experts"), engine)


def changed(weights, called=False):
    weights.mark_stale(called)
    return weights.changed()


@pytest.fixture
def sim(monkeypatch):
    """One of two data-parallel ranks of a mixture of experts."""

    def make_config(*arguments, make=simulated.make_config):
        config = make(*arguments)
        config.parallel_config.data_parallel_size = 2
        monkeypatch.setattr(type(config.model_config), "is_moe", True)
        return config

    # The weight that decides the KV is another rank's: this rank's slice never changes.
    own_share = torch.nn.Linear(1, 1)
    monkeypatch.setattr(simulated.Worker, "get_model", lambda _: own_share)
    monkeypatch.setattr(simulated, "make_config", make_config)
    with quiet(), Simulation() as sim:
        sim.start(Shape())
        yield sim


def test_no_hit_crosses_an_update_of_another_data_parallel_ranks_experts(sim):
    sim.ask(prompt := sim.text(100))
    assert sim.ask(prompt)[0] == {"host": 99}
    sim.engine.core.collective_rpc("reload_weights", args=(1,))
    assert sim.ask(prompt)[0] == {}
    assert sim.ask(prompt)[0] == {"host": 99}


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 50])
def test_what_a_rank_saved_after_another_got_new_experts_is_taken_back(sim, steps):
    sim.ask(old := sim.text(100))
    sim.world.run_for(recent.SKEW_SECONDS + 1)
    sim.engine.workers[0].reload_weights(1)  # The other rank's update, which comes first.
    sim.submit(prompt := sim.text(100), 2)
    for _ in range(steps):
        sim.step()
    sim.engine.core.collective_rpc("reload_weights", args=(1,))
    sim.start(Shape())
    assert sim.ask(prompt)[0] == {}
    assert sim.ask(old)[0] == {"disk": 99}


def test_vllms_own_question_about_an_update_is_no_update(sim):
    sim.ask(prompt := sim.text(100))
    sim.engine.core.collective_rpc("has_incomplete_weight_update")  # For `is_inference_ready`.
    sim.start(Shape())
    sim.engine.core.collective_rpc("has_incomplete_weight_update")
    assert sim.ask(prompt)[0] == {"disk": 99}


@pytest.mark.parametrize("parallel", [{"data_parallel_size": 2}, {"enable_elastic_ep": True}])
def test_ranks_that_share_experts_take_any_call_for_an_update(ranks, parallel):
    weights = weights_of(ranks[:1], **parallel)
    assert weights.name() == weights_of(ranks).name()
    assert not changed(weights)
    assert changed(weights, called=True)
    assert weights.name() != weights_of(ranks).name()


def test_data_parallel_ranks_of_a_dense_model_see_all_their_weights(ranks):
    assert not changed(weights_of(ranks, is_moe=False, data_parallel_size=2), called=True)


@pytest.mark.parametrize("mode", ["external_lb", "hybrid_lb", "offline"])
def test_a_rank_that_misses_the_others_calls_takes_a_reset_for_an_update(ranks, mode, monkeypatch):
    monkeypatch.setenv("VLLM_DP_SIZE", "2" if mode == "offline" else "1")
    assert changed(weights_of(ranks[:1], data_parallel_size=2, **{f"data_parallel_{mode}": True}))


def test_equal_updates_of_a_ranks_own_share_do_not_make_equal_keys(ranks):
    one, other = (weights_of(ranks[:1], data_parallel_size=2) for _ in range(2))
    ranks[0].model.bias.data += 1
    assert changed(one) and changed(other)
    assert one.name() != other.name()


def test_a_rank_that_took_its_weights_from_running_ranks_has_keys_of_its_own(ranks, monkeypatch):
    from_files = weights_of(ranks, enable_elastic_ep=True)
    monkeypatch.setenv("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH", "1")
    assert weights_of(ranks, enable_elastic_ep=True).name() != from_files.name()


@pytest.mark.parametrize("data_parallel_size", [1, 2])
def test_experts_that_the_balancer_moved_are_the_same_weights(ranks, experts, data_parallel_size):
    weights = weights_of(ranks[: 2 // data_parallel_size], data_parallel_size=data_parallel_size)
    name = weights.name()
    place(ranks, BALANCED, experts)
    assert not changed(weights) and weights.name() == name


def test_updated_experts_have_one_name_wherever_they_lie(ranks, experts):
    weights, updated = weights_of(ranks), experts.clone()
    loaded, updated[2, 7] = weights.name(), 100
    place(ranks, START, updated)
    assert changed(weights) and (name := weights.name()) != loaded
    place(ranks, BALANCED, updated)
    assert not changed(weights) and weights.name() == name
    place(ranks, BALANCED, experts)
    assert changed(weights) and weights.name() == loaded


def test_experts_that_swapped_their_weights_have_changed(ranks, experts):
    weights = weights_of(ranks)
    place(ranks, START, experts[[0, 1, 3, 2]])
    assert changed(weights)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_change_of_one_replica_counts(ranks, rank):
    weights = weights_of(ranks)
    ranks[rank].model.experts[rank, 0] = 100  # Expert 0, on both ranks.
    assert changed(weights)


def test_weights_that_replaced_those_that_the_balancer_knows_count(ranks):
    weights = weights_of(ranks)
    ranks[0].model.experts = ranks[0].model.experts + 1
    assert changed(weights)
