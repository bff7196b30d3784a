"""How readings become Prometheus' series."""

import logging
from functools import partial

import msgspec
import prometheus_client

from ucm.metrics import Exporter
from ucm.monitor import Monitor, Readings


def test_a_label_with_spaces_stays_one_label_on_its_way_to_prometheus():
    monitor = Monitor(logging.getLogger(__name__))
    monitor.count("tier_errors", 2, labels=("a disk", "no room"))
    monitor.readings.levels["tier_up", "disk", "read", "host:/run/a b/ucm.sock"] = 1
    # vLLM sends them to its API server like this, without their types.
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(vars(monitor.take())))
    registry = prometheus_client.CollectorRegistry()
    kinds = ("Counter", "Gauge", "Histogram")
    classes = {kind: partial(getattr(prometheus_client, kind), registry=registry) for kind in kinds}
    Exporter(classes).observe(Readings(**sent))
    error = {"tier": "a disk", "kind": "no room"}
    assert registry.get_sample_value("ucm_tier_errors_total", error) == 2
    tier = {"tier": "disk", "operation": "read", "store": "host:/run/a b/ucm.sock"}
    assert registry.get_sample_value("ucm_tier_up", tier) == 1


def test_saved_prefill_is_counted_in_microseconds_and_exported_in_seconds():
    registry = prometheus_client.CollectorRegistry()
    kinds = ("Counter", "Gauge", "Histogram")
    classes = {kind: partial(getattr(prometheus_client, kind), registry=registry) for kind in kinds}
    Exporter(classes).observe(Readings(counts={("saved_prefill_seconds",): 1_500_000}))
    assert registry.get_sample_value("ucm_saved_prefill_seconds_total") == 1.5
