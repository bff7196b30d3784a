"""Checks that all hosts of an engine have loaded the same weight files."""

from collections.abc import Callable, Sequence

from ucm import runtime
from ucm.connector.layout.groups import Rank, Unsupported
from ucm.connector.layout.parts import host_name
from ucm.connector.metadata import NameWeights
from ucm.connector.scheduler.jobs import TransferJobs

LOOK_SECONDS = 1.0  # Another host cannot wake an idle engine, so the engine steps this often.


class HostWeights:
    """Has one rank on each other host, its *relay*, hash that host's weight files."""

    def __init__(
        self, relays: Sequence[Rank], jobs: TransferJobs, wake: Callable[[float], None]
    ) -> None:
        """`wake` makes an idle engine step after a number of seconds."""
        self._jobs = {rank.host: jobs.add(NameWeights(rank), lambda _: None) for rank in relays}
        self._wake = wake
        self._look_at = 0.0

    @property
    def are_hashed(self) -> bool:
        return not any(job.pending_count for job in self._jobs.values())

    @property
    def needs_step(self) -> bool:
        return self.are_hashed or runtime.now() >= self._look_at

    def match(self, own: object) -> bool:
        """Whether every host's weights have the name `own`. It is False while one still hashes.

        Raises Unsupported if a host has other files.
        """
        if not self.are_hashed:
            if runtime.now() >= self._look_at:
                self._look_at = runtime.now() + LOOK_SECONDS
                self._wake(LOOK_SECONDS)
            return False
        for host, job in self._jobs.items():
            if not job.good:
                raise Unsupported(f"the weights on {host_name(host)} have no name: {job.reply}")
            if job.reply != own:
                raise Unsupported(f"{host_name(host)} has other weight files than the first host")
        return True
