"""A search space: a recipe, and the domain of each searched setting."""

from importlib.resources import files
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import ErrorDetails

from raypipe.config import (
    Config,
    ConfigSection,
    format_unknown_key_error,
    iter_config_keys,
    list_recipe_names,
    parse_yaml,
)
from raypipe.errors import InputError
from raypipe.storage import filesystem
from raypipe.utils.formatting import format_item_list

BUILTIN_SPACES = files("raypipe") / "tune_spaces"
EMA_KEYS = ("teacher.ema", "train.ema")  # sampled in log(1 - ema), because the averaging window is 1 / (1 - ema)
_EXAMPLE = """Example of a search space:
  recipe: auto
  search:
    teacher.confidence_decay: {low: 1, high: 100, log: true}
    model.encoder: [resnet18, dinov2-small]"""
_ERROR_MESSAGES = {"model_type": "must be a mapping", "extra_forbidden": "is not a known field"}

Metric = Literal["miou", "dice", "jaccard", "ari", "vi", "object_f1"]
ParameterValues = dict[str, Any]  # config values by dotted key
SampledParameters = dict[str, Any]  # in the sampler's coordinates: the index of a choice, or 1 - ema


class ParameterDomain(ConfigSection):
    """Either `choices`, or a range from `low` to `high`. The field names are stored in `sweep.json`."""

    choices: tuple[Any, ...] = ()
    low: float | None = None
    high: float | None = None
    log: bool = False
    step: Annotated[float, Field(gt=0)] | None = None
    whole: bool = False  # an integer range; inferred from the setting's type

    @property
    def boundary_values(self) -> tuple[Any, ...]:
        """Every choice, or the two bounds of the range."""
        return self.choices or (self.low, self.high)


def _expand_choice_list(domain: Any) -> Any:
    return {"choices": domain} if isinstance(domain, list) else domain


class SearchSpace(BaseModel, extra="forbid"):
    recipe: str = "auto"
    metric: Metric = "miou"
    set: dict[str, Any] = {}
    search: Annotated[dict[str, Annotated[ParameterDomain, BeforeValidator(_expand_choice_list)]], Field(min_length=1)]

    def decode_parameters(self, sampled_parameters: SampledParameters) -> ParameterValues:
        """Convert the sampler's coordinates to config values."""
        return {key: _decode_value(key, domain, sampled_parameters[key]) for key, domain in self.search.items()}

    def resolve_domains(self, config: Config) -> "SearchSpace":
        """Return a copy in which each domain is validated against its setting, and typed like it."""
        domains = {}
        errors = []
        for key, domain in self.search.items():
            try:
                domains[key] = _resolve_domain(key, domain, config)
            except InputError as error:
                errors.append(" ".join(str(error).removeprefix("The settings are not valid:").split()))
        if errors:
            raise InputError(format_item_list("The search space is not valid", errors))
        return self.model_copy(update={"search": domains})


def load_search_space(name_or_uri: filesystem.PathOrUri) -> SearchSpace:
    """Load a built-in search space by name, or a YAML file."""
    builtin_names = sorted(path.name.removesuffix(".yaml") for path in BUILTIN_SPACES.iterdir())
    uri = filesystem.resolve_uri(name_or_uri)
    if name_or_uri in builtin_names:
        content = (BUILTIN_SPACES / f"{name_or_uri}.yaml").read_bytes()
    elif filesystem.is_file(uri):
        content = filesystem.read_bytes(uri)
    else:
        raise InputError(
            f"The search space {name_or_uri} does not exist. Pass a YAML file, or one of: {', '.join(builtin_names)}."
        )
    try:
        space = SearchSpace.model_validate(parse_yaml(content, f"The search space {name_or_uri}"))
    except ValidationError as error:
        messages = [_format_validation_error(details) for details in error.errors()]
        raise InputError(format_item_list(f"The search space {name_or_uri} is not valid", messages, _EXAMPLE)) from None
    sibling_uri = f"{uri.rpartition('/')[0]}/{space.recipe}"
    if space.recipe not in list_recipe_names() and filesystem.is_file(sibling_uri):
        return space.model_copy(update={"recipe": sibling_uri})
    return space


def _format_validation_error(details: ErrorDetails) -> str:
    location = ": ".join(map(str, details["loc"])) or "The file"
    return f"{location}: {_ERROR_MESSAGES.get(details['type'], details['msg'])}"


def _decode_value(key: str, domain: ParameterDomain, sampled_value: Any) -> Any:
    if domain.choices:
        return domain.choices[sampled_value]
    if domain.whole:
        return sampled_value
    low, high = domain.boundary_values
    rounded = sampled_value if domain.step else float(f"{sampled_value:.3g}")
    value = round(1 - rounded if key in EMA_KEYS else rounded, 12)
    return min(max(value, low), high)


def _resolve_domain(key: str, domain: ParameterDomain, config: Config) -> ParameterDomain:
    if key not in iter_config_keys():
        raise InputError(format_unknown_key_error(key))
    return _resolve_choices(key, domain, config) if domain.choices else _resolve_range(key, domain, config)


def _resolve_choices(key: str, domain: ParameterDomain, config: Config) -> ParameterDomain:
    if domain != ParameterDomain(choices=domain.choices):
        raise InputError(f"{key} takes choices or a range, not both.")
    values = [config.with_overrides({key: choice}).get_value(key) for choice in domain.choices]
    distinct_values = [value for index, value in enumerate(values) if value not in values[:index]]
    if len(distinct_values) < 2:
        raise InputError(f"{key} needs two different choices. Put a fixed value under `set`.")
    return ParameterDomain(choices=tuple(distinct_values))


def _resolve_range(key: str, domain: ParameterDomain, config: Config) -> ParameterDomain:
    if domain.low is None or domain.high is None or domain.low >= domain.high:
        raise InputError(f"{key} needs a list of choices, or a `low` and a larger `high`.")
    if domain.log and domain.low <= 0 and key not in EMA_KEYS:
        raise InputError(f"{key} is searched on a log scale, so its `low` must be above 0.")
    if domain.step and (domain.log or key in EMA_KEYS or domain.step > domain.high - domain.low):
        raise InputError(f"{key} cannot have a `step` on a log scale, or one larger than its range.")
    typed_low, _ = (config.with_overrides({key: bound}).get_value(key) for bound in domain.boundary_values)
    if type(typed_low) not in (int, float):
        raise InputError(f"{key} is not numeric. Give a list of choices.")
    is_integer = isinstance(typed_low, int)
    if is_integer:
        try:
            config.with_overrides({key: typed_low + (domain.step or 1)})
        except InputError as error:
            raise InputError(f"{error}. Give the range a `step` that yields valid values.") from None
    return domain.model_copy(update={"whole": is_integer})
