"""`ucm status`: what it opens with, its advice, its tenants, and the names of stores."""

import json
import socket

import pytest

from tests.fleet.shared_store import serving
from ucm import cli
from ucm.cli.advice import advise
from ucm.store import Client, messages
from ucm.store.accounts import Traffic
from ucm.store.catalog import salt_label
from ucm.store.protocol import Divergence, StoreStatus, TierStatus
from ucm.store.running import Store

MODEL = "[bold]my\x1b[31m model"
TOTALS = {
    ("saved_prefill_seconds",): 150_000_000,
    ("device_tokens",): 2000,
    ("asked_tokens",): 8000,
    ("hit_tokens", "disk"): 1000,
    ("hit_tokens", "memory"): 5000,
    ("missed_tokens", "absent"): 2000,
    ("absent_tokens", "new"): 400,
    ("absent_tokens", "evicted"): 1600,
}


@pytest.fixture(scope="module")
def name():
    """The name of a real store, to which an engine has reported."""
    with Client(cpu_size="8MiB", disk_size=0) as client:
        connection = client._connection
        by_tenant = {
            salt_label("small"): Traffic(1, 0, 2000, 1000, 4096),
            salt_label("large"): Traffic(3, 2000, 6000, 5000, 8192),
        }
        connection.tell(messages.Served(MODEL, by_tenant))
        connection.wait(connection.report(TOTALS), 10)
        assert client.put("a", b"x") and client.get("a")
        yield Store(connection.wire.ticket.address).name


@pytest.fixture
def status(capsys):
    def run(*flags, exits=0):
        assert cli.main(["status", *flags]) == exits
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in flags else printed.out + printed.err

    return run


def test_it_opens_with_the_time_saved_and_both_hit_rates(status, name):
    text = status("--store", name)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[1:11] == [
        "UCM has saved about 2.5 min of prefill.",
        "vLLM's own cache had 20.0% of 10,000 prompt tokens.",
        "UCM had 75.0% of the other 8,000.",
        "",
        "Prompt tokens Count Share",
        "hit in vLLM's own cache 2,000 20.0%",
        "hit in UCM: memory 5,000 50.0%",
        "hit in UCM: disk 1,000 10.0%",
        "missed: evicted 1,600 16.0%",
        "missed: new 400 4.0%",
    ]
    assert "[bold]my\\x1b[31m model 6,000 75.0% 0 B" in lines and "\x1b" not in text
    assert f"{salt_label('large')} 5,000 83.3% 0 B" in lines and "unsalted 0 - 8 KiB" in lines


def test_the_json_has_models_and_tenants_and_a_salt_or_a_hash_picks_one(status, name):
    (found,) = status("--store", name, "--json")
    assert (found["saved_prefill_seconds"], found["device_tokens"]) == (150, 2000)
    assert found["by_model"][MODEL]["hit_bytes"] == 12288 and "cpu_size" in found["advice"]
    assert list(found["by_tenant"]) == [salt_label("large"), salt_label("small"), "unsalted"]
    small = {"requests": 1, "device_tokens": 0, "asked_tokens": 2000, "hit_tokens": 1000}
    small |= {"hit_bytes": 4096, "stored_bytes": {"memory": 0}}
    for flags in (["--salt", "small"], ["--tenant", salt_label("small").upper()]):
        (found,) = status("--store", name, "--json", *flags)
        assert found["by_tenant"] == {salt_label("small"): small}
    text = status("--store", name, "--salt", "small")
    assert salt_label("small") in text and salt_label("large") not in text


@pytest.mark.parametrize("flags, cause", [(["--salt", ""], "empty"), (["--tenant", "s3cr"], "hex")])
def test_a_bad_tenant_is_refused(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["status", *flags])
    error = capsys.readouterr().err
    assert cause in error and "s3cr" not in error


def test_every_command_takes_the_name_that_the_metrics_show(status, name, capsys):
    (found,) = status("--store", name, "--json")
    label = found["metrics_label"]
    assert label == f"{socket.gethostname()}:{name}"
    assert status("--store", label, "--json")[0]["store"] == name
    for command in (["resume"], ["ls"], ["clear", "--dry-run"], ["resize", "--cpu-size", "8MiB"]):
        assert cli.main([*command, "--store", label]) == 0
    assert "run this on elsewhere" in status("--store", f"elsewhere:{name}", exits=2)


def test_a_shared_stores_label_is_taken_from_another_container_but_not_another_hosts(
    status, tmp_path_factory, monkeypatch
):
    path = tmp_path_factory.mktemp("s") / "a:b"
    with serving(path):
        label = f"{socket.gethostname()}:{path}"
        assert status("--store", label, "--json")[0]["metrics_label"] == label
        monkeypatch.setattr(socket, "gethostname", lambda: "another-container")
        assert status("--store", label, "--json")[0]["store"] == str(path)
        assert "run this on elsewhere" in status("--store", f"elsewhere:{path}", exits=2)


@pytest.mark.parametrize(
    "kind, others, expected",
    [
        ("new", {}, "Nothing to change"),
        ("partial_chunk", {}, "Nothing to change"),
        ("in_progress", {}, "send one request with a new prefix first"),
        ("evicted", {}, "a larger cpu_size"),
        (
            "evicted",
            {"estimated_hit_rates": {"memory": {"1": 0.5, "2": 0.51, "4": 0.8}}},
            "with a cpu_size of 4 GiB, about 80% would hit",
        ),
        ("changed_prefix", {"divergences": [Divergence("m", 96, 9, 500, 0)]}, "Nothing to change"),
        ("changed_prefix", {"divergences": [Divergence("m", 32, 9, 500, 450)]}, "near token 32"),
        ("not_saved", {}, "has ended since"),
        ("not_saved", {"totals": {("unsaved_requests", "paused"): 3}}, "by reason: paused 3"),
    ],
)
def test_the_advice_follows_the_largest_avoidable_miss(kind, others, expected):
    totals = {("asked_tokens",): 1000, ("missed_tokens", "absent"): 500}
    totals |= {("absent_tokens", kind): 500} | others.get("totals", {})
    tiers = {"memory": TierStatus(True, True, 0, 1 << 30)}
    assert expected in advise(StoreStatus(1, 1, 1, tiers, [], 0, [], **others | {"totals": totals}))
