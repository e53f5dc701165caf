"""The training plan: the config with every `auto` value resolved, and the stages in execution order.

The field names of these models are stored in `run.json`.
"""

from typing import Any, Literal

from pydantic import BaseModel

from raypipe.config import Config, StageConfig, StageKind
from raypipe.models.serialization import ModelMetadata


class WorkerResources(BaseModel, frozen=True):
    device: Literal["cpu", "gpu"]
    workers: int  # worker count
    cores: int  # CPU cores per worker


class ResolvedSetting(BaseModel, frozen=True):
    key: str
    value: Any
    reason: str


class Stage(StageConfig):
    name: str  # in a fold, it ends in `.fold-N`
    steps: int | None = None  # None under a time budget; for a pseudo-labelling stage, the tile count
    all_labels: bool = False  # refit: continue with the parent's method, and train on the validation split too
    scored: bool = True  # whether it is validated; a refit cannot be
    fold: int | None = None

    def scale_crop_size(self, crop_size: int) -> int:
        return 32 * max(1, round(crop_size * self.crop / 32))

    def scale_batch_size(self, batch_size: int) -> int:
        return max(1, round(batch_size * self.batch))


class Plan(BaseModel, frozen=True):
    config: Config  # with the resolved values
    choices: tuple[ResolvedSetting, ...]  # the resolved settings that are shown to the user
    card: ModelMetadata  # model metadata, at a stage scale of 1
    stages: tuple[Stage, ...]
    scored_images: int  # maximum number of images in a validation pass, which the budget limits
    scoring_steps: float  # cost of a validation pass, in training steps of the first stage
    final_scorings: float = 0  # cost of scoring an ensemble on the dataset's own validation split, in validation passes

    @property
    def steps(self) -> int | None:
        """The total of all training stages, or None under a time budget."""
        return sum(stage.steps or 0 for stage in self.stages if stage.kind is StageKind.TRAINING) or None

    def get_stage_metadata(self, stage_name: str | None) -> ModelMetadata:
        """Return the metadata of a stage's weights, which expect images at that stage's scale."""
        stage = next(stage for stage in self.stages if stage.name == stage_name)
        metadata = self.card
        updates: dict[str, Any] = {
            "preparation": metadata.preparation.model_copy(update={"scale": metadata.preparation.scale * stage.scale}),
            "tile": compute_tile_size(stage.scale_crop_size(int(self.config.train.crop))),
        }
        if metadata.separation:
            scaled_areas = tuple(area * stage.scale**2 for area in metadata.separation.speck_areas)
            updates["separation"] = metadata.separation.model_copy(update={"speck_areas": scaled_areas})
        return metadata.model_copy(update=updates)

    def format_summary(self) -> str:
        rows = [(f"{setting.key} = {setting.value}", setting.reason) for setting in self.choices]
        column_width = max((len(assignment) for assignment, _ in rows), default=0)
        setting_lines = [f"  {assignment:{column_width}}  {reason}" for assignment, reason in rows]
        stage_names = dict.fromkeys(stage.name.partition(".")[0] for stage in self.stages)
        stages_line = f"  stages: {', '.join(stage_names)}"
        if self.config.train.folds > 1:
            stages_line += f"; in {self.config.train.folds} folds"
        return "\n".join(["Plan:", *setting_lines, stages_line])


def compute_tile_size(crop_size: int) -> int:
    """Return the tile size of sliding-window inference: twice the crop, within 256 to 512, but at least the crop."""
    return min(max(2 * crop_size, 256), max(crop_size, 512))
