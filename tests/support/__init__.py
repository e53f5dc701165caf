"""Helpers that the tests and the benchmarks share."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import raypipe

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
SITE_DIRECTORY = REPOSITORY_ROOT / "tests/site"
TINY_SETTINGS = {"model.pretrained": False, "model.encoder": "resnet10t", "train.crop": 64}
TINY_OPTIONS = [argument for key, value in TINY_SETTINGS.items() for argument in ("--set", f"{key}={value}")]


def train_tiny_model(data, out, steps=12, set=None, **options):
    """Call `raypipe.train` in this process, with `set` applied over `TINY_SETTINGS`."""
    return raypipe.train(data, out, steps=steps, local=True, set={**TINY_SETTINGS, **(set or {})}, **options)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return str(path)


def make_texture(seed, shape=(48, 64)):
    """Return a random image that is not a near-duplicate of any other seed's."""
    low_resolution = np.random.default_rng(seed).integers(40, 216, (shape[0] // 4, shape[1] // 4), np.uint8)
    return np.asarray(Image.fromarray(low_resolution).resize(shape[::-1], Image.Resampling.BICUBIC))


def write_image_mask_pairs(directory, masks, suffix="png"):
    for index, mask in enumerate(masks):
        shape = mask.size[::-1] if isinstance(mask, Image.Image) else mask.shape[:2]
        save_image(directory / f"images/{index}.png", make_texture(index, shape))
        save_image(directory / f"masks/{index}.{suffix}", mask)
    return directory


def build_subprocess_environment(**env_overrides):
    """Return this process's environment, with this interpreter's scripts first on PATH."""
    return {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **env_overrides}


def install_startup_hook(directory, source):
    """Return a PYTHONPATH with which every Python process runs the tests' sitecustomize and then `source`."""
    site_path = str(SITE_DIRECTORY / "sitecustomize.py")
    (directory / "sitecustomize.py").write_text(f"import runpy\nrunpy.run_path({site_path!r})\n{source}")
    return os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))


def run_command(*command, env=None, timeout=400, cwd=REPOSITORY_ROOT):
    arguments = [str(argument) for argument in command]
    return subprocess.run(
        arguments, env=env or build_subprocess_environment(), cwd=cwd, capture_output=True, text=True, timeout=timeout
    )


def write_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = cv2.VideoWriter_fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, 10, frames[0].shape[::-1])
    for frame in frames:
        writer.write(np.dstack([frame] * 3))
    writer.release()
    return str(path)


def read_table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def draw_discs(shape, *circles):
    """Return the instance ids of discs given as (row, column, radius). Overlaps go to the nearer centre."""
    y, x = np.indices(shape) + 0.5
    signed_distances = np.array([np.hypot(y - row, x - column) - radius for row, column, radius in circles])
    return np.where(signed_distances.min(0) <= 0, signed_distances.argmin(0) + 1, 0).astype(np.uint16)
