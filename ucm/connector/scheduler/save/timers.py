"""Which requests the SavePlanner must see in which step. Most steps of decoding need none."""

from collections.abc import Collection

from ucm.connector.scheduler.state import RequestState

# What requests decode is saved in rounds, so many steps apart. Much of a save's cost lies in waking
# the store and the workers' threads, which all saves of a round share.
ROUND_STEPS = 32


class SaveTimers:
    def __init__(self) -> None:
        self._step = 0  # The number of the next step to be taken.
        self._by_step: dict[int, dict[RequestState, None]] = {}
        self._steps: dict[RequestState, int] = {}

    def set(self, state: RequestState, steps: int = 0, may_wait: bool = False) -> None:
        """For the next step to be taken, or so many after it. One that `may_wait` is put off to the
        next round."""
        self.cancel(state)
        step = self._step + steps
        if may_wait:
            step += -step % ROUND_STEPS
        self._steps[state] = step
        self._by_step.setdefault(step, {})[state] = None

    def cancel(self, state: RequestState) -> None:
        self._by_step.get(self._steps.pop(state, -1), {}).pop(state, None)

    def take(self) -> Collection[RequestState]:
        """Those that are due in this step."""
        self._step += 1
        return self._by_step.pop(self._step - 1, ())
