"""The Ray Tune trainable of a sweep, and the messages that it exchanges with the scheduler."""

import os
import time
from functools import cache, partial
from typing import Any, Literal

from pydantic import BaseModel
from ray import tune

from raypipe.data.datasets.manifest import Manifest
from raypipe.distributed.resources import (
    get_resource_request,
)
from raypipe.distributed.worker_setup import (
    get_usable_core_count,
    select_worker_device,
    validate_dataset_access,
    validate_storage_access,
)
from raypipe.errors import (
    AccessDeniedError,
    EndpointUnreachableError,
    Failure,
    InputError,
    SchedulingTimeoutError,
    StorageError,
    UnusableDeviceError,
)
from raypipe.training.plan import WorkerResources
from raypipe.training.runner import run_locally
from raypipe.tuning.record import SweepDirectory, TrialResult
from raypipe.tuning.trial_spec import TrialSpec, run_trial

REQUEST_KEY = "run_request"  # in a Tune trial's config, beside the searched parameters
RESPONSE_KEY = "run_response"  # in a Tune result, beside the metrics


class RunRequest(BaseModel):
    """The run that a Tune trial executes in its next step."""

    sweep_uri: str
    spec: TrialSpec
    worker_resources: WorkerResources
    rung: int
    start_deadline: float | None  # Unix time


class RunResponse(BaseModel):
    # A storage, device or scheduling error stops the sweep, because every trial would have it.
    status: Literal["finished", "missed_deadline", "failed", "storage_error", "device_error", "scheduling_error"]
    result: TrialResult | None = None
    error: str = ""
    wait_seconds: float = 0  # for the workers of a multi-worker trial, which Tune does not see


class TrialTrainable(tune.Trainable):
    """Each step is the complete run of one rung. It has no Tune checkpoint, since no run continues a shorter one."""

    _needs_restart = False

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        worker_resources = RunRequest.model_validate_json(config[REQUEST_KEY]).worker_resources
        # A trial that starts a Ray Train worker group leaves the devices to it, but Tune rejects an empty bundle.
        resources = get_resource_request(worker_resources) if worker_resources.workers == 1 else {"memory": 1e6}
        return tune.PlacementGroupFactory([resources])

    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._request = RunRequest.model_validate_json(new_config[REQUEST_KEY])
        return True

    def step(self) -> dict[str, Any]:
        if self._needs_restart:  # a CUDA error persists in its process; the scheduler restarts this run in a new one
            os._exit(1)
        response = self._execute_request(self._request)
        metrics = {**response.result.get_scalar_metrics(), "steps": response.result.steps} if response.result else {}
        return {**metrics, "training_iteration": self._request.rung + 1, RESPONSE_KEY: response.model_dump_json()}

    def _execute_request(self, request: RunRequest) -> RunResponse:
        if request.start_deadline is not None and time.time() > request.start_deadline:
            return RunResponse(status="missed_deadline")
        try:
            start_time = time.monotonic()
            result = _train_trial(request)
            elapsed_seconds = time.monotonic() - start_time
            wait_seconds = max(0, elapsed_seconds - result.seconds) if request.worker_resources.workers > 1 else 0
            return RunResponse(status="finished", result=result, wait_seconds=wait_seconds)
        except SchedulingTimeoutError as error:
            return RunResponse(status="scheduling_error", error=str(error))
        except UnusableDeviceError as error:
            return RunResponse(status="device_error", error=str(error))
        except (StorageError, EndpointUnreachableError, AccessDeniedError) as error:
            return RunResponse(status="storage_error", error=str(error))
        except Exception as error:
            self._needs_restart = not isinstance(error, InputError | Failure)
            return RunResponse(status="failed", error=format_error(error))


def format_error(error: Exception) -> str:
    """Return the message, prefixed with the exception type unless it is one of raypipe's."""
    return str(error) if isinstance(error, InputError | Failure) else f"{type(error).__name__}: {error}"


def _train_trial(request: RunRequest) -> TrialResult:
    directory = SweepDirectory(request.sweep_uri)
    worker_resources = request.worker_resources
    validate_storage_access(directory.record_uri)
    manifest = _load_manifest(directory)
    validate_dataset_access(manifest)
    if worker_resources.workers == 1:
        select_worker_device(worker_resources.device)
        core_count = min(worker_resources.cores, get_usable_core_count())
        return run_trial(
            request.spec, manifest, partial(run_locally, core_count=core_count, event_callback=lambda _: None)
        )
    from raypipe.distributed.torch_trainer import run_on_workers  # importing Ray Train delays the actor's startup

    run_job = partial(
        run_on_workers,
        worker_resources=worker_resources,
        event_callback=lambda _: None,
        sentinel_uri=directory.record_uri,
    )
    return run_trial(request.spec, manifest, run_job)


@cache
def _load_manifest(directory: SweepDirectory) -> Manifest:
    return directory.load_manifest()
