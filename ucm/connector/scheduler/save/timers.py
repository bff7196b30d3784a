"""Which requests the SavePlanner must see in which step. Most steps of decoding need none."""

from collections.abc import Collection

from ucm.connector.scheduler.state import RequestState

# The KV of decoded tokens is saved in rounds, this many steps apart. Much of a save's cost lies in
# waking the store and the workers' threads, which a round does once for all its saves.
ROUND_STEPS = 32


class SaveTimers:
    """Each request has at most one timer, which counts steps."""

    def __init__(self) -> None:
        self._step = 0  # The number of the next step to be taken.
        self._by_step: dict[int, dict[RequestState, None]] = {}
        self._steps: dict[RequestState, int] = {}

    def set(self, state: RequestState, steps: int = 0, may_wait: bool = False) -> None:
        """Make the request due in the next step to be taken, or `steps` after that.

        A request that `may_wait` is put off further, to the next round.
        """
        self.cancel(state)
        step = self._step + steps
        if may_wait:
            step += -step % ROUND_STEPS
        self._steps[state] = step
        self._by_step.setdefault(step, {})[state] = None

    def cancel(self, state: RequestState) -> None:
        step = self._steps.pop(state, None)
        if step in self._by_step:
            self._by_step[step].pop(state, None)

    def take(self) -> Collection[RequestState]:
        """Return the requests that are due in this step. Call this once in each step."""
        self._step += 1
        return self._by_step.pop(self._step - 1, ())
