"""The `Detector` extension point and its registry. A detector predicts boxes for images that have no annotation."""

from collections.abc import Callable
from typing import ClassVar, Protocol

import numpy as np

from raypipe.config import Config
from raypipe.errors import InputError
from raypipe.storage import filesystem
from raypipe.utils.device import DeviceContext
from raypipe.weak.fcos import Example, FcosDetector
from raypipe.weak.yolo import YoloDetector


class Detector(Protocol):
    """A single-class object detector. Register an implementation in `DETECTORS` to offer it as `--detector NAME`.

    An instance is pickled and sent to each worker, so it must be picklable.

    Attributes:
        suffix: The extension of its model files, in lower case and with the dot. It selects the class for a file.
    """

    suffix: ClassVar[str]

    def __init__(self, content: bytes) -> None:
        """Load a trained detector.

        Args:
            content: The bytes of a model file, as `train` returns them.

        Raises:
            Exception: Of any type, if `content` is invalid. It is reported to the user as an `InputError`.
        """

    def place(self, compute: DeviceContext) -> None:
        """Move the model to a device. Called in each process, before its first image.

        Args:
            compute: The device, and its mixed-precision setting.
        """

    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        """Detect the objects in one image.

        Args:
            rgb: An (H, W, 3) uint8 image.

        Returns:
            An (N, 4) array of left, top, right and bottom, in the pixel coordinates of `rgb`.
        """

    @staticmethod
    def train(name: str, examples: list[Example], config: Config, advance: Callable[[int], None]) -> bytes:
        """Train a detector on the user's boxes.

        Args:
            name: The key in `DETECTORS` that the user chose. It selects the variant if a class has several keys.
            examples: Pairs of an (H, W, 3) uint8 image and its (N, 4) boxes of left, top, right and bottom.
            config: The settings, including `weak.detector_steps`, `model.pretrained` and `train.seed`.
            advance: A progress callback, which takes the number of steps completed since the previous call.

        Returns:
            The bytes of a model file that `__init__` can load.
        """


DETECTORS: dict[str, type[Detector]] = {
    "fcos": FcosDetector,
    **{f"yolov8{variant}": YoloDetector for variant in "nsmlx"},
}
DEFAULT_DETECTOR = "fcos"


def load_detector(uri: str, detector_class: type[Detector] | None = None) -> Detector:
    """Load the model file at `uri`. Without a `detector_class`, the file's extension selects one."""
    if detector_class is None:
        matching_classes = (candidate for candidate in DETECTORS.values() if uri.lower().endswith(candidate.suffix))
        detector_class = next(matching_classes, None)
    if detector_class is None or not filesystem.is_file(uri):
        raise InputError(
            f"There is no detector {uri}. --detector takes one to train on your boxes ({', '.join(DETECTORS)}), "
            "a detector-*.safetensors file of an earlier run, or an Ultralytics .pt file."
        )
    content = filesystem.read_bytes(uri)
    try:
        return detector_class(content)
    except InputError:
        raise
    except Exception as error:  # safetensors, pickle and torch each have their own exception types
        raise InputError(f"{uri} is damaged, or not a detector: {str(error)[:200]}") from None
