"""Validation of search spaces, and the stages that their trials share."""

import pytest
from support import REPOSITORY_ROOT
from support.sweeps import THRESHOLD_SEARCH, plan_dataset

import raypipe
from raypipe import InputError
from raypipe.config import load_config
from raypipe.tuning.sampler import build_distributions
from raypipe.tuning.space import load_search_space


@pytest.fixture(scope="module")
def dataset(grain_dataset):
    return plan_dataset(grain_dataset)


@pytest.mark.parametrize("name", ["rucs", "pseudo_labels", "joint"])
def test_the_builtin_spaces_give_valid_settings(name):
    space = load_search_space(name)
    assert space == load_search_space(REPOSITORY_ROOT / f"tune_spaces/{name}.yaml")
    config = load_config(space.recipe)
    space = space.resolve_domains(config)
    distributions = build_distributions(space)
    for bound in ("low", "high"):
        values = space.decode_parameters({key: getattr(item, bound) for key, item in distributions.items()})
        assert all(config.with_overrides(values).get_value(key) in space.search[key].boundary_values for key in values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("search: [", "not valid YAML"),
        ("- a", "must be a mapping"),
        ("teacher.ema: [0.9, 0.99]", "search: Field required"),
        ("search: {teacher.emma: [0.9, 0.99]}", "Did you mean teacher.ema"),
        ("search: {teacher.ema: {low: 0.9, high: 1}}", "teacher.ema is 1"),
        ("search: {teacher.ema: {low: 0.99, high: 0.9}}", "a larger `high`"),
        ("search: {teacher.ema: {min: 0.9, max: 0.99}}", "min: is not a known field"),
        ("search: {teacher.ema: [0.9]}", "two different choices"),
        ("search: {teacher.confidence_decay: {low: 0, high: 9, log: true}}", "above 0"),
        ("search: {train.crop: {low: 64, high: 256}}", "a `step`"),
        ("search: {model.architecture: [light, unnet]}", "Did you mean unet"),
        ("search: {data.held_out: [0.1, 0.2]}", "scored on"),
        ("search: {teacher.noise: [0, 0.1]}", "no effect in the recipe auto"),
        ("search: {weak.narrowing: [0, 0.1]}", "no effect on training"),
        ("search: {augment.hue: [0, 9]}", "no effect on greyscale"),
        ("{recipe: supervised, search: {teacher.ema: [0.9, 0.99]}}", "no effect in the recipe supervised"),
        ("{recipe: rucs, search: {pseudo_labels.threshold: [0.5, 0.9]}}", "no effect in the recipe rucs"),
        ("{recipe: rucs, search: {pseudo_labels.rounds: [1, 2]}}", "has no rounds"),
        ("{recipe: mean-teacher, search: {teacher.confidence_decay: [1, 9]}}", "no effect"),
        ("{set: {data.held_out: 0}, search: {teacher.ema: [0.9, 0.99]}}", "There are no validation images"),
    ],
)
def test_an_invalid_space_is_rejected_before_anything_is_written(grain_dataset, tmp_path, text, message):
    (tmp_path / "space.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        raypipe.tune(grain_dataset, tmp_path / "sweep", space=tmp_path / "space.yaml")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize(
    ("search", "expected_stages"),
    [
        ({"teacher.ema": [0.5, 0.9]}, ["teacher", "pseudo-labels-1"]),
        (THRESHOLD_SEARCH, ["teacher"]),
        ({"pseudo_labels.rounds": [1, 2]}, ["teacher"]),
        ({"pseudo_labels.rounds": [0, 2]}, []),
        ({"train.learning_rate": {"low": "1e-4", "high": "1e-2", "log": True}, **THRESHOLD_SEARCH}, []),
    ],
)
def test_stages_are_shared_up_to_the_first_that_depends_on_a_searched_key(dataset, search, expected_stages):
    record = dataset.build_record(search)
    assert [stage.name for stage in record.plan.stages[: record.shared]] == expected_stages
