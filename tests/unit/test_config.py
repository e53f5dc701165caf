from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import REPOSITORY_ROOT

from raypipe import InputError
from raypipe.config import PSEUDO_LABELING_METHOD, iter_config_keys, list_recipe_names, load_config
from raypipe.training.stages import expand_stages, validate_stages


@pytest.mark.parametrize("recipe", list_recipe_names())
def test_every_recipe_has_valid_stages(recipe):
    config = load_config(recipe)
    validate_stages(config)
    assert config.stages[0].method != PSEUDO_LABELING_METHOD


def test_options_override_set_which_overrides_the_recipe(tmp_path):
    recipe = tmp_path / "custom.yaml"
    recipe.write_bytes("\ufeffextends: rucs\r\ntrain:\r\n  learning_rate: 1e-4\r\n  crop: 64\r\n  seed: 1\r\n".encode())
    train_config = load_config(recipe, ["train.crop=96", "train.seed=2"], seed=3, minutes=2).train
    assert (train_config.learning_rate, train_config.crop, train_config.seed, train_config.optimizer) == (
        1e-4,
        96,
        3,
        "sgd",
    )
    assert (train_config.minutes, train_config.steps) == (2, None)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("teacher.emma=0.9", "Did you mean teacher.ema"),
        ("encoder=resnet18", "Did you mean model.encoder"),
        ("teacher.ema=1.5", "teacher.ema is 1.5"),
        ("teacher.ema=0,99", "teacher.ema is '0,99'"),
        ("train.crop=100", "multiple of 32"),
        ("train.learning_rate=.nan", "train.learning_rate"),
        ("train.crop", "has no value"),
        ("train.crop=[", "not valid YAML"),
    ],
)
def test_the_error_names_an_invalid_setting(setting, message):
    with pytest.raises(InputError, match=message):
        load_config("auto", [setting])


def test_an_unknown_recipe_lists_the_known_ones():
    with pytest.raises(InputError, match="self-training"):
        load_config("selftraining")


@given(st.integers(1, 300), st.integers(0, 4), st.booleans())
def test_any_number_of_steps_is_divided_exactly(steps, rounds, refit):
    settings = {
        "pseudo_labels.rounds": rounds,
        "pseudo_labels.share": 0.6,
        "train.refit": refit,
        "train.unlabeled_batch": 4,
    }
    stages = expand_stages(load_config("self-training", settings, steps=steps), None)
    assert sum(stage.steps for stage in stages if stage.method != PSEUDO_LABELING_METHOD) == steps
    assert stages[0].method == "supervised" and all(stage.steps >= 1 for stage in stages)
    for previous_stage, stage in pairwise(stages):
        assert (previous_stage.method == PSEUDO_LABELING_METHOD) == (stage.method == "pseudo-labels")


def test_every_setting_is_documented():
    documentation = (REPOSITORY_ROOT / "docs/settings.md").read_text()
    assert [key for key in iter_config_keys() if f"`{key}`" not in documentation] == []
