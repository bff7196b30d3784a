"""Runs the analyses of misses, with a little time in each step after a request's first."""

from collections.abc import Callable

from ucm import runtime
from ucm.connector.features.explain.analysis import Miss, MissAnalysis
from ucm.connector.features.explain.causes import MissCauses
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.store_link import StoreLink

STEP_SECONDS = 0.002  # One step spends this long on sending the batches of long prompts.
WAIT_SECONDS = 0.1  # A reply that is to carry an explanation waits this long for it.
MAX_ANALYSES = 1024  # With this many under way, further misses go without a cause.

OnCauses = Callable[[MissCauses], None]


class AnalysisRunner:
    """The analyses that are under way, and the thread that computes their digests."""

    def __init__(self, layout: ChunkLayout, link: StoreLink) -> None:
        self._layout = layout
        self._link = link
        self._executor = runtime.executor("digests")
        self._analyses: dict[MissAnalysis, OnCauses | None] = {}  # These are in order of admission.
        self._fresh: set[MissAnalysis] = set()  # These were added in the current step.

    def add(self, miss: Miss, on_causes: OnCauses | None) -> MissAnalysis | None:
        """Begin to analyse a miss. Without `on_causes`, the store only remembers the prompt."""
        if len(self._analyses) >= MAX_ANALYSES:
            return None
        analysis = MissAnalysis(self._layout, miss, self._executor)
        self._analyses[analysis] = on_causes
        self._fresh.add(analysis)
        return analysis

    def busy(self) -> bool:
        return bool(self._analyses)

    def is_running(self, analysis: MissAnalysis | None) -> bool:
        return analysis in self._analyses

    @property
    def has_unsent(self) -> bool:
        """Whether the store has yet to hear of some prompt, or of a part of it."""
        return any(analysis.unsent for analysis in self._analyses)

    def step(self) -> None:
        """Go on with the analyses for one step's time.

        An analysis sends its first batch in the step after its request's admission, whatever time
        is left. Any later, and the request's own saves could replace the chunks that were lost.
        """
        if self._analyses:
            self._advance(runtime.now() + STEP_SECONDS)
        self._fresh.clear()

    def hurry(self, awaited: MissAnalysis | None = None) -> None:
        """Begin all analyses now, and wait a moment for the end of the `awaited` one."""
        self._fresh.clear()
        deadline = runtime.now() + (WAIT_SECONDS if awaited in self._analyses else 0.0)
        self._advance(deadline, awaited)
        # An answer from another host cannot come before the next step.
        while awaited in self._analyses and awaited and not awaited.relayed:
            left = deadline - runtime.now()
            if left <= 0.001:
                break
            self._link.poll(left)
            self._advance(deadline, awaited)

    def abandon(self) -> None:
        """Drop all analyses. Their misses go without a cause."""
        while self._analyses:
            analysis, _ = self._analyses.popitem()
            analysis.cancel()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _advance(self, until: float, awaited: MissAnalysis | None = None) -> None:
        connection = self._link.ready
        if not connection:
            self.abandon()
            return
        has_time = True  # There is always time for one batch.
        for analysis in [each for each in self._analyses if each not in self._fresh]:
            while analysis.unsent:
                may_go_on = has_time and (analysis.is_digested or analysis is awaited)
                if analysis.begun and not may_go_on:
                    break
                analysis.send(connection)
                has_time = runtime.now() < until
            if analysis.done:
                on_causes = self._analyses.pop(analysis)
                causes = analysis.conclude() if on_causes else None
                if on_causes and causes:
                    on_causes(causes)
