"""Why a request missed, as its reply, the metrics and the store's status tell it."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import faults, side
from tests.sim.run import Simulation
from ucm.connector.features.explain import analysis, runner
from ucm.connector.features.explain.explainer import Explainer
from ucm.monitor import labelled
from ucm.store import kept_file, messages
from ucm.store.features.status import StoreReporter
from ucm.store.protocol import MAX_RECALLED

KINDS = ["full", "window", "only window", "mamba"]


def explain(sim, prompt, reply=1, salt=None, **wishes):
    """Run one request on an empty device, and return its explanation. The metrics must agree."""
    before = sim.engine.exported.copy()
    sim.world.jitter = False  # A reply waits only briefly.
    assert sim.engine.reset()
    name = sim.submit(prompt, reply, salt, wishes={"explain": True} | wishes)
    sim.settle()
    told, counted = sim.promises[name]["ucm"], sim.engine.exported - before
    reasons, causes = labelled(counted, "missed_tokens"), labelled(counted, "absent_tokens")
    assert reasons.pop("absent", 0) == sum(causes.values())
    assert told["missed_tokens"] == reasons | causes
    assert told["hit_tokens"] == labelled(counted, "hit_tokens")
    return told


def why(sim, prompt, **options):
    told = explain(sim, prompt, **options)
    return (told["miss"], told["diverged_at"]) if "diverged_at" in told else told["miss"]


def flood(sim):
    for _ in range(12):
        sim.ask(sim.text(380))


def unsaved_requests(sim):
    return labelled(side(sim).monitor.totals, "unsaved_requests")


def divergences(sim):
    return [
        each[1:] for each in sim.world.server.service.feature(StoreReporter).status().divergences
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_prompt_its_repeat_and_its_next_turn(sim, kind):
    sim.start(Shape(kind))
    first = sim.text(200)
    assert explain(sim, first)["missed_tokens"] == {"new": 199}
    again = explain(sim, first)
    assert again["miss"] is None and again["hit_tokens"]["memory"] >= 192
    _, whole = sim.ask(first, 40)
    assert why(sim, second := whole + sim.text(30)) == "new"
    assert why(sim, second + sim.text(60)) == "new"  # The client has rewritten the reply.
    assert not divergences(sim)


def test_a_next_turn_is_new_although_other_chats_went_on_from_the_same_system_prompt(sim):
    sim.start(Shape())
    system = sim.text(100)
    sim.ask(system + sim.text(60))
    sim.ask(short := system + sim.text(5))
    name = sim.submit(short + sim.text(50), wishes={"explain": True})
    sim.settle()
    told = sim.promises[name]["ucm"]
    assert (told["miss"], told["device_tokens"]) == ("new", 96)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("at", [0, 5, 20, 47, 48, 150, 270])
def test_one_changed_token_is_found_to_within_sixteen(sim, kind, at):
    sim.start(Shape(kind))
    sim.ask(prompt := sim.text(300))
    prompt[at] ^= 1
    assert why(sim, prompt) == ("changed_prefix", at // 16 * 16)


def test_a_timestamp_of_any_length_at_the_start_stands_out_from_ordinary_questions(sim):
    sim.start(Shape())
    header, rules, other_rules = sim.text(3), sim.text(250), sim.text(100)
    for length in range(4, 9):
        sim.ask(header + sim.text(length) + rules + sim.text(20))
        for _ in range(2):
            sim.ask(other_rules + sim.text(101))
    questions, (position, requests, missed, repeated) = divergences(sim)
    assert questions == (96, 9, 9 * 104, 0)
    assert (position, requests, missed) == (0, 4, 4 * 272 + 26) and repeated > 0.8 * missed


@pytest.mark.parametrize("before", [0, 70])
def test_reordered_tools(sim, before):
    sim.start(Shape())
    system, one, other = sim.text(before), sim.text(150), sim.text(141)
    sim.ask(system + one + other + sim.text(9))
    assert why(sim, system + other + one + sim.text(9)) == ("changed_prefix", before // 16 * 16)


def test_prompts_that_share_only_a_chat_templates_header_or_repeat_themselves_are_new(sim):
    sim.start(Shape())
    header = sim.text(25)
    for text in (sim.text(200), sim.text(200), sim.text(20) * 10, [7] * 200):
        assert why(sim, header + text) == "new"


def test_the_start_of_an_earlier_prompt_is_no_changed_prefix(sim):
    sim.start(Shape())
    sim.ask(prompt := sim.text(300))
    assert why(sim, prompt[:190]) == "partial_chunk"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["FLASH_ATTN", "CPU_ATTN"])
@pytest.mark.parametrize("on_device", [False, True])
def test_no_token_of_an_identical_repeat_is_new(sim, kind, backend, on_device):
    sim.start(Shape(kind, backend))
    prompt = sim.text(203)
    sim.ask(prompt)
    if not on_device:
        assert sim.engine.reset()
    name = sim.submit(prompt, wishes={"explain": True})
    sim.settle()
    told = sim.promises[name]["ucm"]
    rest = 202 - told["device_tokens"] - sum(told["hit_tokens"].values())
    stores_tails = (kind, backend) == ("full", "FLASH_ATTN")
    assert rest == (0 if stores_tails and not on_device else 10) and told["miss"] is None
    assert told["missed_tokens"] == ({"partial_chunk": rest} if rest else {})


def test_the_end_of_a_chats_last_prompt_is_not_new_in_its_next_turn(sim):
    sim.start(Shape(backend="CPU_ATTN", block=32))
    sim.ask(prompt := sim.text(176))
    told = explain(sim, prompt + sim.text(51))
    assert (told["miss"], told["missed_tokens"]) == ("new", {"partial_chunk": 16, "new": 50})


@pytest.mark.parametrize("length", [1, 2, 10, 16, 17, 31])
def test_short_prompts(sim, length):
    sim.start(Shape())
    told = explain(sim, prompt := sim.text(length))
    assert told["missed_tokens"] == ({"new": length - 1} if length > 1 else {})
    again = explain(sim, prompt)
    assert again["miss"] is None and again["missed_tokens"].keys() <= {"partial_chunk"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [24, 200])
def test_evicted(kind, length):
    with Simulation(pool_slots=40, disk_slots=0) as sim:
        sim.start(Shape(kind))
        sim.ask(prompt := sim.text(length))
        flood(sim)
        assert explain(sim, prompt)["missed_tokens"] == {"evicted": length - 1}
        assert why(sim, prompt) is None


def test_each_part_of_a_prompt_has_its_own_cause():
    with Simulation(pool_slots=40, disk_slots=0) as sim:
        sim.start(Shape())
        sim.ask(chat := sim.text(208))
        sim.ask(document := sim.text(300))
        flood(sim)
        assert explain(sim, chat + sim.text(93))["missed_tokens"] == {"evicted": 208, "new": 92}
        told = explain(sim, document[:100] + sim.text(101))
        assert told["missed_tokens"] == {"evicted": 96, "changed_prefix": 104}
        assert (told["miss"], told["diverged_at"]) == ("evicted", 96)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["paused", "no room"])
def test_not_saved(sim, kind, how):
    sim.start(Shape(kind))
    sim.settle()
    cache, prompt = sim.world.server.service.cache, sim.text(200)
    cache.paused = {"loads", "saves"} if how == "paused" else set()
    held = cache.memory.add(b"all", cache.memory.pool.size, bool) if how == "no room" else None
    sim.submit(prompt)
    sim.drain()
    cache.paused = set()
    if held:
        cache.memory.drop(held)
        cache.memory.release(held)
        assert faults(sim)["dropped_saves"]
    assert explain(sim, prompt)["missed_tokens"] == {"not_saved": 199}
    assert unsaved_requests(sim) == {"paused" if how == "paused" else "dropped": 1}


def test_a_prompt_that_was_aborted_in_its_prefill_is_not_saved_and_counted(sim):
    sim.start(Shape(batch_tokens=64))
    sim.settle()
    name = sim.submit(prompt := sim.text(300))
    sim.step()
    sim.step()
    sim.abort(name)
    sim.settle()
    assert why(sim, prompt) == "not_saved" and unsaved_requests(sim) == {"aborted": 1}


def test_a_prompt_that_ran_while_the_store_was_gone_is_counted_as_unsaved(sim):
    sim.start(Shape(batch_tokens=64))
    sim.settle()
    sim.submit(sim.text(300))
    sim.step()
    sim.kill_server()
    sim.settle()
    assert unsaved_requests(sim) == {"unavailable": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_without_faults_or_aborts_no_request_is_unsaved_and_no_token_not_saved(sim, kind):
    sim.start(Shape(kind, prefix_caching=kind == "mamba"))
    sim.settle()
    for _ in range(10):
        for _ in range(5):
            sim.random_request()
        sim.settle()
    causes = labelled(sim.engine.exported, "absent_tokens")
    assert causes["in_progress"] and "not_saved" not in causes and not unsaved_requests(sim)


def test_a_prompt_that_is_still_being_computed_is_in_progress(sim):
    sim.start(Shape(prefix_caching=False, batch_tokens=400))
    sim.settle()
    prompt = sim.text(100)
    names = [sim.submit(prompt, 20, wishes={"explain": True}) for _ in range(2)]
    sim.settle()
    assert [sim.promises[name]["ucm"]["miss"] for name in names] == ["new", "in_progress"]
    assert not unsaved_requests(sim)


def test_a_prompt_that_another_engine_is_computing_is_in_progress(sim):
    sim.start(Shape(batch_tokens=12))
    sim.settle()
    sim.world.jitter = False
    name = sim.submit(prompt := sim.text(300))
    sim.step()
    sim.step()
    reply = sim.replies.pop(name)
    first, sim.engine = sim.engine, None
    sim.start(Shape())
    name_of_second = sim.submit(prompt, wishes={"explain": True})
    sim.drain()
    assert sim.promises[name_of_second]["ucm"]["miss"] == "in_progress"
    sim.engine = first
    sim.replies[name] = reply
    sim.settle()


def ask_while_saves_are_paused(sim, prompt, **options):
    cache = sim.world.server.service.cache
    cache.paused = {"saves"}
    sim.ask(prompt, **options)
    cache.paused = set()
    return prompt


@pytest.mark.parametrize("kind", ["full", "only window"])
@pytest.mark.parametrize("allowed", [0, False, -1, 64])
def test_tokens_that_may_not_be_saved_leave_nothing_behind(kind, allowed):
    def told_after(text):
        """Return what others are told after a prompt with `text` beyond its storable tokens."""
        with Simulation() as sim:
            sim.start(Shape(kind))
            head, secret, other = sim.text(max(allowed, 0)), sim.text(200), sim.text(200)
            ending = sim.text(100)
            sim.ask(head + {"secret": secret, "other": other}[text], wishes=wishes)
            guesses = [head + secret[:100] + ending, [7, 7, 7, *secret], head + secret]
            replies = [explain(sim, guess, max_offload_tokens=0) for guess in guesses]
            return [reply | {"waited_seconds": 0} for reply in replies]

    wishes = {"max_offload_tokens": allowed}
    assert told_after("secret") == told_after("other")


def test_nothing_is_told_of_another_salts_prompts():
    with Simulation(pool_slots=40, disk_slots=0) as sim:
        sim.start(Shape())
        sim.ask(evicted := sim.text(200), salt="a")
        unsaved = ask_while_saves_are_paused(sim, sim.text(200), salt="a")
        flood(sim)
        sim.ask(kept := sim.text(200), salt="a")
        cases = [evicted, unsaved, kept[:100] + sim.text(100), sim.text(4) + kept]
        for number, prompt in enumerate(cases):
            for salt in (f"b{number}", None)[: 1 + (number < 3)]:
                told = explain(sim, prompt, salt=salt, max_offload_tokens=0)
                assert told["missed_tokens"] == {"new": len(prompt) - 1}
                assert "diverged_at" not in told
        assert [why(sim, prompt, salt="a") for prompt in cases] == [
            "evicted",
            "not_saved",
            ("changed_prefix", 96),
            ("changed_prefix", 0),
        ]


def test_engines_on_one_store_know_each_others_prompts(sim):
    sim.start(Shape())
    sim.ask(prompt := sim.text(200))
    first, sim.engine = sim.engine, None
    sim.start(Shape())
    assert why(sim, prompt[:100] + sim.text(100)) == ("changed_prefix", 96)
    second, sim.engine = sim.engine, first
    assert why(sim, prompt[:100] + sim.text(100)) == ("changed_prefix", 96)
    assert divergences(sim) == [(96, 2, 206, 0)] and second is not first


@pytest.mark.parametrize("max_age, cause", [(0, ("changed_prefix", 96)), (9000, "new")])
def test_the_history_outlasts_a_killed_store_on_its_disk_unless_chunks_must_age(max_age, cause):
    with Simulation(max_age=max_age) as sim:
        sim.start(Shape())
        sim.ask(prompt := sim.text(200))
        sim.world.run_for(kept_file.WRITE_SECONDS + 1)
        sim.start(Shape())
        sim.world.run_for(1)
        assert why(sim, prompt[:100] + sim.text(100)) == cause
        told = explain(sim, prompt)
        assert told["hit_tokens"] == {"memory": 96, "disk": 103} and told["waited_seconds"] > 0


def test_a_long_prompt_is_told_in_batches_over_several_steps(sim, monkeypatch):
    monkeypatch.setattr(analysis, "BATCH_TOKENS", 48)
    monkeypatch.setattr(runner, "STEP_SECONDS", 0)
    sim.start(Shape())
    sim.ask((prompt := sim.text(384))[:64])
    ask_while_saves_are_paused(sim, prompt)
    assert explain(sim, prompt)["missed_tokens"] == {"not_saved": 319}
    assert why(sim, prompt[:250] + sim.text(130)) == ("changed_prefix", 240)


def test_the_other_reasons_are_told_too(sim):
    sim.start(Shape(recomputes=True))
    sim.ask(prompt := sim.text(200))
    assert why(sim, prompt, max_load_tokens=0) == "not_wanted"
    sim.engine.workers[0].links[0].faults, sim.engine.has_failed_loads = 2, True
    told = explain(sim, prompt)
    assert (told["miss"], told["hit_tokens"]) == ("unreadable", {})
    sim.world.server.service.cache.paused = {"loads"}
    assert why(sim, prompt) == "paused"


def test_a_hit_tells_the_history_nothing_and_a_miss_only_after_its_first_step(sim, monkeypatch):
    sent, send = [], analysis.MissAnalysis.send
    monkeypatch.setattr(analysis.MissAnalysis, "send", lambda *args: sent.append(send(*args)))
    sim.start(Shape())
    name = sim.submit(prompt := sim.text(100), 3)
    while not sim.replies[name][2]:
        assert not sent
        sim.step()
    sim.settle()
    assert sim.ask(prompt)[0] == {"host": 99} and len(sent) == 1 and not sim.promises[name]


def test_a_reply_waits_only_briefly_for_a_store_that_has_stopped(sim, monkeypatch):
    def stop_first(*args, send=analysis.MissAnalysis.send):
        sim.world.server.stopped_until = sim.world.time + 3
        send(*args)

    monkeypatch.setattr(analysis.MissAnalysis, "send", stop_first)
    sim.start(Shape())
    sim.settle()
    began, name = sim.world.time, sim.submit(sim.text(100), wishes={"explain": True})
    while sim.replies:
        sim.step()
    assert sim.promises[name]["ucm"]["miss"] == "absent" and sim.world.time - began < 1
    sim.settle()


def test_the_thread_does_not_digest_again_what_the_engine_could_not_wait_for(sim, monkeypatch):
    def counted(prompt, start, stop, digest=analysis.digest):
        digested.append(start)
        return digest(prompt, start, stop)

    digested = []
    monkeypatch.setattr(analysis, "digest", counted)
    sim.start(Shape())
    (explainer,) = side(sim).observers.of_kind(Explainer)
    with ThreadPoolExecutor(1) as thread:
        explainer._runner._executor = thread
        is_free = Event()
        thread.submit(is_free.wait)
        try:
            sim.ask(sim.text(100))
        finally:
            is_free.set()
    assert digested == [0]


def test_a_store_that_refuses_the_question_costs_only_the_cause(sim, monkeypatch):
    def with_too_many_marks(*arguments, recall=messages.Recall):
        return recall(*arguments[:3], bytes(MAX_RECALLED + 1))

    sim.start(Shape())
    monkeypatch.setattr(analysis, "messages", SimpleNamespace(Recall=with_too_many_marks))
    for _ in range(3):
        name = sim.submit(prompt := sim.text(100), wishes={"explain": True})
        sim.settle()
        assert sim.promises[name]["ucm"]["missed_tokens"] == {"absent": 99}
    assert sim.ask(prompt)[0] == {"host": 99}
    assert sim.world.server.service.monitor.faults == Counter(refused_calls=3)


@pytest.mark.parametrize(
    "given, told, bad",
    [("true", True, 0), (1.0, True, 0), (False, False, 0), ("False", False, 0), ([1], False, 1)],
)
def test_explain_as_clients_and_routers_write_it(sim, given, told, bad):
    sim.start(Shape())
    name = sim.submit(sim.text(40), wishes={"explain": given})
    sim.settle()
    assert bool(sim.promises[name]) == told and faults(sim)["bad_params"] == bad
