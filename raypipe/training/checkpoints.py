"""The resumable state of a run, and its checkpoint: one file that is replaced atomically."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import BaseModel, GetPydanticSchema
from safetensors import SafetensorError
from safetensors.torch import save_file

from raypipe.config import StageKind
from raypipe.data.labels.schema import LabelClass
from raypipe.data.loading.crops import CropSource
from raypipe.errors import StorageError
from raypipe.metrics.scores import ImageScore, ScoreSummary
from raypipe.models.serialization import deserialize_state_dict
from raypipe.results.run_summary import ClassRetention, MetricHistory, StageSummary
from raypipe.storage import filesystem
from raypipe.training.distributed_context import DistributedContext
from raypipe.training.trainer import StateDict

METRIC_HISTORY_LENGTH = 100

# Serialised as a plain dictionary: validation would drop undeclared keys, and reject a checkpoint that lacks one.
_StoredScoreSummary = Annotated[ScoreSummary, GetPydanticSchema(lambda _, handler: handler(dict[str, Any]))]


class StageResult(BaseModel):
    """The result of one stage. The field names are stored in checkpoints and in `metrics.json`."""

    name: str
    method: str
    fold: int | None = None
    started: float  # elapsed seconds of the run at the stage's first step
    ended: float = 0  # elapsed seconds of the run at the stage's last step
    steps: int = 0  # optimiser steps; for a pseudo-labelling stage, the tile count
    seconds_per_step: float | None = None  # mean after the first step, including data loading and checkpointing
    parent: str | None = None  # the stage whose weights initialised this one
    scores: _StoredScoreSummary | None = None  # validation scores
    images: dict[str, ImageScore] = {}  # the per-image scores that `scores` aggregates, by URI
    pseudo_labels: list[ClassRetention] | None = None  # retention statistics

    @property
    def kind(self) -> StageKind:
        return StageKind.from_method(self.method)

    def record_retention(self, retention_counts: torch.Tensor, classes: tuple[LabelClass, ...]) -> None:
        """Set `pseudo_labels` from the result of `count_retained_pixels`."""
        self.pseudo_labels = []
        for label_class, class_counts in zip(classes, retention_counts.tolist(), strict=True):
            pixel_count, retained_count, threshold_sum = class_counts
            self.pseudo_labels.append(
                ClassRetention(
                    id=label_class.id,
                    name=label_class.name,
                    threshold=round(threshold_sum / pixel_count / 255, 3) if pixel_count else None,
                    kept=retained_count / pixel_count if pixel_count else 0.0,
                )
            )

    def to_summary(self) -> StageSummary:
        # `exclude_none` would also drop None values inside a TypedDict, which `metrics.json` stores as nulls.
        fields = self.model_dump(exclude={"images"})
        return cast(StageSummary, {name: value for name, value in fields.items() if value is not None})


class PseudoLabelSet(BaseModel):
    """The latest pseudo-labels. The field names are stored in checkpoints."""

    windows: list[CropSource] = []  # pseudo-labelled tiles
    confidence: list[list[int]] = []  # confidence histogram: pixel counts by class and by confidence (0 to 255)
    thresholds: list[int] = []  # confidence threshold (0 to 255) by class


class TrainState(BaseModel):
    """The progress of a run. The field names are stored in checkpoints."""

    finished: list[StageResult] = []
    position: int = 0  # index of the current stage in `Plan.stages`
    current: StageResult | None = None  # partial result of the current stage
    progress: float = 0  # completed fraction of the current stage
    steps: int = 0  # global step
    seconds: float = 0  # elapsed time at the last checkpoint
    scoring_seconds: float | None = None  # duration of the last validation pass, normalised to a stage scale of 1
    latest: str | None = None  # name of the last stage that changed the weights
    pseudo_labels: PseudoLabelSet = PseudoLabelSet()
    skipped: dict[str, str] = {}  # skip reasons of unlabelled images, by URI
    curves: MetricHistory = {}

    def list_trained_stages(self) -> list[StageResult]:
        return [result for result in self.finished if result.kind is StageKind.TRAINING]

    def record_metrics(self, metrics: dict[str, float]) -> None:
        """Append to the metric history. A long series is averaged in equal bins of steps, which bounds its size."""
        for name, value in metrics.items():
            points = self.curves.setdefault(name, [])
            points.append((self.steps, round(value, 4)))
            if len(points) > 2 * METRIC_HISTORY_LENGTH:
                bins = groupby(points, lambda point: point[0] * METRIC_HISTORY_LENGTH // (self.steps + 1))
                bin_means = (np.mean(list(bin_points), axis=0).tolist() for _, bin_points in bins)
                self.curves[name] = [(round(step), round(mean, 4)) for step, mean in bin_means]


class CheckpointManager:
    """Saves and loads checkpoints. Rank 0 writes them in order on a thread, so that uploads do not block training.

    Args:
        directory: The run's checkpoint directory.
        distributed: This rank's distributed context.
        shared_directory: The checkpoint directory of another run, which has completed this run's first stages.
    """

    def __init__(self, directory: str, distributed: DistributedContext, shared_directory: str | None = None) -> None:
        self.directory = directory
        self.distributed = distributed
        self._shared_directory = shared_directory
        self._write_executor = ThreadPoolExecutor(1)
        self._pending_writes: list[Future[None]] = []

    def load(self) -> tuple[TrainState, StateDict]:
        """Return the last state, and the trainer's state dict, which is empty unless a training stage is unfinished."""
        if filesystem.is_file(_get_file_uri(self.directory, "checkpoint")):
            return read_checkpoint(self.directory)
        if self._shared_directory:
            shared_state, _ = read_checkpoint(self._shared_directory)
            return shared_state.model_copy(update={"seconds": 0}), {}
        return TrainState(), {}

    def save(
        self, state: TrainState, trainer_state: StateDict, stage_weights: tuple[str, StateDict] | None = None
    ) -> None:
        """Start writing a checkpoint. `stage_weights` is the name and the weights of a stage that has just ended."""
        if not self.distributed.is_main_process:
            return
        self.wait_for_writes()
        encoded_state = torch.from_numpy(np.frombuffer(bytearray(state.model_dump_json().encode()), np.uint8))
        files = []
        if stage_weights:
            stage_name, weights = stage_weights
            files.append((f"stage-{stage_name}", weights))
        # The checkpoint is written last, so that it never refers to a missing file.
        files.append(("checkpoint", {**trainer_state, "state": encoded_state}))
        self._pending_writes = [self._write_executor.submit(self._write_files, files)]

    def load_stage_weights(self, stage_name: str) -> StateDict:
        """Read the final weights of a stage. This is a collective operation."""
        self.wait_for_writes()
        self.distributed.broadcast_values(0)  # a barrier: the other ranks wait for rank 0's writes
        uri = _get_file_uri(self.directory, f"stage-{stage_name}")
        if not filesystem.is_file(uri) and self._shared_directory:
            uri = _get_file_uri(self._shared_directory, f"stage-{stage_name}")
        return deserialize_state_dict(filesystem.read_bytes(uri))

    def wait_for_writes(self) -> None:
        while self._pending_writes:
            self._pending_writes.pop().result()

    def _write_files(self, files: list[tuple[str, StateDict]]) -> None:
        for stem, tensors in files:
            with filesystem.atomic_write(_get_file_uri(self.directory, stem)) as temporary_path:
                try:
                    save_file(tensors, temporary_path)
                except SafetensorError as error:
                    raise StorageError(
                        f"Cannot write to {self.directory}: {error}. {filesystem.DISK_FULL_HINT}"
                    ) from None


def read_checkpoint(directory: str) -> tuple[TrainState, StateDict]:
    """Return the run's state and the trainer's state dict."""
    tensors = deserialize_state_dict(filesystem.read_bytes(_get_file_uri(directory, "checkpoint")))
    state = TrainState.model_validate_json(tensors.pop("state").numpy().tobytes())
    return state, tensors


def get_checkpoint_etag(directory: str) -> str | None:
    """Return an identifier that changes with each checkpoint, or None if there is no checkpoint."""
    uri = _get_file_uri(directory, "checkpoint")
    return filesystem.get_file_info(uri).etag if filesystem.is_file(uri) else None


def _get_file_uri(directory: str, stem: str) -> str:
    return f"{directory}/{stem}.safetensors"
