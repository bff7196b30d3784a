"""KV events and the log line, on every version of vLLM."""

import pytest

from tests.sim.engine import Shape
from tests.sim.run import Simulation
from tests.sim.versions import MINOR, PATCH
from tests.versions.router import Router
from ucm.connector.scheduler import stats


def run(sim, prompt, **options):
    sim.submit(prompt, **options)
    sim.settle()
    return Router(sim.engine.events).media


if MINOR > 9:  # 0.9.1 takes no events from a connector.

    @pytest.mark.parametrize("salt", [None, "tenant"])
    def test_events_name_the_blocks_as_vllm_does(sim, salt):
        sim.start(Shape(events=True))
        media = run(sim, prompt := sim.text(130), salt=salt)
        assert len(media["GPU"]) == 8 and media["CPU"] == media["STORAGE"] == media["GPU"]
        media = run(sim, prompt[:48] + sim.text(50), salt=salt)  # It diverges within a chunk.
        assert len(media["GPU"]) == 11 and media["CPU"] == media["STORAGE"] == media["GPU"]
        assert sim.engine.reset()
        assert len(run(sim, prompt, salt=salt)["STORAGE"]) == 8

    @pytest.mark.parametrize("drafts", [None, "eagle"])
    @pytest.mark.parametrize("shared", [16, 48, 55, 64 + 48, 64 + 63])
    def test_a_prompt_that_diverges_within_a_chunk_hits_what_the_events_predict(shared, drafts):
        with Simulation(chunk_tokens=64) as sim:
            sim.start(Shape(events=True, prefix_caching=False, drafts=drafts))
            sim.submit(prompt := sim.text(200))
            sim.settle()
            # A draft's KV depends on the next token too.
            expected = (shared - bool(drafts)) // 16 * 16
            other = prompt[:shared] + [token ^ 1 for token in prompt[shared:]]
            for salt, hit in (("other", 0), (None, expected)):
                sim.submit(other, salt=salt)
                sim.settle()
                assert sim.counts["host"] == sim.counts["skipped"] == hit

    def test_the_first_blocks_of_a_chunk_are_read_from_disk_unless_it_is_damaged(sim):
        sim.start(Shape(events=True, prefix_caching=False))
        sim.submit(prompt := sim.text(130))
        for damaged, expected in ((False, 16), (True, 0)):
            sim.settle()
            sim.erase_memory()
            for file in sim.disk.glob("*/*/*.ucm") if damaged else ():
                file.write_bytes(bytes(file.stat().st_size))
            before = sim.counts.copy()
            sim.submit(prompt[:20] + sim.text(50))
            sim.settle()
            assert (sim.counts - before)["disk"] == (sim.counts - before)["skipped"] == expected

    def test_events_follow_evictions_and_a_restart_of_the_store():
        with Simulation(pool_slots=8, disk_slots=20) as sim:
            sim.start(Shape(events=True))
            for _ in range(8):
                media = run(sim, sim.text(128))
            assert (len(media["CPU"]), len(media["STORAGE"])) == (2 * 8, 2 * 20)
            sim.kill_server()
            run(sim, sim.text(5))
            sim.world.run_for(3)
            media = run(sim, sim.text(5))
            assert not media["CPU"] and len(media["STORAGE"]) > 30


def test_a_vllm_without_connector_metrics_gets_a_log_line(sim, monkeypatch):
    lines = []
    monkeypatch.setattr(stats.log, "info", lambda text, *values: lines.append(text % values))
    sim.start(Shape())
    sim.ask(prompt := sim.text(97))
    sim.world.run_for(stats.LOG_SECONDS)
    sim.ask(prompt)
    last = "UCM so far: 50.0% of 192 tokens hit; hits: memory 96; misses: absent 96"
    assert [line for line in lines if "so far" in line][-1:] == [last] * ((MINOR, PATCH) < (11, 1))
