"""When Ray Train's controller restarts the worker group, and with how many workers."""

import time
from contextlib import suppress
from typing import Any

from ray._private.state import available_resources_per_node, total_resources_per_node
from ray._private.state import state as cluster_state
from ray.exceptions import RayError
from ray.train import ControllerError
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError, WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.controller.state import ReschedulingState, RunningState
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ScalingDecision
from ray.train.v2._internal.execution.scaling_policy.elastic import ElasticScalingPolicy
from ray.train.v2.api.config import FailureConfig, ScalingConfig
from ray.train.v2.api.exceptions import PreemptionError

from raypipe.distributed.restart_notice import announce_resize
from raypipe.errors import Failure, InputError, SchedulingTimeoutError
from raypipe.training.checkpoints import get_checkpoint_etag
from raypipe.training.events import LogMessage
from raypipe.utils.formatting import format_count

MAX_CONSECUTIVE_FAILURES = 5  # without a new checkpoint between them
RESIZE_CHECKPOINT_TIMEOUT_SECONDS = 120


def find_user_facing_error(error: Exception) -> InputError | Failure | None:
    """The error of raypipe's own, if any, among those that a Ray Train error wraps. A restart would repeat it."""
    causes = (cause for cause in _list_causes(error) if isinstance(cause, InputError | Failure))
    return next(causes, None)


def _list_causes(error: Exception) -> list[Exception]:
    if isinstance(error, ControllerError):
        return [error.controller_failure]
    return list(getattr(error, "worker_failures", {}).values()) or [error]


def _read_checkpoint_etag(directory: str) -> str | None:
    """None if there is no checkpoint, or if storage fails: the workers report that."""
    with suppress(InputError, Failure):
        return get_checkpoint_etag(directory)
    return None


class CheckpointFailurePolicy(FailurePolicy):
    """Restart after any number of failures, provided that training reaches new checkpoints between them."""

    def __init__(self, checkpoint_directory: str, event_queue: Any) -> None:
        super().__init__(FailureConfig())
        self._checkpoint_directory = checkpoint_directory
        self._event_queue = event_queue
        self._checkpoint_etag: str | None = None
        self._failure_count = 0

    def make_decision(self, training_failed_error: Exception) -> FailureDecision:
        cause = _list_causes(training_failed_error)[0]
        if find_user_facing_error(training_failed_error):
            return FailureDecision.RAISE
        if isinstance(cause, WorkerGroupStartupTimeoutError):  # the scaling policy bounds this wait
            return FailureDecision.RETRY
        is_controller_error = isinstance(training_failed_error, ControllerError)
        if is_controller_error and not isinstance(cause, RayError | WorkerGroupStartupFailedError):
            return FailureDecision.RAISE
        if not isinstance(cause, PreemptionError):
            self._count_failure()
        if self._failure_count > MAX_CONSECUTIVE_FAILURES:
            self._log_message(
                f"The workers failed {self._failure_count} times without a new checkpoint. Repeat the command."
            )
            return FailureDecision.RAISE
        summary = str(cause).strip().partition("\n")[0][:200]
        self._log_message(f"A worker failed, so training resumes from the last checkpoint. ({summary})")
        return FailureDecision.RETRY

    def _count_failure(self) -> None:
        self._failure_count += 1
        if (etag := _read_checkpoint_etag(self._checkpoint_directory)) not in (self._checkpoint_etag, None):
            self._checkpoint_etag = etag
            self._failure_count = 1

    def _log_message(self, message: str) -> None:
        self._event_queue.put.remote(LogMessage(message))


class LiveNodeScalingPolicy(ElasticScalingPolicy):
    """Ray Train's elastic scaling, sized from the cluster's current nodes and with a bounded wait.

    The base class keeps the autoscaler's request at `max_workers`. Its own sizes come from reservations that lag the
    cluster by up to 20 s, and that a killed driver keeps for 3 minutes, which would stall the repeated command.
    """

    def __init__(
        self, scaling_config: ScalingConfig, timeout_seconds: float, checkpoint_directory: str, event_queue: Any
    ) -> None:
        super().__init__(scaling_config)
        self._timeout_seconds = timeout_seconds
        self._checkpoint_directory = checkpoint_directory
        self._event_queue = event_queue
        self._is_rescheduling = False
        self._decision_times: list[float] = []  # of the decisions since the group last ran
        self._resize_request: tuple[float, str | None] | None = None  # its time, and the checkpoint's ETag then

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        self._is_rescheduling = isinstance(current_state, ReschedulingState)
        if isinstance(current_state, RunningState):
            self._decision_times = []
        else:
            self._resize_request = None

    def make_decision_for_non_running_worker_group(self) -> ScalingDecision:
        self._maybe_send_resource_request()
        now = time.monotonic()
        if self._decision_times:  # the previous decision started no group
            self._event_queue.add_wait_seconds.remote(now - self._decision_times[-1])
        self._decision_times.append(now)
        if now - self._decision_times[0] > self._timeout_seconds:
            raise SchedulingTimeoutError(
                f"The cluster could not schedule {format_count(self.scaling_config.min_workers, 'worker')} for "
                f"{self._timeout_seconds:.0f} s. Add nodes, and repeat the command to resume."
            )
        # A failed group holds its resources until this decision is executed, so count them as usable. If the start
        # then times out, another job has the remainder.
        worker_count = self._count_workers(available_only=self._is_rescheduling)
        if worker_count < self.scaling_config.min_workers:
            return NoopDecision()
        return self._get_resize_decision(worker_count)

    def make_decision_for_running_worker_group(self, worker_group_state: Any, worker_group_status: Any) -> Any:
        """Grow the group when resources allow. That restarts it, so the workers save a checkpoint first."""
        self._maybe_send_resource_request()
        missing_count = self.scaling_config.max_workers - worker_group_state.num_workers
        running_seconds = time.monotonic() - worker_group_state.start_time
        if not missing_count or running_seconds < self.scaling_config.elastic_resize_monitor_interval_s:
            return NoopDecision()
        added_count = min(missing_count, self._count_workers(available_only=True))
        if self._resize_request is None:
            if added_count:
                self._resize_request = time.monotonic(), _read_checkpoint_etag(self._checkpoint_directory)
                for worker in worker_group_state.workers:
                    worker.execute_async(announce_resize)
            return NoopDecision()
        request_time, etag = self._resize_request
        has_timed_out = time.monotonic() - request_time > RESIZE_CHECKPOINT_TIMEOUT_SECONDS
        if not has_timed_out and _read_checkpoint_etag(self._checkpoint_directory) in (etag, None):
            return NoopDecision()
        return self._get_resize_decision(worker_group_state.num_workers + added_count)

    def _count_workers(self, available_only: bool) -> int:
        nodes: dict[str, Any] = available_resources_per_node() if available_only else total_resources_per_node()
        draining_nodes = cluster_state.get_draining_nodes()
        return self._count_possible_workers({key: node for key, node in nodes.items() if key not in draining_nodes})
