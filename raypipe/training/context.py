"""The state and operations that all stages of a run use on one rank."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace

import torch

from raypipe.data.datasets.manifest import Manifest, Sample
from raypipe.data.images.multiframe import parse_frame_uri
from raypipe.data.images.near_duplicates import stack_fingerprints
from raypipe.data.labels.masks import read_mask
from raypipe.data.loading.crops import CropExtractor, CropSource
from raypipe.data.loading.sampler import CropBatchSampler, get_readers_per_task
from raypipe.inference.segmenter import Segmenter
from raypipe.metrics.scores import ImageScore, aggregate_metrics, get_scalar_metrics
from raypipe.models.serialization import ModelMetadata
from raypipe.training.checkpoints import CheckpointManager, StageResult, TrainState
from raypipe.training.distributed_context import DistributedContext
from raypipe.training.events import EventCallback, LogMessage, ProgressUpdate
from raypipe.training.plan import Plan, Stage
from raypipe.training.time_budget import TimeBudget
from raypipe.training.trainer import StateDict, TeacherStudentTrainer


@dataclass
class TrainingContext:
    """One rank's view of a run. Every rank must call a collective operation, in the same order."""

    plan: Plan
    run_manifest: Manifest  # of the sharded splits, it has only this rank's shard
    distributed: DistributedContext
    trainer: TeacherStudentTrainer
    sampler: CropBatchSampler
    state: TrainState
    time_budget: TimeBudget
    checkpoints: CheckpointManager
    event_callback: EventCallback
    initial_weights: StateDict
    _fold_manifest_cache: dict[int | None, Manifest] = field(default_factory=dict)
    _loaded_stage_name: str | None = None  # the stage whose weights the trainer has loaded or is training

    @property
    def stage(self) -> Stage:
        return self.plan.stages[self.state.position]

    @property
    def manifest(self) -> Manifest:
        """The manifest with the splits of the current stage's fold."""
        fold = self.stage.fold
        if fold not in self._fold_manifest_cache:
            self._fold_manifest_cache = {fold: self.run_manifest.select_fold(fold)}
        return self._fold_manifest_cache[fold]

    @property
    def model_metadata(self) -> ModelMetadata:
        """The metadata of the weights that are loaded."""
        return self.plan.get_stage_metadata(self._loaded_stage_name)

    def load_stage_weights(self, stage_name: str | None) -> None:
        """Set student and teacher to a stage's final weights, or for None to the initial weights.

        This is a collective operation.
        """
        if stage_name is None:
            weights = self.initial_weights
        elif stage_name == self._loaded_stage_name:
            weights = self.trainer.copy_teacher_weights()
        else:
            weights = self.checkpoints.load_stage_weights(stage_name)
        self.trainer.load_weights(weights)
        self._loaded_stage_name = stage_name

    def begin_training(self) -> None:
        """Record that the trainer's weights now belong to the current stage."""
        self._loaded_stage_name = self.stage.name

    def derive_seed(self, stream_index: int) -> list[int]:
        """Return the seed of a random stream. It differs by rank and stage, and on resume, so that no crop repeats."""
        completed_steps = self.state.current.steps if self.state.current else 0
        return [self.plan.config.train.seed, self.distributed.rank, self.state.position, completed_steps, stream_index]

    def create_crop_extractor(self, crop_size: int) -> CropExtractor:
        manifest = self.manifest
        metadata = self.model_metadata
        validation_fingerprints = [sample.fingerprint or b"" for sample in manifest.filter_by_split("held-out", "val")]
        excluded_fingerprints = stack_fingerprints([*validation_fingerprints, *manifest.barred])
        max_pixel_count = max(sample.height * sample.width for sample in manifest.filter_by_split("train"))
        reader_count = get_readers_per_task(max_pixel_count, self.distributed.device.type == "cuda")
        return CropExtractor(
            metadata.preparation,
            metadata.labels,
            self.plan.config.augment,
            crop_size,
            metadata.network.cues,
            excluded_fingerprints,
            reader_count,
        )

    def log_message(self, text: str, level: int = logging.INFO) -> None:
        self.event_callback(LogMessage(text, level))

    def log_metrics(self, metrics: dict[str, float]) -> None:
        self.state.record_metrics(metrics)
        self.event_callback(
            ProgressUpdate(
                stage=self.stage.name,
                step=self.state.steps,
                completed_fraction=self.time_budget.get_progress(),
                remaining_seconds=self.time_budget.get_remaining_seconds(),
                metrics=metrics,
            )
        )

    def save_checkpoint(self, trainer_state: StateDict, stage_weights: tuple[str, StateDict] | None = None) -> None:
        """Start writing a checkpoint. This is a collective operation."""
        local_skip_reasons = list(self.sampler.skipped_images.copy().items())
        self.state.skipped.update(self.distributed.all_gather_objects(local_skip_reasons))
        had_restart_checkpoint = self.time_budget.has_restart_checkpoint
        self.time_budget.record_checkpoint()
        if self.time_budget.has_restart_checkpoint and not had_restart_checkpoint:
            message = f"The workers are about to restart. Saving a checkpoint at step {self.state.steps:,}."
            self.log_message(message, logging.WARNING)
        self.checkpoints.save(self.state, trainer_state, stage_weights)

    def list_owned_samples(self) -> list[Sample]:
        """Return this rank's part of a partition of the run's images: its shard, and on rank 0 the unsharded ones."""
        return [
            sample
            for sample in self.run_manifest.samples
            if self.distributed.is_main_process or self.run_manifest.is_sharded(sample)
        ]

    def count_images_by_split(self) -> Counter[str]:
        """Count the images of all ranks. This is a collective operation."""
        local_counts: Counter[str] = Counter(sample.role for sample in self.list_owned_samples())
        return sum(self.distributed.all_gather_objects([local_counts]), Counter())

    def list_local_tiles(self) -> list[tuple[str, CropSource]]:
        """Return (sample URI, tile) for each pseudo-labelled tile of this rank's shard."""
        shard_uris = {sample.uri for sample in self.manifest.filter_by_split("unlabeled")}
        local_tiles = []
        for tile in self.state.pseudo_labels.windows:
            sample_uri = tile.image
            if sample_uri not in shard_uris:  # a video that the scan did not open is one sample for all its frames
                sample_uri = parse_frame_uri(tile.image)[0]
            if sample_uri in shard_uris:
                local_tiles.append((sample_uri, tile))
        return local_tiles

    def create_segmenter(self) -> Segmenter:
        return Segmenter(self.model_metadata, self.trainer.teacher, self.trainer.device_context)

    def validate_stage(self, result: StageResult) -> None:
        """Score the teacher on each validation image once, at full resolution, and store the scores in `result`."""
        start_seconds = self.time_budget.get_elapsed_seconds()
        self.distributed.average_buffers(self.trainer.teacher)
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # tiles have too many shapes to autotune
            result.images = self.score_images(self.create_segmenter(), self.manifest.get_validation_samples())
        self.state.scoring_seconds = (self.time_budget.get_elapsed_seconds() - start_seconds) / self.stage.scale**2
        if result.images:
            scores = aggregate_metrics(list(result.images.values()), self.plan.card.labels.classes)
            result.scores = scores
            self.log_metrics({f"held-out/{name}": value for name, value in get_scalar_metrics(scores).items()})

    def score_images(self, segmenter: Segmenter, samples: list[Sample]) -> dict[str, ImageScore]:
        """Score the first `plan.scored_images` samples, divided between the ranks. This is a collective operation."""
        metadata = segmenter.metadata
        local_samples = samples[: self.plan.scored_images][self.distributed.rank :: self.distributed.world_size]
        local_scores = []
        for sample in local_samples:
            mask = read_mask(sample.mask_source).crop_to_height(sample.height)
            true_instance_ids = metadata.labels.to_instance_ids(mask) if metadata.network.cues else None
            image = metadata.preparation.read_and_preprocess(sample.uri)
            if score := segmenter.evaluate_image(image, metadata.labels.to_class_indices(mask), true_instance_ids):
                local_scores.append((sample.uri, replace(score, weak=sample.weak)))
        return dict(self.distributed.all_gather_objects(local_scores))
