"""How far hits reach and what they cost. The stand-in checks every byte that a request reads."""

from dataclasses import replace

import pytest
from vllm.v1.kv_cache_layout import KVCacheLayout

from tests.sim.engine import Shape
from tests.sim.helpers import start_on_a_used_store
from tests.sim.run import Simulation
from tests.sim.versions import KINDS, RUNNERS
from ucm.connector.keys.manager import OtherRoot
from ucm.connector.worker.worker import Worker
from ucm.store import chunk

ROW = 8  # The bytes of one token in one head of one layer.


@pytest.fixture
def moved(monkeypatch):
    """Count the bytes that each rank moves, for loads (False) and for saves (True)."""
    counts, shares = {False: {}, True: {}}, Worker._rank_slices

    def counted(worker, moves, saving):
        for each in moves:
            planes = worker._planes[each.group, worker._parts[each.group]]
            if layout := planes and (planes.save if saving else planes.load):
                before = counts[saving].get(worker, 0)
                counts[saving][worker] = before + each.count_rows * layout.row_bytes
        return shares(worker, moves, saving)

    monkeypatch.setattr(Worker, "_rank_slices", counted)
    return counts


def stored_bytes(sim):
    files = sim.disk.glob("*/*/*.ucm")
    return sum(
        chunk.verify(memoryview(f.read_bytes()), bytes.fromhex(f.stem)).length for f in files
    )


@pytest.mark.parametrize("runner", RUNNERS, ids="V{}".format)
@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_and_its_reply_hit_from_memory_and_after_a_restart(
    sim, kind, asynchronous, runner
):
    shape = Shape(kind, runner=runner, asynchronous=asynchronous, blocks=200)
    # Only full attention in token rows goes past the last whole block.
    alignment = {"full": 1, "mla": 1, "two block sizes": 32}.get(kind, 16)
    sim.start(shape)
    prompt = sim.text(205)
    loaded, whole = sim.ask(prompt, 60)
    assert loaded == {}
    assert sim.ask(prompt)[0] == {"host": 204 // alignment * alignment}
    sim.start(shape)
    assert sim.ask(whole + sim.text(5))[0] == {"disk": 264 // alignment * alignment}


@pytest.mark.parametrize("drafts", ["ngram", "eagle"])
def test_speculation_stores_accepted_tokens_and_the_drafts_layers(sim, drafts):
    shape = Shape(drafts=drafts, asynchronous=drafts == "eagle", prefix_caching=False)
    sim.start(shape)
    _, whole = sim.ask(sim.text(100), 50)
    sim.start(shape)
    # The reply's last token has KV if it was an accepted draft, and its key needs no later one.
    assert sim.ask(whole + sim.text(5))[0]["disk"] in (149, 150 if drafts == "ngram" else 149)
    # A draft's KV for a token depends on the next one, so with another there the hit is shorter.
    other = [*whole[:96], whole[96] ^ 1, *sim.text(9)]
    assert sim.ask(other)[0] == {"host": 64 if drafts == "eagle" else 96}


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "CPU_ATTN"], ids=["plain", "packed"])
def test_a_prompt_of_whole_blocks_leaves_one_token_to_compute(sim, backend):
    sim.start(Shape(backend=backend))
    sim.ask(prompt := sim.text(96))
    assert sim.ask(prompt)[0] == {"host": 95}


def test_a_partly_filled_packed_page_is_never_stored(sim):
    sim.start(Shape(backend="CPU_ATTN"))
    sim.ask(prompt := sim.text(95))
    assert sim.ask(prompt)[0] == {"host": 80}
    assert stored_bytes(sim) == 80 * 4 * 2 * ROW


def test_a_block_that_fills_in_the_last_step_is_saved(sim):
    sim.start(Shape(backend="CPU_ATTN", asynchronous=True))
    _, whole = sim.ask(sim.text(60), 5)
    assert sim.ask(whole)[0] == {"host": 64}


