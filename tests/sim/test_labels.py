"""Erasing by a request's label, with vLLM's scheduler, in every tier."""

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import faults
from tests.sim.run import Simulation
from ucm.store import catalog, chunk
from ucm.store.catalog import ChunkFilter, request_label
from ucm.store.features.erase import Eraser

CONTRACT = {"label": "contract"}
LOOK_ONLY = {"max_offload_tokens": 0}


def stored(sim):
    """The header of each chunk on disk and in the remote tier, by its name."""
    headers = {entry.path: entry.header for entry in catalog.entries([str(sim.disk)])}
    values = sim.world.remote.values
    return headers | {name: chunk.header_or_none(value) for name, value in values.items()}


def labelled(sim, label):
    choice = ChunkFilter(request_label=request_label(label))
    return {name for name, header in stored(sim).items() if choice.matches(header)}


@pytest.mark.parametrize("kind", ["full", "window", "mamba"])
def test_all_that_a_labelled_chat_stores_has_its_label_whoever_saved_the_text_first(kind):
    with Simulation(remote=True) as sim:
        sim.start(Shape(kind=kind))
        document = sim.text(150)
        sim.ask(document, 9)
        before = stored(sim).keys()
        sim.submit(document, 9, wishes=CONTRACT)  # vLLM's own cache has the unlabelled request's.
        sim.settle()
        _, turn = sim.ask(document, 40, wishes=CONTRACT)
        hit, _ = sim.ask(turn + sim.text(30), 9, wishes=CONTRACT)
        assert hit["host"] > len(document)
        added = stored(sim).keys() - before
        assert labelled(sim, "contract") == added
        assert added & sim.world.remote.values.keys() and added - sim.world.remote.values.keys()
        assert not any("contract" in str(header) for header in stored(sim).values())


def test_erasing_a_label_takes_its_hits_and_no_others():
    with Simulation(disk_slots=0) as sim:
        sim.start(Shape())
        document = sim.text(100)
        kinds = [{}, {"label": "other"}, CONTRACT, {"label": ["other", "contract"]}]
        assert [sim.ask(document, wishes=wishes)[0] for wishes in kinds] == [{}] * 4
        (server,) = sim.world.servers
        choice = ChunkFilter(request_label=request_label("contract"))
        assert len(server.service.feature(Eraser).erase(choice, pretend=False)) == 8
        hits = [sim.ask(document, wishes=wishes | LOOK_ONLY)[0] for wishes in kinds]
        assert hits == [{"host": 99}, {"host": 99}, {}, {}]


@pytest.mark.parametrize(
    "one, same",
    [
        ("caf\u00e9", " cafe\u0301\n"),
        ("17", 17),
        (17, 17.0),
        (["b", "a"], ["a", "b", "a"]),
        ("a", ["a"]),
        (None, []),
    ],
)
def test_two_spellings_of_a_label_share_their_chunks(one, same):
    with Simulation() as sim:
        sim.start(Shape())
        document = sim.text(100)
        sim.ask(document, wishes={"label": one})
        assert sim.ask(document, wishes={"label": same})[0] == {"host": 99}


def test_a_label_in_vllms_extra_arguments_is_the_same_label():
    with Simulation() as sim:
        sim.start(Shape())
        document = sim.text(100)
        sim.ask(document, extra_args={"ucm_label": "contract"})
        assert labelled(sim, "contract") == stored(sim).keys()
        assert sim.ask(document, wishes=CONTRACT)[0] == {"host": 99}


def test_a_request_with_a_bad_label_stores_nothing_and_the_most_labels_fit(caplog):
    bad = ["", " ", "secret" * 200, True, 1.5, 2.0**60, {"secret": 1}, [["secret"]], [None]]
    bad.append(list(range(catalog.MAX_REQUEST_LABELS + 1)))
    with Simulation() as sim:
        sim.start(Shape())
        for label in bad:
            sim.ask(sim.text(100), wishes={"label": label})
        assert not stored(sim) and faults(sim)["bad_params"] == len(bad)
        assert "secret" not in caplog.text
        sim.ask(sim.text(100), wishes={"label": ["\udc80\x1b", *range(31)]})
        assert len(labelled(sim, "30")) == len(labelled(sim, "\udc80\x1b")) == 4
