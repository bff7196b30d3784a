"""The worker side that the connectors in legacy.py and plugin.py have in common."""

from typing import Any

from ucm.connector import compat, connector
from ucm.connector.connector import guarded
from ucm.connector.metadata import ConnectorMetadata, WorkerMetadata


class SchedulerReportsLoads(connector.UCMConnector):
    """A connector whose workers never tell vLLM that a load has ended.

    The model runner might lose that report. The scheduler side learns of the end from the job's
    results anyway, so a subclass tells vLLM from there. The workers only have to drop their own
    record of ended loads, which would otherwise grow for ever.
    """

    def get_transfer_results(self, finished_req_ids: set[str]) -> compat.TransferResults:
        return compat.TransferResults()

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        self._forget_ended_loads()
        return super().build_connector_worker_meta()

    def run_jobs(self, metadata: ConnectorMetadata, drain: bool) -> Any:
        self._forget_ended_loads()
        return super().run_jobs(metadata, drain)

    @guarded()
    def _forget_ended_loads(self) -> None:
        self._worker.take_ended_loads()
