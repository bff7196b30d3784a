"""What changed between two starts, an earlier generation that is read on trial, and resets."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tests.command_line import ucm
from tests.generations.forgery import audited, forge_all
from tests.sim.engine import Shape
from tests.sim.helpers import faults, keys_of
from tests.sim.versions import KINDS
from ucm.connector.features.audit import audit, registration
from ucm.connector.keys import manager
from ucm.connector.keys.identity import canonical, describe_engine


@contextmanager
def upgraded_vllm():
    def describe(*arguments):
        return canonical(json.loads(describe_engine(*arguments)) | {"vllm": "99.0"})

    with patch.object(manager, "describe_engine", describe):
        yield


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr(registration.log, "warning", lambda text, *a, **_: lines.append(text % a))
    return lines


def stored(sim, shape, *lengths):
    """Have an engine store prompts of these lengths. Return them, and its generation's name."""
    sim.start(shape)
    prompts = [sim.text(length) for length in lengths]
    for prompt in prompts:
        sim.ask(prompt)
    return *prompts, keys_of(sim).generation.name


def test_start_up_names_what_differs_and_the_old_generation_can_be_cleared(sim, warnings):
    prompt, old = stored(sim, Shape(), 100)
    sim.start(Shape())
    assert sim.ask(prompt)[0] == {"disk": 99} and not warnings
    with upgraded_vllm():
        _, new = stored(sim, Shape(), 40)
        sim.start(Shape())
        sim.stop()
    (line,) = warnings
    assert f"begins generation {new}" in line and old in line and '-> "99.0")' in line

    def listed():
        (row,) = ucm("ls", "--json", "--disk-path", sim.disk).json
        return {each["name"]: (each["chunks"], each["follows"]) for each in row["generations"]}

    assert listed() == {old: (4, None), new: (2, old)}
    assert f"{new} differs from {old} in vllm" in ucm("ls", "--disk-path", sim.disk).stdout
    ucm("clear", "--yes", "--disk-path", sim.disk, "--generation", "old", exits=2)
    ucm("clear", "--yes", "--disk-path", sim.disk, "--generation", old)
    assert listed() == {new: (2, None)}


@pytest.mark.parametrize("kind", KINDS)
def test_an_earlier_generation_is_served_only_as_far_as_it_was_compared(sim, kind, monkeypatch):
    monkeypatch.setattr(audit, "EARLIER_RATE", 0)
    first, short, long, old = stored(sim, Shape(kind), 230, 120, 300)
    sim.settings["earlier_generation"] = old
    with upgraded_vllm():
        sim.start(Shape(kind))
        sim.settle()
        assert sim.ask(first)[0] == {} and list(audited(sim)) == ["match"]
        assert sim.ask(short)[0]["disk"] >= 96
        assert sim.ask(long)[0] == {}


def test_it_is_dropped_at_the_first_mismatch_and_keeps_its_chunks(sim):
    first, second, old = stored(sim, Shape(), 200, 100)
    sim.stop()
    forge_all(sim)
    files = set(sim.disk.glob("*/*/*.ucm"))
    sim.settings["earlier_generation"] = old
    with upgraded_vllm():
        sim.start(Shape())
        sim.settle()
        assert sim.ask(first)[0] == {} and faults(sim)["dropped_generations"] == 1
        compared = audited(sim)
        assert sim.ask(second)[0] == {} and audited(sim) == compared
        assert sim.ask(first)[0] == {"host": 199}
    assert files < set(sim.disk.glob("*/*/*.ucm"))


@pytest.mark.parametrize("change", [{"model_id": "tuned"}, {"earlier_generation": "00000000"}])
def test_other_weights_and_an_unknown_generation_are_never_read(sim, change):
    prompt, old = stored(sim, Shape(), 100)
    sim.settings |= {"earlier_generation": old} | change
    with upgraded_vllm():
        sim.start(Shape())
        sim.settle()
        assert sim.ask(prompt)[0] == {} and not audited(sim)
        assert faults(sim)["dropped_generations"] == 1


def test_a_reset_of_the_external_cache_holds_for_this_engine_alone(sim):
    prompt, _ = stored(sim, Shape(), 100)
    assert sim.engine.core.reset_prefix_cache(False, True)
    assert [sim.ask(prompt)[0] for _ in range(2)] == [{}, {"host": 99}]
    sim.engine = None
    sim.start(Shape())
    assert sim.ask(prompt)[0] == {"host": 99}


def test_a_sleep_keeps_the_cache(sim):
    prompt, _ = stored(sim, Shape(), 100)
    sim.sleep()
    assert sim.ask(prompt)[0] == {"host": 99}
