"""Typed settings. In increasing precedence: the defaults here, a recipe, `--set`, and the command's options.

The field names are documented config keys, and are stored with each run.
"""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from importlib.resources import files
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from raypipe.errors import InputError
from raypipe.storage import filesystem
from raypipe.utils.formatting import find_closest_match, format_item_list

Auto = Literal["auto"]
PositiveInt = Annotated[int, Field(ge=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
MaskValue = Annotated[str, Field(pattern=r"^(-?\d+|#[0-9a-fA-F]{6})$")]
Overrides = Mapping[str, Any] | Iterable[str]

RECIPE_DIRECTORY = files("raypipe") / "recipes"
PSEUDO_LABELING_METHOD = "label-pool"  # the `method` of a stage that generates pseudo-labels


class StageKind(Enum):
    """What a stage does. It is derived from the stage's method, and is not stored."""

    TRAINING = auto()
    PSEUDO_LABELING = auto()

    @classmethod
    def from_method(cls, method_name: str) -> "StageKind":
        return cls.PSEUDO_LABELING if method_name == PSEUDO_LABELING_METHOD else cls.TRAINING


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataConfig(ConfigSection):
    label_kind: Literal["auto", "classes", "objects"] = "auto"
    blank_masks: Literal["auto", "unlabeled", "background"] = "auto"
    background: int | MaskValue | None = None
    pixel_size: str | None = None
    crop_bottom: Annotated[int, Field(ge=0)] = 0
    held_out: Annotated[float, Field(ge=0, le=0.9)] | Auto = "auto"  # validation fraction
    scale: Annotated[float, Field(ge=0.05, le=4)] | Auto = "auto"
    normalisation: Literal["per-image", "imagenet"] = "per-image"
    clahe: bool = False


class ModelConfig(ConfigSection):
    architecture: str = "light"
    encoder: str = "auto"
    pretrained: bool = True
    weights: str | None = None
    boundary_enhancement: bool | Auto = "auto"


class TrainConfig(ConfigSection):
    minutes: PositiveFloat | None = 10
    steps: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    crop: Annotated[int, Field(ge=32, le=2048, multiple_of=32)] | Auto = "auto"
    batch: PositiveInt | Auto = "auto"
    unlabeled_batch: PositiveInt | Auto = "auto"
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: PositiveFloat | Auto = "auto"
    encoder_rate: NonNegativeFloat | Auto = "auto"  # encoder learning rate; 0 freezes the encoder
    frozen_encoder: Fraction | Auto = "auto"  # freeze fraction of a stage that starts with an untrained decoder
    weight_decay: NonNegativeFloat = 0.01
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05  # warm-up fraction of each stage
    ema: Momentum | Auto = "auto"  # EMA decay in supervised stages
    precision: Literal["auto", "bf16", "float32"] = "auto"
    refit: bool | Auto = "auto"  # add a last stage that also trains on the validation split
    folds: Annotated[int, Field(ge=1, le=100)] = 1
    shared_teacher: bool = False
    keep_stages: bool = False
    true_weight: Annotated[int, Field(ge=1, le=100)] | Auto = "auto"  # ground-truth weight; a weak label has 1


class AugmentConfig(ConfigSection):
    tilt: Annotated[float, Field(ge=0, le=45)] = 45  # rotation range in degrees, in addition to multiples of 90
    zoom: Annotated[float, Field(ge=1, le=4)] = 1.4  # scale jitter
    photometric: Annotated[float, Field(ge=0, le=3)] = 1
    contrast: NonNegativeFloat = 0.35
    brightness: NonNegativeFloat = 0.4
    cast: NonNegativeFloat = 0.12  # channel shift
    hue: Annotated[float, Field(ge=0, le=180)] = 0
    saturation: NonNegativeFloat = 0
    degrade: Fraction = 0.2  # blur and noise probability
    rare_classes: Fraction = 0.5  # probability of class-balanced crop sampling


class TeacherConfig(ConfigSection):
    ema: Momentum | Auto = "auto"  # EMA decay in stages that use unlabelled images
    confidence_decay: NonNegativeFloat = 10
    noise: NonNegativeFloat = 0.1


class PseudoLabelConfig(ConfigSection):
    rounds: Annotated[int, Field(ge=0, le=100)] | Auto = "auto"
    share: Annotated[float, Field(gt=0, lt=1)] | Auto = "auto"  # budget fraction of all rounds together
    threshold: Fraction | tuple[Fraction, ...] = 0.8  # confidence threshold: one for all classes, or one per class
    # Minimum retained fraction of each class. Its threshold is lowered to reach this, so that rare classes remain.
    keep_at_least: Fraction = 0.5
    weight: NonNegativeFloat = 1


class WeakLabelConfig(ConfigSection):
    sam: str = "facebook/sam2.1-hiera-tiny"
    small_objects: bool | Auto = "auto"
    narrowing: Annotated[float, Field(ge=0, lt=1)] = 0.2  # erosion fraction
    detector_steps: PositiveInt = 400


class StageConfig(ConfigSection):
    name: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]*$")]
    method: str
    share: PositiveFloat = 1  # budget weight, relative to the other stages of its list
    rate: PositiveFloat = 1  # learning-rate multiplier
    start: Literal["previous", "best", "fresh"] = "previous"  # initial weights; "fresh" reinitialises them
    epochs: PositiveFloat | None = None  # its length, when neither minutes nor steps are given
    # Multipliers of data.scale, train.crop and the batch sizes.
    scale: Annotated[float, Field(ge=0.25, le=4)] = 1
    crop: Annotated[float, Field(ge=0.25, le=4)] = 1
    batch: Annotated[float, Field(gt=0, le=16)] = 1

    @property
    def kind(self) -> StageKind:
        return StageKind.from_method(self.method)


class Config(ConfigSection):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    augment: AugmentConfig = AugmentConfig()
    teacher: TeacherConfig = TeacherConfig()
    pseudo_labels: PseudoLabelConfig = PseudoLabelConfig()
    weak: WeakLabelConfig = WeakLabelConfig()
    stages: Annotated[tuple[StageConfig, ...], Field(min_length=1)]
    round: tuple[StageConfig, ...] = ()  # one self-training round, which is repeated after `stages`
    full_schedule: dict[str, Any] = {}  # values for `auto` settings, under a budget of epochs

    @model_validator(mode="after")
    def _validate_budget_and_schedule(self) -> "Config":
        budgets = [budget for budget in (self.train.minutes, self.train.steps) if budget]
        has_epochs = all(stage.epochs for stage in (*self.stages, *self.round) if stage.kind is StageKind.TRAINING)
        if len(budgets) > 1 or not (budgets or has_epochs):
            raise ValueError("give one of train.minutes and train.steps, or epochs for every stage")
        if unknown_keys := [key for key in self.full_schedule if "." not in key or key not in iter_config_keys()]:
            raise ValueError(f"in full_schedule, {format_unknown_key_error(unknown_keys[0])}")
        return self

    def get_value(self, key: str) -> Any:
        """Return the value of a dotted key, in the form that a recipe uses."""
        section, _, name = key.partition(".")
        values = self.model_dump(mode="json", include={section})[section]
        return values[name] if name else values

    def with_overrides(self, overrides: Overrides) -> "Config":
        return _validate_config(_merge_sections(self.model_dump(), _nest_dotted_keys(parse_overrides(overrides))))


def list_recipe_names() -> list[str]:
    return sorted(path.name.removesuffix(".yaml") for path in RECIPE_DIRECTORY.iterdir() if path.name.endswith(".yaml"))


def load_config(recipe: filesystem.PathOrUri = "auto", overrides: Overrides = (), **options: Any) -> Config:
    """Load a recipe and apply overrides.

    Args:
        recipe: The name of a built-in recipe, or a YAML file.
        overrides: `key=value` strings, or a mapping with dotted keys.
        **options: Values of the `train` section, which take precedence over `overrides`. None is ignored.
    """
    if options.get("minutes") is not None and options.get("steps") is not None:
        raise InputError("Give --minutes or --steps, not both.")
    settings = _merge_sections(_read_recipe(recipe), _nest_dotted_keys(parse_overrides(overrides)))
    train_options = {key: value for key, value in options.items() if value is not None}
    return _validate_config(_merge_sections(settings, {"train": train_options}))


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    assignments = [overrides] if isinstance(overrides, str) else overrides
    values = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set {assignment} has no value. Write it like --set teacher.ema=0.99")
        is_color = value.startswith("#")  # YAML would parse it as a comment
        values[key.strip()] = value if is_color else parse_yaml(value, f"--set {assignment}")
    return values


def iter_config_keys() -> Iterator[str]:
    for name, field in Config.model_fields.items():
        if isinstance(field.default, ConfigSection):
            yield from (f"{name}.{key}" for key in type(field.default).model_fields)
        else:
            yield name


def _read_recipe(
    recipe: filesystem.PathOrUri, visited_recipes: tuple[filesystem.PathOrUri, ...] = ()
) -> dict[str, Any]:
    if recipe in visited_recipes:
        raise InputError(f"The recipe {recipe} extends itself. Change its `extends` line.")
    if recipe in list_recipe_names():
        content = (RECIPE_DIRECTORY / f"{recipe}.yaml").read_bytes()
    elif filesystem.is_file(filesystem.resolve_uri(recipe)):
        content = filesystem.read_bytes(filesystem.resolve_uri(recipe))
    else:
        raise InputError(f"There is no recipe {recipe}. Name a YAML file, or one of: {', '.join(list_recipe_names())}.")
    settings = parse_yaml(content, f"The recipe {recipe}") or {}
    if not isinstance(settings, dict):
        raise InputError(f"The recipe {recipe} must hold sections of settings, like `train: {{crop: 256}}`.")
    base_recipe = settings.pop("extends", None)
    if not base_recipe and "stages" not in settings:
        base_recipe = "auto"
    base_settings = _read_recipe(str(base_recipe), (*visited_recipes, recipe)) if base_recipe else {}
    return _merge_sections(base_settings, _nest_dotted_keys(settings))


def parse_yaml(content: str | bytes, source_description: str) -> Any:
    try:
        return yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise InputError(f"{source_description} is not valid YAML: {error}") from None


def _nest_dotted_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `{"section.key": value}` to `{"section": {"key": value}}`."""
    nested_values: dict[str, Any] = {}
    for dotted_key, value in values.items():
        section_name, separator, key = str(dotted_key).partition(".")
        if not separator:
            nested_values[section_name] = value
            continue
        if dotted_key not in iter_config_keys():
            raise InputError(format_unknown_key_error(dotted_key))
        section = nested_values.get(section_name)
        nested_values[section_name] = {**section, key: value} if isinstance(section, dict) else {key: value}
    return nested_values


def _merge_sections(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged_settings = dict(base)
    for name, section in overrides.items():
        base_section = merged_settings.get(name, {})
        if isinstance(section, dict) and isinstance(base_section, dict):
            merged_settings[name] = {**base_section, **_get_reset_values(name, base_section, section), **section}
        elif section is not None:
            merged_settings[name] = section
    return merged_settings


def _get_reset_values(section_name: str, base_section: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return neutral values for the keys of `base_section` that `overrides` invalidates."""
    if section_name == "train" and any(overrides.get(key) is not None for key in ("minutes", "steps")):
        return {"minutes": None, "steps": None}  # they are alternative budgets, so a later one replaces either
    if (
        section_name == "model"
        and "architecture" in base_section
        and overrides.get("architecture") not in (None, base_section["architecture"])
    ):
        return {"encoder": "auto"}  # the base's encoder was chosen for the base's architecture
    return {}


def format_unknown_key_error(key: str) -> str:
    leaf_name = key.rpartition(".")[2]
    matching_keys = [valid_key for valid_key in iter_config_keys() if valid_key.rpartition(".")[2] == leaf_name]
    return f"{key} is not a setting. Did you mean {find_closest_match(key, matching_keys or iter_config_keys())}?"


def _validate_config(settings: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        messages_by_key: dict[str, str] = {}
        for details in error.errors():
            is_stage_key = details["loc"][:1] in (("stages",), ("round",))
            key_depth = 3 if is_stage_key else 2
            key = ".".join(str(component) for component in details["loc"][:key_depth])
            if details["type"] == "extra_forbidden" and not is_stage_key:
                messages_by_key[key] = format_unknown_key_error(key)
            else:
                message = f"{key} is {details['input']!r}: {details['msg']}" if key else details["msg"]
                messages_by_key.setdefault(key, message)
        raise InputError(format_item_list("The settings are not valid", list(messages_by_key.values()))) from None
