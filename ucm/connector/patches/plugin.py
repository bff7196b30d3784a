"""The connector for a vendor's plugin on vLLM 0.32 or newer.

A plugin's model runner may not pass on a connector's reports. vllm-gaudi's does so only in a step
that computes nothing, so on a busy engine no transfer would ever be heard to end. Until a runner
has shown that it passes them on, the scheduler side asks the ranks itself, between steps.
"""

from typing import Any

from vllm.v1.outputs import KVConnectorOutput

from ucm.connector.connector import guarded
from ucm.connector.metadata import ConnectorMetadata
from ucm.connector.patches.load_reports import SchedulerReportsLoads
from ucm.connector.patches.rollback import restart_loading_requests
from ucm.connector.patches.wrapping import before, expect


class PluginConnector(SchedulerReportsLoads):
    """The connector that `ucm.connector.UCMConnector` stands for on a vendor's platform."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        # This becomes true once the runner has passed reports on in a step that computed tokens.
        self._runner_reports = False
        # vLLM has yet to hear of these loads. They map a request's id to whether it succeeded.
        self._ended_loads: dict[str, bool] = {}
        super().__init__(vllm_config, role, kv_cache_config)
        if not self._startup:  # This is a worker, or UCM caches nothing for this engine.
            return
        scheduler = self._engine.scheduler
        expect(type(scheduler), "_handle_failed_recving", ("failed_req_ids",))
        expect(type(scheduler), "_update_from_kv_xfer_finished", ("kv_connector_output",))
        before(scheduler, "schedule", (), self._before_schedule)
        outputs = ("scheduler_output", "model_runner_output")
        before(scheduler, "update_from_output", outputs, self._watch_runner)
        self._engine.patches.append("reports from all ranks")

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
        """Ask the ranks for results if the runner may not bring them, and tell vLLM of loads."""
        jobs = self._scheduler.jobs
        if not self._runner_reports and any(job.sent for job in jobs):
            jobs.exchange(ConnectorMetadata())
        if not self._ended_loads:
            return
        ended, self._ended_loads = self._ended_loads, {}
        scheduler = self._engine.scheduler
        restart_loading_requests(scheduler, {name for name, good in ended.items() if not good})
        scheduler._update_from_kv_xfer_finished(KVConnectorOutput(finished_recving=set(ended)))


# vLLM's MultiConnector looks a connector up in the registry by the name of its class.
PluginConnector.__name__ = "UCMConnector"
