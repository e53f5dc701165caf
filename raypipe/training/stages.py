"""Expand a recipe's stages, rounds and folds into one sequence, and divide a budget of steps or epochs over it."""

import math
from itertools import accumulate

from raypipe.config import PSEUDO_LABELING_METHOD, Config, StageConfig, StageKind
from raypipe.data.datasets.manifest import Manifest
from raypipe.errors import InputError
from raypipe.methods import METHODS
from raypipe.models import get_architecture_class
from raypipe.training.plan import Stage
from raypipe.utils.formatting import find_closest_match

REFIT_STAGE = Stage(name="refit", method="supervised", share=0.1, rate=0.3, start="best", all_labels=True, scored=False)
CROPS_PER_TILE = 8  # under a step budget, the expected number of training crops from each pseudo-labelled tile
MAX_PSEUDO_LABEL_TILES = 50_000


def validate_stages(config: Config) -> None:
    """Check what the config's schema cannot: that the architecture and the methods exist, and the stages' order."""
    get_architecture_class(config.model.architecture)
    stages = [*config.stages, *config.round]
    method_names = [*METHODS, PSEUDO_LABELING_METHOD]
    has_pseudo_labels = False
    for stage in stages:
        if stage.method not in method_names:
            raise InputError(
                f"There is no method {stage.method!r}. Did you mean {find_closest_match(stage.method, method_names)}?"
            )
        if needs_pseudo_labels(stage.method) and not has_pseudo_labels:
            raise InputError(
                f"The stage {stage.name} needs pseudo-labels. Put a {PSEUDO_LABELING_METHOD} stage before it."
            )
        if stage.kind is StageKind.PSEUDO_LABELING:
            has_pseudo_labels = True
    if stages[0].kind is StageKind.PSEUDO_LABELING:
        raise InputError(
            f"The first stage cannot be {PSEUDO_LABELING_METHOD}. Put a stage that trains a teacher before it."
        )
    stage_names = [*(stage.name for stage in stages), REFIT_STAGE.name]
    if len(set(stage_names)) < len(stage_names):
        raise InputError(f"Give each stage a unique name, other than {REFIT_STAGE.name}.")


def needs_pseudo_labels(method_name: str) -> bool:
    return method_name in METHODS and METHODS[method_name].pool == "pseudo-labeled"


def expand_stages(config: Config, manifest: Manifest) -> tuple[Stage, ...]:
    """Return the stages in execution order. `config` must have no `auto` values left."""
    round_count = int(config.pseudo_labels.rounds)
    rounds_fraction = float(config.pseudo_labels.share) if round_count else 0
    stages = _create_stages(config.stages, 1 - rounds_fraction, name_suffix="")
    for round_number in range(1, round_count + 1):
        stages += _create_stages(config.round, rounds_fraction / round_count, name_suffix=f"-{round_number}")
    if config.train.refit:
        stages.append(REFIT_STAGE)
    if config.train.folds > 1:
        stages = _expand_folds(stages, config.train.folds, config.train.shared_teacher)
    if config.train.minutes:
        return tuple(stages)
    if config.train.steps:
        return _allocate_steps(stages, config.train.steps, int(config.train.unlabeled_batch))
    return tuple(
        stage.model_copy(update={"steps": _convert_epochs_to_steps(stage, config, manifest)}) for stage in stages
    )


def _create_stages(stage_configs: tuple[StageConfig, ...], budget_fraction: float, name_suffix: str) -> list[Stage]:
    """Create stages whose `share` values sum to `budget_fraction`."""
    factor = budget_fraction / sum(stage_config.share for stage_config in stage_configs)
    stages = []
    for stage_config in stage_configs:
        fields = stage_config.model_dump()
        fields["name"] += name_suffix
        fields["share"] *= factor
        stages.append(Stage(**fields))
    return stages


def _expand_folds(stages: list[Stage], fold_count: int, shared_teacher: bool) -> list[Stage]:
    """Repeat the stages for each fold.

    With `shared_teacher`, only the last training stage is repeated, and the earlier stages run once on all labels.
    """
    shared_stages: list[Stage] = []
    fold_stages = stages
    if shared_teacher:
        last_index = max(index for index, stage in enumerate(stages) if stage.kind is StageKind.TRAINING)
        shared_stages = stages[:last_index]
        fold_stages = [stages[last_index]]
    return shared_stages + [
        stage.model_copy(update={"name": f"{stage.name}.fold-{fold}", "fold": fold})
        for fold in range(1, fold_count + 1)
        for stage in fold_stages
    ]


def _allocate_steps(stages: list[Stage], total_steps: int, unlabeled_batch_size: int) -> tuple[Stage, ...]:
    """Divide `total_steps` between the training stages, and give each pseudo-labelling stage its tile count.

    Stages without a step are dropped. The first stage, and the first of each fold, always get at least one.
    """
    cumulative_fractions = list(accumulate(stage.share if stage.kind is StageKind.TRAINING else 0 for stage in stages))
    step_counts = []
    start_step = 0
    started_folds: set[int | None] = set()
    for stage, cumulative_fraction in zip(stages, cumulative_fractions, strict=True):
        step_count = 0
        if stage.kind is StageKind.TRAINING:
            min_step_count = 0 if stage.fold in started_folds else 1
            end_step = round(total_steps * cumulative_fraction / cumulative_fractions[-1])
            step_count = max(min_step_count, end_step - start_step)
        step_counts.append(step_count)
        start_step += step_count
        started_folds.add(stage.fold)

    # In reverse, because a tile count depends on the steps of the later stages that train on those tiles.
    allocated_stages = []
    student_steps = 0
    for stage, step_count in zip(reversed(stages), reversed(step_counts), strict=True):
        if needs_pseudo_labels(stage.method):
            student_steps += step_count
        elif stage.kind is StageKind.PSEUDO_LABELING:
            step_count = math.ceil(student_steps * unlabeled_batch_size / CROPS_PER_TILE)
            student_steps = 0
        if step_count:
            allocated_stages.append(stage.model_copy(update={"steps": step_count}))
    return tuple(reversed(allocated_stages))


def _convert_epochs_to_steps(stage: Stage, config: Config, manifest: Manifest) -> int:
    """Return the stage's step count. An epoch samples as many pixels as the stage's images contain.

    Unlabelled images are assumed to have the mean area of the labelled images.
    """
    if stage.kind is StageKind.PSEUDO_LABELING:
        return MAX_PSEUDO_LABEL_TILES
    labeled_samples = manifest.select_fold(stage.fold).filter_by_split("train")
    if METHODS[stage.method].pool == "unused":
        image_count = len(labeled_samples)
        batch_size = stage.scale_batch_size(int(config.train.batch))
    else:
        image_count = min(MAX_PSEUDO_LABEL_TILES, len(manifest.filter_by_split("unlabeled")) or len(labeled_samples))
        batch_size = stage.scale_batch_size(int(config.train.unlabeled_batch))
    mean_area = sum(sample.height * sample.width for sample in labeled_samples) / len(labeled_samples)
    scaled_area = mean_area * (float(config.data.scale) * stage.scale) ** 2
    crops_per_image = max(1, scaled_area / stage.scale_crop_size(int(config.train.crop)) ** 2)
    crops_per_epoch = image_count * crops_per_image
    return math.ceil((stage.epochs or 1) * crops_per_epoch / batch_size)
