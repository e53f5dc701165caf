"""The `measure` command in a subprocess."""

import json
import sys

import numpy as np
from support import draw_discs, read_table, run_command, save_image

# Discs 1 and 2 touch, and the image border truncates disc 4.
INSTANCE_IDS = draw_discs((100, 200), (50, 30, 20), (50, 68, 20), (50, 130, 12), (5, 180, 15))


def test_empty_mask_is_measured_without_importing_torch(tmp_path):
    mask_path = save_image(tmp_path / "a.png", np.zeros_like(INSTANCE_IDS))
    arguments = ["measure", mask_path, "--out", tmp_path / "out", "--json"]
    result = run_command(sys.executable, "-X", "importtime", "-m", "raypipe", *arguments)
    assert json.loads(result.stdout)["objects"] == 0
    assert read_table(tmp_path / "out/objects.csv") == []
    assert " torch\n" not in result.stderr