@pytest.mark.parametrize(
    "changes",
    [
        *({"layout": layout.name} for layout in KVCacheLayout),
        {"block": 32},
        {"block": 32, "split": 2},
        {"tp": 2},
        {"tp": 8},
        {"tp": 2, "pp": 2},
    ],
    ids=str,
)
def test_plain_chunks_do_not_depend_on_how_the_engine_lays_them_out(sim, changes):
    one = Shape(kv_heads=4)
    first, second = sim.text(150), sim.text(150)
    sim.start(one)
    sim.ask(first)
    sim.start(replace(one, **changes))
    assert sim.ask(first)[0] == {"disk": 149}
    sim.ask(second)
    sim.start(one)
    assert sim.ask(second)[0] == {"disk": 149}


@pytest.mark.parametrize("blocks, kv_heads", [(2, 1), (2, 2), (4, 4)])
def test_a_block_count_that_equals_another_dimension_is_no_trap(sim, blocks, kv_heads):
    sim.start(Shape(block=512, blocks=blocks, kv_heads=kv_heads))
    sim.ask(prompt := sim.text(100))
    assert sim.ask(prompt)[0] == {"host": 99}


@pytest.mark.parametrize("changes", [{"block": 32}, {"tp": 2}, {"backend": "ANOTHER"}], ids=str)
def test_the_pages_of_an_unknown_backend_serve_only_the_same_set_up(sim, changes):
    shape = Shape(backend="UNKNOWN")
    sim.start(shape)
    sim.ask(prompt := sim.text(150))
    sim.start(replace(shape, **changes))
    assert sim.ask(prompt)[0] == {}
    sim.start(shape)
    assert sim.ask(prompt)[0] == {"disk": 144}


@pytest.mark.parametrize("kind", ["mla", "full"], ids=["MLA", "repeated heads"])
def test_replicas_are_stored_once_and_the_ranks_share_the_work(sim, moved, kind):
    sim.start(Shape(kind, kv_heads=1, tp=4))
    sim.ask(sim.text(128))
    assert stored_bytes(sim) == 128 * 4 * ROW
    assert list(moved[True].values()) == [128 * ROW] * 4


def test_a_chunk_that_one_rank_could_not_save_does_not_count(sim, monkeypatch):
    sim.start(Shape(tp=2))
    sim.settle()
    broken = sim.engine.workers[1].connector
    with monkeypatch.context() as patch:
        patch.setattr(broken._worker._transfers, "save", lambda *_: 1 / 0)
        sim.submit(prompt := sim.text(100))
        sim.drain()
    assert broken.monitor.totals.pop(("faults", "failed_saves"))
    assert sim.ask(prompt)[0] == {}
    assert sim.ask(prompt)[0] == {"host": 99}


@pytest.mark.parametrize(
    "kind, per_token, fixed",
    [
        ("window", 2 * 2 * ROW, 39 * 2 * 2 * ROW),
        ("chunked", 2 * 2 * ROW, 0),
        ("mamba", 2 * 2 * ROW, 2 * 16),
    ],
)
def test_a_hybrid_hit_loads_little_more_than_it_needs(sim, moved, kind, per_token, fixed):
    sim.start(Shape(kind))
    sim.ask(prompt := sim.text(290))
    assert sim.ask(prompt)[0] == {"host": 288}
    needed = 288 * per_token + fixed
    assert needed <= sum(moved[False].values()) <= 1.1 * needed


@pytest.mark.parametrize("kind, each", [("window", 48 * 2 * 2 * ROW), ("mamba", 2 * 16)])
def test_a_window_or_state_is_kept_at_checkpoints_and_ends_only(sim, kind, each):
    sim.start(Shape(kind, batch_tokens=64))
    _, whole = sim.ask(sim.text(330), 60)
    # One is kept every 128 tokens, which here includes the reply's end, and at the prompt's end.
    assert stored_bytes(sim) == 384 * 2 * 2 * ROW + 4 * each
    for shared, expected in [(100, 0), (250, 128), (300, 256), (340, 320), (390, 384)]:
        assert sum(sim.ask(whole[:shared] + sim.text(3))[0].values()) == expected


