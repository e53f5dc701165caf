"""In-process inference with a trained model. It does not need Ray."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from raypipe.data.images.calibration import parse_pixel_size_override
from raypipe.data.images.io import DecodedImage, convert_to_pixel_array
from raypipe.data.images.preprocessing import PreprocessedImage
from raypipe.data.labels.schema import LabelClass
from raypipe.errors import InputError
from raypipe.inference.instances import InstanceSeparator, label_class_components
from raypipe.inference.tiles import resize_strips, run_sliding_window
from raypipe.inference.tta import TTA_SCALES, get_tta_tile_size, predict_with_tta
from raypipe.metrics.scores import ImageScore, score_image
from raypipe.models.serialization import ModelArtifact, ModelMetadata, read_model_artifact
from raypipe.models.spec import Network
from raypipe.storage.filesystem import PathOrUri
from raypipe.utils.device import DeviceContext

# This fraction of the pixels is added as certain foreground, so that the confidence of an empty image is defined.
CONFIDENCE_SMOOTHING_FRACTION = 0.002


@dataclass(frozen=True)
class Segmentation:
    """The prediction for one image, at its full resolution."""

    class_indices: np.ndarray  # indices into the model's classes
    instance_ids: np.ndarray | None  # instance ids, if the model predicts instance targets
    confidence: float  # the expected foreground IoU

    def get_instance_ids(self, classes: tuple[LabelClass, ...]) -> np.ndarray:
        """Return the predicted instance ids or, if there are none, the connected components of the class mask."""
        return label_class_components(self.class_indices, classes) if self.instance_ids is None else self.instance_ids


@dataclass(frozen=True)
class Segmenter:
    """A trained network on its device, with its preprocessing and post-processing. `load` creates one."""

    metadata: ModelMetadata
    network: Network
    device_context: DeviceContext
    tta: bool = False  # whether to apply test-time augmentation

    @classmethod
    def from_artifact(cls, artifact: ModelArtifact, tta: bool = False) -> "Segmenter":
        """Load the network of `artifact` onto the fastest available device."""
        device_context = DeviceContext.create()
        return cls(artifact.metadata, device_context.prepare_model(artifact.load_network()), device_context, tta)

    @property
    def classes(self) -> tuple[LabelClass, ...]:
        return self.metadata.labels.classes

    def predict(self, image: np.ndarray, pixel_size: str | None = None) -> np.ndarray:
        """Predict the class of each pixel.

        Args:
            image: An (H, W) or (H, W, C) array of any bit depth. Colour is in RGB or RGBA order.
            pixel_size: The size of one pixel, such as "0.5um". Required if the model was trained at a fixed physical
                scale (`data.pixel_size`).

        Returns:
            Class ids (H, W) as uint8. The rows that `data.crop_bottom` removed in training are not predicted and are 0.

        Raises:
            InputError: `image` has an unsupported shape or dtype, or `pixel_size` is invalid, or missing but required.
        """
        preprocessed = self._preprocess_array(image, pixel_size)
        return preprocessed.pad_info_bar(self.to_class_ids(self.segment_image(preprocessed)))

    def objects(self, image: np.ndarray, pixel_size: str | None = None) -> np.ndarray:
        """Predict the instance that each pixel belongs to.

        For a model that was trained on class labels alone, the instances are the connected components of each class.

        Args:
            image: An (H, W) or (H, W, C) array of any bit depth. Colour is in RGB or RGBA order.
            pixel_size: The size of one pixel, such as "0.5um". Required if the model was trained at a fixed physical
                scale (`data.pixel_size`).

        Returns:
            Instance ids (H, W) from 1, as uint16, or int32 if there are too many. The background and the rows that
            `data.crop_bottom` removed in training are 0.

        Raises:
            InputError: `image` has an unsupported shape or dtype, or `pixel_size` is invalid, or missing but required.
        """
        preprocessed = self._preprocess_array(image, pixel_size)
        return preprocessed.pad_info_bar(self.segment_image(preprocessed).get_instance_ids(self.classes))

    def to_class_ids(self, prediction: Segmentation) -> np.ndarray:
        """Map the class indices of `prediction` to class ids."""
        class_id_by_index = np.array([label_class.id for label_class in self.classes], np.uint8)
        return class_id_by_index[prediction.class_indices]

    def segment_image(self, image: PreprocessedImage) -> Segmentation:
        """Run the network and the post-processing on a preprocessed image."""
        postprocess = self.run_forward_pass(image)
        return postprocess()

    @torch.inference_mode()
    def run_forward_pass(self, image: PreprocessedImage) -> Callable[[], Segmentation]:
        """Run the network, and return a function that finishes the post-processing.

        That function holds no reference to `image`, so the caller can free the image first.
        """
        input_height, input_width = image.pixels.shape[:2]
        class_count = len(self.classes)
        # Instances are separated at the lower of the input and full resolutions; the higher one has no more detail.
        separation_shape = min((input_height, input_width), image.original_shape)
        separator = None
        if self.metadata.separation:
            separator = InstanceSeparator(separation_shape, self.classes, self.metadata.separation)
        confidence_meter = _ConfidenceMeter(self.classes)

        def iterate_class_logits() -> Iterator[Tensor]:
            """Yield strips of class logits, and pass each to the confidence meter and the separator."""
            for strip in resize_strips(self._iterate_logit_strips(image), input_height, separation_shape):
                class_logits = strip[:class_count]
                instance_logits = strip[class_count:]
                max_probability, strip_class_indices = confidence_meter.update(class_logits)
                if separator:
                    channels = [strip_class_indices.byte()]
                    for probability in (max_probability, *instance_logits.sigmoid()):
                        channels.append((255 * probability).round().byte())
                    separator.add_rows(torch.stack(channels, dim=2).cpu().numpy())
                yield class_logits

        class_indices = np.empty(image.original_shape, np.uint8)
        start_row = 0
        for strip in resize_strips(iterate_class_logits(), separation_shape[0], image.original_shape):
            end_row = start_row + strip.shape[1]
            # `max` is several times faster than `argmax` over a short first axis.
            class_indices[start_row:end_row] = strip.max(0).indices.byte().cpu().numpy()
            start_row = end_row
        area_scale = (input_height / separation_shape[0]) ** 2

        def postprocess() -> Segmentation:
            instance_ids = separator.compute_instance_ids(class_indices, area_scale) if separator else None
            return Segmentation(class_indices, instance_ids, confidence_meter.compute())

        return postprocess

    @torch.inference_mode()
    def compute_confidence(self, image: PreprocessedImage) -> float:
        """Compute the expected foreground IoU of the prediction, without building a mask."""
        confidence_meter = _ConfidenceMeter(self.classes)
        for strip in self._iterate_logit_strips(image):
            confidence_meter.update(strip[: len(self.classes)])
        return confidence_meter.compute()

    def evaluate_image(
        self, image: PreprocessedImage, true_class_indices: np.ndarray, true_instance_ids: np.ndarray | None
    ) -> ImageScore | None:
        """Predict `image` and compare the result with the ground truth. Return None if every pixel is ignored."""
        prediction = self.segment_image(image)
        instance_ids = None
        if true_instance_ids is not None:
            instance_ids = (true_instance_ids, prediction.get_instance_ids(self.classes))
        return score_image(true_class_indices, prediction.class_indices, len(self.classes), instance_ids)

    def _iterate_logit_strips(self, image: PreprocessedImage) -> Iterator[Tensor]:
        """Yield strips (C, rows, W) of the class logits, followed along C by any instance logits."""
        predict_tiles = partial(self.device_context.run_model, self.network)
        tile_size = self.metadata.tile
        max_scale = 1.0
        if self.tta:
            predict_tiles = partial(predict_with_tta, predict_tiles)
            tile_size = get_tta_tile_size(tile_size)
            max_scale = max(TTA_SCALES)
        device = self.device_context.device
        strips = run_sliding_window(predict_tiles, image.pixels, image.normalize, tile_size, device, max_scale)
        return (torch.cat(list(outputs.values())) for outputs in strips)

    def _preprocess_array(self, image: np.ndarray, pixel_size: str | None) -> PreprocessedImage:
        array = np.asarray(image)
        preprocessing = self.metadata.preparation
        if array.ndim not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
            raise InputError(
                f"An image is a numeric array of shape (H, W) or (H, W, C), not {array.dtype} {array.shape}."
            )
        if len(array) <= preprocessing.crop_bottom:
            raise InputError(
                f"The image has {len(array)} rows, and the model removes {preprocessing.crop_bottom} "
                "(data.crop_bottom)."
            )
        pixels = convert_to_pixel_array(array[: len(array) - preprocessing.crop_bottom])
        if pixels.shape[2] == 4 and preprocessing.channels in (1, 3):
            pixels = pixels[..., :3]
        decoded = DecodedImage(
            np.ascontiguousarray(pixels), parse_pixel_size_override(pixel_size), preprocessing.crop_bottom
        )
        return preprocessing.preprocess(decoded)


class _ConfidenceMeter:
    """Accumulates the foreground IoU that a prediction is expected to have if its probabilities are calibrated."""

    def __init__(self, classes: tuple[LabelClass, ...]) -> None:
        self._first_foreground_index = 1 if classes[0].id == 0 else 0
        self._expected_intersection = 0.0
        self._expected_errors = 0.0

    def update(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Add class logits (C, rows, W), and return each pixel's highest probability and its class index."""
        max_logits, class_indices = logits.max(0)
        max_probability = 1 / (logits - max_logits).exp_().sum(0)
        is_foreground = class_indices >= self._first_foreground_index
        smoothing = CONFIDENCE_SMOOTHING_FRACTION * class_indices.numel()
        self._expected_intersection += float((max_probability * is_foreground).sum()) + smoothing
        self._expected_errors += float((1 - max_probability).sum())
        return max_probability, class_indices

    def compute(self) -> float:
        return self._expected_intersection / (self._expected_intersection + self._expected_errors)


def load(run: PathOrUri, *, tta: bool = False) -> Segmenter:
    """Load a trained model for prediction in this process, on the fastest available device.

    Args:
        run: Local path or S3 URI of a run directory, a model directory or a registry.
        tta: Whether to apply test-time augmentation, which averages eight views of each image.

    Returns:
        A `Segmenter`, whose `predict` and `objects` take arrays.

    Raises:
        InputError: `run` contains no finished model, or the model is damaged or has a newer format version.
    """
    return Segmenter.from_artifact(read_model_artifact(run), tta)
