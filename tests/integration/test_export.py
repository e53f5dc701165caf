"""The `export` command on a trained model."""

import re

import numpy as np
import pytest
from PIL import Image
from support import REPOSITORY_ROOT

import raypipe
from raypipe import InputError


def test_the_documented_onnx_example_matches_predict(trained_run, grain_test_dataset, tmp_path, monkeypatch):
    raypipe.export(trained_run, tmp_path / "model.onnx")
    assert str(REPOSITORY_ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
    monkeypatch.chdir(tmp_path)
    example_code = re.search(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/export.md").read_text(), re.DOTALL)[1]
    example_namespace = {}
    exec(example_code, example_namespace)
    image = np.asarray(Image.open(grain_test_dataset / "images/000.png"))[:110, :121]
    expected_mask = raypipe.load(trained_run).predict(image)
    assert (example_namespace["segment"](image) == expected_mask).mean() > 0.99


def test_an_output_path_without_the_onnx_suffix_is_rejected(trained_run):
    with pytest.raises(InputError, match=r"ends in \.onnx"):
        raypipe.export(trained_run, trained_run / "model/weights.safetensors")