def test_a_hit_ends_where_every_group_has_its_chunks(sim):
    sim.start(shape := Shape("window"))
    sim.ask(prompt := sim.text(200))
    full = sim.engine.connectors[0]._scheduler.planner._layout.full
    sim.stop()
    for file in sim.disk.glob("*/*/*.ucm"):
        header = chunk.verify(memoryview(file.read_bytes()), bytes.fromhex(file.stem))
        if header.description["group"] not in full and header.description["tokens"] == 16:
            file.unlink()  # Each window of 48 tokens begins with such a chunk.
    sim.start(shape)
    assert sim.ask(prompt)[0] == {}
    assert sum(sim.ask(prompt)[0].values()) == 192


def test_only_the_blocks_past_a_device_hit_are_loaded(sim, moved):
    sim.start(Shape())
    sim.ask(prompt := sim.text(200))
    sim.ask(prompt[:49])  # This leaves one and a half chunks on the device.
    moved[False].clear()
    sim.submit(prompt)
    sim.settle()
    assert list(moved[False].values()) == [(200 - 48) * 4 * 2 * ROW]


def test_a_hit_larger_than_the_pool_is_shortened():
    with Simulation(pool_slots=8) as sim:
        sim.start(Shape())
        sim.ask(prompt := sim.text(352))
        sim.start(Shape())
        assert sim.ask(prompt)[0] == {"disk": 6 * 32}
        assert sim.engine.connectors[0].monitor.faults["shortened_hits"]


@pytest.mark.parametrize("pool, disk, tier", [(12, 0, "host"), (400, 12, "disk")])
def test_a_prompt_is_evicted_from_its_end(pool, disk, tier):
    with Simulation(pool_slots=pool, disk_slots=disk) as sim:
        sim.start(shape := Shape(batch_tokens=64))
        sim.ask(prompt := sim.text(256))
        sim.ask(sim.text(256))
        if disk:
            sim.start(shape)
        assert sim.ask(prompt)[0] == {tier: 4 * 32}


@pytest.mark.parametrize("device", [False, True], ids=["from memory", "from the device"])
def test_a_prefix_that_is_hot_above_stays_on_disk(device):
    with Simulation(disk_slots=16) as sim:
        sim.start(Shape())
        hot = sim.text(129)
        for _ in range(10):
            sim.submit(hot) if device else sim.ask(hot)
            sim.settle()
            sim.submit(sim.text(128))
            sim.settle()
        sim.start(Shape())
        assert sim.ask(hot)[0] == {"disk": 128}


@pytest.mark.parametrize("kind", ["full", "window"])
def test_memory_learns_to_keep_chats_among_documents_that_never_come_back(kind):
    with Simulation(pool_slots=100, disk_slots=0) as sim:
        sim.start(Shape(kind, batch_tokens=400))
        chats, hits = [sim.text(70) for _ in range(3)], []
        for _ in range(12):
            hits.append(0)
            for number in range(len(chats)):
                loaded, chats[number] = sim.ask(chats[number] + sim.text(10), 9)
                hits[-1] += bool(loaded)
                for _ in range(4):  # A round of these is more than the pool holds.
                    sim.ask(sim.text(380))
        assert hits[1] < 3 and hits[-3:] == [3, 3, 3]


@pytest.mark.parametrize("under_own_keys", [0, 64, 200])
def test_the_longer_hit_counts_where_an_engine_also_reads_an_older_root(sim, under_own_keys):
    start_on_a_used_store(sim, Shape())
    keys = sim.engine.connectors[0]._scheduler.keys
    prompt, own, former = sim.text(200), keys.root, bytes(32)
    sim.ask(prompt, wishes={"max_offload_tokens": under_own_keys})
    keys.root = former
    sim.ask(prompt[:150])
    keys.root, keys.other_roots = own, [OtherRoot(former)]
    assert sim.ask(prompt)[0] == {"host": 199 if under_own_keys == 200 else 150}
    keys.other_roots = []
    assert sim.ask(prompt)[0] == {"host": 199}
