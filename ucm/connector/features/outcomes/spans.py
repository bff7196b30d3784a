"""Adds a span with each request's outcome to the request's OpenTelemetry trace.

Import this only while vLLM's tracing is on. OpenTelemetry need not be installed otherwise.
"""

from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ucm import runtime
from ucm.connector import compat
from ucm.connector.features.outcomes.reporter import Outcome, Publisher
from ucm.connector.scheduler.state import RequestState

if TYPE_CHECKING:
    from vllm.config import VllmConfig

SPAN_NAME = "ucm_request"
FLUSH_SECONDS = 1.0  # At shutdown, the last spans get this long to reach the collector.

Attributes = dict[str, str | int | float]


class RequestSpans(Publisher):
    """Begins a request's span when it arrives, and ends it with its outcome."""

    def __init__(self, config: "VllmConfig") -> None:
        # Newer versions of vLLM set tracing up in the engine's process, and older ones do not.
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            compat.export_spans(config)
        self._provider = trace.get_tracer_provider()
        self._tracer = self._provider.get_tracer("ucm")
        self._propagator = TraceContextTextMapPropagator()

    def arrived(self, state: RequestState) -> None:
        request = state.request
        # Several connectors share one span, which the one that reports the request ends.
        if "_ucm_span" in vars(request):
            return
        parent = self._propagator.extract(request.trace_headers or {}, Context())
        span = self._tracer.start_span(
            SPAN_NAME, parent, start_time=int(request.arrival_time * 1e9)
        )
        vars(request)["_ucm_span"] = span
        if not trace.get_current_span(parent).get_span_context().is_valid:
            # vLLM's own span would begin another trace. It takes its parent from these headers,
            # which go back to it with the request's outputs.
            headers: dict[str, str] = {}
            self._propagator.inject(headers, trace.set_span_in_context(span))
            request.trace_headers = headers

    def publish(self, state: RequestState, outcome: Outcome) -> None:
        span = vars(state.request).get("_ucm_span")
        if span and span.is_recording():
            span.set_attributes(_attributes_of(outcome))
            span.end(int(outcome.time.timestamp() * 1e9))

    def close(self) -> None:
        # The engine's process ends without running the SDK's own handler for exits.
        if isinstance(self._provider, TracerProvider):
            with suppress(FutureTimeout):
                runtime.spawn(self._provider.force_flush).result(FLUSH_SECONDS)


def _attributes_of(outcome: Outcome) -> Attributes:
    """Flatten an outcome, with names such as `ucm.hit_tokens.disk`."""
    attributes: Attributes = {}
    for name, value in msgspec.structs.asdict(outcome).items():
        if isinstance(value, dict):
            attributes |= {f"ucm.{name}.{key}": count for key, count in value.items()}
        elif value is not None and name != "time":
            attributes[f"ucm.{name}"] = value
    return attributes
