"""Selecting the training device."""

import pytest
import torch

from raypipe import InputError
from raypipe.utils import device


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a GPU that torch does not see")
def test_a_gpu_that_torch_cannot_use_is_an_error_unless_it_is_hidden(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidiactl").touch()
    assert device.select_training_device().type != "cuda"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(InputError, match="cannot use the GPU"):
        device.select_training_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.select_training_device().type != "cuda"
