"""Runs the inquiries into misses, in a little of each step after a request's first."""

from collections.abc import Callable

from ucm import runtime
from ucm.connector.features.explain.analysis import Miss, MissAnalysis
from ucm.connector.features.explain.causes import Verdict
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.store_link import StoreLink

STEP_SECONDS = 0.002  # For sending the parts of long prompts.
WAIT_SECONDS = 0.1  # For a verdict that a reply is to carry.
MAX_INQUIRIES = 1024  # Under way. Further misses go without a cause.

OnVerdict = Callable[[Verdict], None]


class Explainer:
    def __init__(self, layout: ChunkLayout, link: StoreLink) -> None:
        self._layout, self._link = layout, link
        self._lane = runtime.lane("digests")
        self._inquiries: dict[MissAnalysis, OnVerdict | None] = {}  # In order of admission.
        self._fresh: set[MissAnalysis] = set()  # Of the requests that this step has admitted.

    def add(self, miss: Miss, on_verdict: OnVerdict | None) -> MissAnalysis | None:
        """Without `on_verdict`, the store only remembers the prompt."""
        if len(self._inquiries) >= MAX_INQUIRIES:
            return None
        inquiry = MissAnalysis(self._layout, miss, self._lane)
        self._inquiries[inquiry] = on_verdict
        self._fresh.add(inquiry)
        return inquiry

    def busy(self) -> bool:
        return bool(self._inquiries)

    def step(self) -> None:
        """An inquiry begins in the step after its request's admission, whatever time is left: that
        is before the request's own saves replace what was lost."""
        self._advance(runtime.now() + STEP_SECONDS)
        self._fresh.clear()

    def hurry(self, awaited: MissAnalysis | None = None) -> None:
        """Begin all inquiries now, and wait for the end of one."""
        self._fresh.clear()
        deadline = runtime.now() + (WAIT_SECONDS if awaited in self._inquiries else 0.0)
        self._advance(deadline, awaited)
        while awaited in self._inquiries and (left := deadline - runtime.now()) > 0.001:
            if awaited and awaited.relayed:  # Its answer cannot come before the next step.
                break
            self._link.poll(left)
            self._advance(deadline, awaited)

    def close(self) -> None:
        self._lane.shutdown(wait=False, cancel_futures=True)

    def _advance(self, until: float, awaited: MissAnalysis | None = None) -> None:
        if not (connection := self._link.ready):
            return self._inquiries.clear()
        has_time = True  # For one part at least.
        for inquiry in [each for each in self._inquiries if each not in self._fresh]:
            on_verdict = self._inquiries[inquiry]
            try:
                while inquiry.unsent:
                    may_go_on = has_time and (inquiry.is_digested or inquiry is awaited)
                    if inquiry.begun and not may_go_on:
                        break
                    inquiry.send(connection)
                    has_time = runtime.now() < until
            except Exception:
                del self._inquiries[inquiry]  # Or it would fail again in every step.
                raise
            if inquiry.done:
                del self._inquiries[inquiry]
                if on_verdict and (verdict := inquiry.conclude()):
                    on_verdict(verdict)
