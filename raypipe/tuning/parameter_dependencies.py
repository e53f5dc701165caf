"""Which stages depend on a setting. Leading stages that depend on no searched setting run once for all trials."""

from raypipe.config import Config, StageConfig, StageKind
from raypipe.data.datasets.manifest import Manifest
from raypipe.errors import InputError
from raypipe.methods import METHODS
from raypipe.models import get_architecture_class
from raypipe.training.plan import Plan
from raypipe.tuning.space import SearchSpace
from raypipe.utils.formatting import format_item_list

ROUNDS_KEY = "pseudo_labels.rounds"
_ROUND_KEYS = (ROUNDS_KEY, "pseudo_labels.share")
_PSEUDO_LABELING_KEYS = ("teacher.confidence_decay", "pseudo_labels.threshold", "pseudo_labels.keep_at_least")
_METHOD_SPECIFIC_KEYS = {
    *("train.ema", "teacher.ema", "train.unlabeled_batch", *_PSEUDO_LABELING_KEYS),
    *(key for method in METHODS.values() for key in method.settings),
}
_ENCODER_KEYS = ("model.encoder", "model.pretrained", "model.weights", "train.encoder_rate", "train.frozen_encoder")
_COLOR_KEYS = ("augment.cast", "augment.hue", "augment.saturation")
_PHOTOMETRIC_KEYS = (*_COLOR_KEYS, "augment.contrast", "augment.brightness", "augment.degrade")
_FIXED_KEYS_BY_REASON = {
    "would change the validation data that the trials are scored on": (
        *("data.label_kind", "data.blank_masks", "data.background", "data.crop_bottom", "data.held_out"),
        *("data.pixel_size", "train.folds", "train.shared_teacher", "train.refit"),
    ),
    "must be the same in all trials, so that they are comparable": ("train.minutes", "train.steps", "train.seed"),
    "has no effect on a trial": ("train.keep_stages", "full_schedule"),
}


def validate_search_keys(
    space: SearchSpace, config: Config, manifest: Manifest | None = None, channel_count: int = 3
) -> None:
    """Raise InputError for keys that are fixed or have no effect. Without `manifest`, only the recipe is checked."""
    errors = []
    for key in space.search:
        if reason := _get_rejection_reason(key, space, config, manifest, channel_count):
            errors.append(f"{key} {reason}")
    if errors:
        raise InputError(
            format_item_list("These settings cannot be searched", errors, "Remove them from the search space.")
        )


def count_shared_stages(plan: Plan, space: SearchSpace) -> int:
    """Count the leading stages of `plan` that are the same in every trial."""
    if any("auto" in domain.choices for domain in space.search.values()):
        return 0  # the planner resolves `auto` for each trial
    max_count = len(plan.stages)
    if ROUNDS_KEY in space.search:
        round_counts = (plan.config.pseudo_labels.rounds, *space.search[ROUNDS_KEY].boundary_values)
        if any(round_count in (0, "auto") for round_count in round_counts):
            return 0  # without rounds, the first stages also get the rounds' budget
        initial_stage_names = {stage.name for stage in plan.config.stages}
        max_count = sum(stage.name in initial_stage_names for stage in plan.stages)
    for index, stage in enumerate(plan.stages[:max_count]):
        if any(_depends_on(stage, key) for key in space.search if key != ROUNDS_KEY):
            return index
    return max_count


def _depends_on(stage: StageConfig, key: str) -> bool:
    if key not in _METHOD_SPECIFIC_KEYS:
        return True
    if stage.kind is StageKind.PSEUDO_LABELING:
        return key in _PSEUDO_LABELING_KEYS
    method = METHODS[stage.method]
    common_keys = ("train.ema",) if method.pool == "unused" else ("teacher.ema", "train.unlabeled_batch")
    return key in (*common_keys, *method.settings)


def _get_rejection_reason(
    key: str, space: SearchSpace, config: Config, manifest: Manifest | None, channel_count: int
) -> str | None:
    def is_disabled(switch_key: str) -> bool:
        return switch_key not in space.search and not config.get_value(switch_key)

    for reason, fixed_keys in _FIXED_KEYS_BY_REASON.items():
        if key in fixed_keys:
            return reason
    if key.startswith("weak."):
        return "has no effect on training: it configures weak-label"
    no_effect = f"has no effect in the recipe {space.recipe}"
    if not space.search.keys() & {"stages", "round"}:
        round_stages = () if is_disabled(ROUNDS_KEY) else config.round
        if not any(_depends_on(stage, key) for stage in (*config.stages, *round_stages)):
            return f"{no_effect}: none of its stages uses it"
        if key in _ROUND_KEYS and not round_stages:
            return f"{no_effect}, which has no rounds"
        needs_unlabeled = key in _ROUND_KEYS or not any(_depends_on(stage, key) for stage in config.stages)
        if needs_unlabeled and manifest and not manifest.filter_by_split("unlabeled"):
            return "has no effect without unlabelled images"
    if "model.architecture" not in space.search:
        model_class = get_architecture_class(config.model.architecture)
        if key in _ENCODER_KEYS and model_class.default_encoder is None:
            return f"{no_effect}: {config.model.architecture} has no separate encoder"
        if key == "model.boundary_enhancement" and model_class.boundary_enhancement is None:
            return f"{no_effect}: {config.model.architecture} does not support it"
    if key == "model.weights" and is_disabled("model.pretrained"):
        return f"{no_effect}, where model.pretrained is false"
    if key in _PHOTOMETRIC_KEYS and is_disabled("augment.photometric"):
        return f"{no_effect}, where augment.photometric is 0"
    if key in _COLOR_KEYS and channel_count == 1:
        return "has no effect on greyscale images"
    if (
        key == "train.true_weight"
        and manifest
        and len({sample.weak for sample in manifest.filter_by_split("train")}) < 2
    ):
        return "has no effect unless there are both ground-truth and weak labels"
    return None
