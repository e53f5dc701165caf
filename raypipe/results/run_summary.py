"""The schema of a training run's `metrics.json`. The keys are stored, in this order, and returned by `train`."""

from typing import NotRequired, TypedDict

from raypipe.metrics.scores import ScoreSummary

MetricHistory = dict[str, list[tuple[int, float]]]  # (step, value) pairs by metric name


class ClassRetention(TypedDict):
    """The result of filtering one class's pseudo-labels by confidence."""

    id: int
    name: str
    threshold: float | None  # mean confidence threshold; None if no pixel was assigned to the class
    kept: float  # retained fraction of the pixels


class StageSummary(TypedDict):
    """The fields of a `StageResult` that are not None, without the per-image scores."""

    name: str
    method: str
    fold: NotRequired[int]
    started: float
    ended: float
    steps: int
    seconds_per_step: NotRequired[float]
    parent: NotRequired[str]
    scores: NotRequired[ScoreSummary]
    pseudo_labels: NotRequired[list[ClassRetention]]


class FinalModelInfo(TypedDict):
    stage: str  # the stage whose weights were saved: `best_stage`, or the refit
    best_stage: str
    reason: str  # why `best_stage` was selected
    scored: bool  # whether the validation scores are those of the saved weights


class FoldScores(TypedDict):
    fold: int | None
    scores: ScoreSummary | None


class CrossValidationSummary(TypedDict):
    count: int  # number of folds
    members: int  # number of models in the ensemble
    teacher_saw_validation: bool  # whether shared stages were trained on the folds' validation images
    each: list[FoldScores]
    out_of_fold: dict[str, ScoreSummary | None]  # by stage name
    ensemble_on_validation: ScoreSummary | None  # on the dataset's own validation split


class ImageCounts(TypedDict):
    train: int
    held_out: int  # validation images
    unlabeled: int
    excluded: int


class OptionalResults(TypedDict, total=False):
    """The optional keys of `RunSummary`."""

    labels_only: ScoreSummary | None
    folds: CrossValidationSummary


class RunSummary(TypedDict):
    delivered: FinalModelInfo
    held_out: ScoreSummary | None  # validation scores of the best stage
    labels_only: NotRequired[ScoreSummary | None]  # validation scores of the first stage, if it is supervised
    folds: NotRequired[CrossValidationSummary]
    steps: int
    seconds: float
    workers: int
    device: str
    precision: str
    images: ImageCounts
    skipped: list[str]  # one reason for each unlabelled image that was skipped
    stages: list[StageSummary]
    curves: MetricHistory
