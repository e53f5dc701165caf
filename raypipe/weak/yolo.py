"""YOLOv8, the detector of Prokopov et al. (2025), through Ultralytics. That is under the AGPL, and so is an extra."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import cv2
import numpy as np
import torch

from raypipe.config import Config
from raypipe.data.images.io import encode_png
from raypipe.errors import InputError
from raypipe.utils.device import DeviceContext, select_device
from raypipe.weak.fcos import MAX_DETECTIONS, Example

BATCH_SIZE = 4
MAX_IMAGE_SIZE = 800
MAX_STRIDE = 32  # the input size must be a multiple of it
NMS_IOU_THRESHOLD = 0.5


class YoloDetector:
    """A `Detector` whose file is an Ultralytics checkpoint."""

    suffix: ClassVar[str] = ".pt"

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._load_model()  # rejects an invalid file before any worker starts

    def place(self, compute: DeviceContext) -> None:
        self._model = self._load_model()
        self._device = compute.device

    def __getstate__(self) -> dict[str, bytes]:
        """Omit the model: unpickling it would import Ultralytics before its offline mode is configured."""
        return {"_content": self._content}

    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        bgr = np.ascontiguousarray(rgb[..., ::-1])
        with _preserve_thread_counts():
            results = self._model.predict(
                bgr,
                device=self._device,
                max_det=MAX_DETECTIONS,
                agnostic_nms=True,
                iou=NMS_IOU_THRESHOLD,
                verbose=False,
            )
            return results[0].boxes.xyxy.cpu().numpy()

    def _load_model(self) -> Any:
        ultralytics, _ = _import_ultralytics()
        with TemporaryDirectory() as directory:
            Path(directory, "detector.pt").write_bytes(self._content)
            model = ultralytics.YOLO(f"{directory}/detector.pt")
        if model.task not in ("detect", "segment"):
            raise ValueError(f"its task is {model.task}")
        return model

    @staticmethod
    def train(name: str, examples: list[Example], config: Config, advance: Callable[[int], None]) -> bytes:
        steps_per_epoch = math.ceil(len(examples) / BATCH_SIZE)
        model = _create_model(name, config)
        model.add_callback("on_train_epoch_end", lambda _: advance(steps_per_epoch))
        first_image, _ = examples[0]
        with TemporaryDirectory() as directory, redirect_stdout(sys.stderr), _preserve_thread_counts():
            model.train(
                data=_write_yolo_dataset(Path(directory), examples),
                project=directory,
                name="run",
                epochs=math.ceil(config.weak.detector_steps / steps_per_epoch),
                batch=BATCH_SIZE,
                nbs=BATCH_SIZE,
                imgsz=min(MAX_IMAGE_SIZE, MAX_STRIDE * math.ceil(max(first_image.shape) / MAX_STRIDE)),
                device=select_device(),
                seed=config.train.seed,
                workers=0,
                amp=False,  # Ultralytics' AMP check would download another model
                deterministic=False,  # Ultralytics would leave it enabled for the whole process
                val=False,
                plots=False,
            )
            return Path(directory, "run/weights/last.pt").read_bytes()


def _create_model(name: str, config: Config) -> Any:
    ultralytics, _ = _import_ultralytics()
    if not config.model.pretrained:
        return ultralytics.YOLO(f"{name}.yaml")
    weights_path = os.path.expanduser(config.model.weights or f"{torch.hub.get_dir()}/checkpoints/{name}.pt")
    try:
        return ultralytics.YOLO(weights_path)  # downloads an official checkpoint to the path if it is missing
    except Exception as error:
        raise InputError(
            f"The weights of {name} could not be loaded or downloaded ({str(error)[:200]}).\n"
            f"Copy {name}.pt here and add --set model.weights={name}.pt\n"
            "To train without them: --set model.pretrained=false"
        ) from None


def _write_yolo_dataset(directory: Path, examples: list[Example]) -> str:
    """Write `examples` in the YOLO format, and return the path of the dataset's YAML file."""
    (directory / "images").mkdir()
    (directory / "labels").mkdir()
    for index, (rgb, boxes) in enumerate(examples):
        (directory / f"images/{index}.png").write_bytes(encode_png(rgb))
        height, width = rgb.shape[:2]
        box_centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        box_sizes = boxes[:, 2:] - boxes[:, :2]
        normalized_boxes = np.c_[box_centers, box_sizes] / (width, height, width, height)
        np.savetxt(directory / f"labels/{index}.txt", normalized_boxes, "0 %f %f %f %f")
    (directory / "data.yaml").write_text("{train: images, val: images, names: [object]}")
    return str(directory / "data.yaml")


@contextmanager
def _preserve_thread_counts() -> Iterator[None]:
    """Restore the thread counts of torch and OpenCV, which Ultralytics sets for the whole process, including SAM."""
    torch_thread_count = torch.get_num_threads()
    opencv_thread_count = cv2.getNumThreads()
    try:
        yield
    finally:
        torch.set_num_threads(torch_thread_count)
        cv2.setNumThreads(opencv_thread_count)


@cache
def _import_ultralytics() -> tuple[Any, TemporaryDirectory[str]]:
    """Import Ultralytics with private settings that disable analytics, experiment logging and package installation.

    The settings directory is returned too, so that the cache keeps it from being deleted.
    """
    config_directory = TemporaryDirectory()
    os.environ.update(
        YOLO_CONFIG_DIR=config_directory.name, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false"
    )
    try:
        with redirect_stdout(sys.stderr), _preserve_thread_counts():
            import ultralytics
    except ImportError:
        raise InputError("YOLO needs Ultralytics, which is under the AGPL: pip install 'raypipe[yolo]'") from None
    active_config_directory = ultralytics.utils.USER_CONFIG_DIR
    if active_config_directory.is_relative_to(config_directory.name):  # otherwise the caller imported it first
        ultralytics.settings.update({key: False for key, value in ultralytics.settings.items() if value is True})
        (active_config_directory / "Arial.ttf").touch()  # prevents a download of this font, which only plots use
    return ultralytics, config_directory
