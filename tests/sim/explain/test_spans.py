"""Each request's span. tests/interop has a real engine and a real collector."""

from unittest.mock import patch

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.sim.engine import Shape
from ucm.connector import compat
from ucm.store.catalog import salt_label

TRACE_ID = 0x0AF7651916CD43DD8448EB211C80319C


@pytest.fixture
def exported():
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with (
        patch.object(trace, "get_tracer_provider", lambda: provider),
        patch.object(compat, "traces_requests", lambda config: True),
    ):
        yield lambda: [span for span in exporter.get_finished_spans() if span.name == "ucm_request"]


def run(sim, prompt, traceparent):
    """Return the header from which vLLM's own span will take its parent."""
    assert sim.engine.reset()
    headers = {"traceparent": traceparent} if traceparent else None
    name = sim.submit(prompt, salt="secret", told={"trace_headers": headers})
    request = sim.engine.scheduler.requests[name]
    sim.settle()
    return request.trace_headers["traceparent"]


@pytest.mark.parametrize("connectors", [("a",), ("a", "b")])
def test_a_request_has_one_span_in_its_callers_trace(sim, exported, connectors):
    sim.start(Shape(connectors=connectors))
    traceparent = f"00-{TRACE_ID:032x}-00000000000000ab-01"
    prompt = sim.text(100)
    assert run(sim, prompt, traceparent) == run(sim, prompt, traceparent) == traceparent
    miss, hit = exported()
    assert (hit.context.trace_id, hit.parent.span_id) == (TRACE_ID, 0xAB)
    assert (miss.attributes["ucm.miss"], miss.attributes["ucm.missed_tokens.new"]) == ("new", 99)
    assert hit.attributes["ucm.hit_tokens.memory"] == 99 and "ucm.miss" not in hit.attributes
    assert hit.attributes["ucm.tenant"] == salt_label("secret") and "secret" not in hit.to_json()


@pytest.mark.parametrize("traceparent", [None, "00-garbage"])
def test_without_a_callers_trace_vllms_span_goes_into_ucms(sim, exported, traceparent):
    sim.start(Shape())
    parent_of_vllms = run(sim, sim.text(100), traceparent)
    (span,) = exported()
    assert f"-{span.context.trace_id:032x}-{span.context.span_id:016x}-" in parent_of_vllms


def test_a_trace_that_is_not_sampled_gets_no_span(sim, exported):
    sim.start(Shape())
    run(sim, sim.text(100), f"00-{TRACE_ID:032x}-00000000000000ab-00")
    assert not exported()
