"""The connector for a vendor's plugin on vLLM 0.32 or newer.

A plugin's model runner may not pass on a connector's reports. vllm-gaudi's does so only in a step
that computes nothing, so on a busy engine no transfer would ever be heard to end. Until a runner
has shown that it passes them on, the scheduler side asks the ranks itself, between steps.
"""

from typing import Any

from vllm.v1.outputs import KVConnectorOutput

from ucm.connector import compat, connector
from ucm.connector.connector import guarded
from ucm.connector.metadata import ConnectorMetadata, WorkerMetadata
from ucm.connector.patches.rollback import restart_loading_requests
from ucm.connector.patches.wrapping import before, expect


class UCMConnector(connector.UCMConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        self._runner_reports = False  # It has passed reports on in a step that computed.
        self._ended_loads: dict[str, bool] = {}  # By request id: whether the load was good.
        super().__init__(vllm_config, role, kv_cache_config)
        if not self._startup:
            return
        host = self._engine.scheduler
        expect(type(host), "_handle_failed_recving", ("failed_req_ids",))
        expect(type(host), "_update_from_kv_xfer_finished", ("kv_connector_output",))
        before(host, "schedule", (), self._before_schedule)
        outputs = ("scheduler_output", "model_runner_output")
        before(host, "update_from_output", outputs, self._watch_runner)
        self._engine.patches.append("reports from all ranks")

    # The scheduler side.

    def has_pending_push_work(self) -> bool:
        return bool(self._ended_loads) or super().has_pending_push_work()

    def _start_scheduler(self, manager: Any) -> None:
        super()._start_scheduler(manager)
        if self._active:
            self._scheduler.loads.on_load_end = self._note_ended_load

    def _note_ended_load(self, request_id: str, good: bool) -> None:
        self._ended_loads[request_id] = good

    @guarded()
    def _watch_runner(self, scheduler_output: Any, model_runner_output: Any) -> None:
        output = model_runner_output.kv_connector_output
        if scheduler_output.total_num_scheduled_tokens and output:
            self._runner_reports |= output.kv_connector_worker_meta is not None

    @guarded()
    def _before_schedule(self) -> None:
        jobs = self._scheduler.jobs
        if not self._runner_reports and any(job.sent for job in jobs):
            jobs.exchange(ConnectorMetadata())
        if not self._ended_loads:
            return
        ended, self._ended_loads = self._ended_loads, {}
        host = self._engine.scheduler
        restart_loading_requests(host, {name for name, good in ended.items() if not good})
        host._update_from_kv_xfer_finished(KVConnectorOutput(finished_recving=set(ended)))

    # The worker side. Its loads end with their jobs, of which the scheduler side tells vLLM.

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
