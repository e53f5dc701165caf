"""The registered architectures in the `train`, `evaluate` and `suggest` commands."""

import sys

import pytest
from support import TINY_SETTINGS
from support.network_configs import NETWORK_CONFIGS, format_test_id, reduce_network_sizes

import raypipe
from raypipe import InputError

# The tests of the recipes train the other two.
TRAINING_CONFIGS = [config for config in NETWORK_CONFIGS if config["architecture"] not in ("light", "be-unet")]


@pytest.mark.parametrize("network_config", TRAINING_CONFIGS, ids=format_test_id)
def test_an_architecture_learns_in_a_teacher_student_recipe_and_supports_suggest(
    network_config, grain_dataset, grain_test_dataset, tmp_path, monkeypatch
):
    reduce_network_sizes(monkeypatch)
    overrides = {
        **TINY_SETTINGS,
        "model.architecture": network_config["architecture"],
        "model.encoder": network_config["encoder"] or "auto",
        "train.unlabeled_batch": 2,
    }
    raypipe.train(grain_dataset, tmp_path, steps=60, local=True, set=overrides)
    assert raypipe.evaluate(tmp_path, grain_test_dataset)["jaccard"] > 0.4  # an all-foreground prediction scores 0.2
    assert len(raypipe.suggest(tmp_path, grain_test_dataset / "images", 2)) == 2


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"model.architecture": "swin-unetr"}, r"raypipe\[monai\]"),
        ({"model.architecture": "segformer", "model.encoder": "mit-b0"}, "hf download nvidia/mit-b0"),
        (
            {"model.architecture": "deeplabv3", "model.boundary_enhancement": True},
            "does not support boundary enhancement",
        ),
    ],
)
def test_a_missing_dependency_or_unsupported_option_fails_before_training(
    grain_dataset, tmp_path, monkeypatch, overrides, expected_message
):
    monkeypatch.setitem(sys.modules, "monai.networks", None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match=expected_message):
        raypipe.train(grain_dataset, tmp_path / "run", steps=1, local=True, set=overrides)
    assert not (tmp_path / "run").exists()
