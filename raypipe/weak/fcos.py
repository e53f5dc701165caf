"""The default detector: torchvision's FCOS on a ResNet-18, reduced in size for many small objects of one class."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FeaturePyramidNetwork

from raypipe.config import AugmentConfig, Config
from raypipe.data.images.io import compute_scaled_shape, resize_image
from raypipe.data.images.preprocessing import IMAGENET_MEAN_STD
from raypipe.methods.augment import apply_photometric_augmentation
from raypipe.models.encoders import build_encoder, fetch_pretrained_weights
from raypipe.models.serialization import deserialize_state_dict, serialize_state_dict
from raypipe.models.spec import NetworkSpec
from raypipe.storage.versioned_json import validate_format_version
from raypipe.training.lr_schedule import compute_lr_factor
from raypipe.utils.device import DeviceContext, configure_malloc

FORMAT_VERSION = 1

ENCODER_NAME = "resnet18"
FEATURE_STRIDES = (4, 8, 16, 32)
FPN_CHANNELS = 64

# Images are scaled so that the median box has `TARGET_BOX_SIZE`, as far as `MAX_IMAGE_SIZE` allows.
TARGET_BOX_SIZE = 32
MAX_IMAGE_SIZE = 2048

CROP_SIZE = 224
BATCH_SIZE = 4
MAX_SCALE_JITTER = 1.3
OBJECT_CROP_PROBABILITY = 0.7  # most crops are sampled near a box, so that sparse objects are learned too
MIN_BOX_VISIBILITY = 0.3  # the fraction of a box's area that a crop must contain
LEARNING_RATE = 2e-3
ENCODER_LEARNING_RATE = 4e-4
MAX_GRADIENT_NORM = 10

MAX_DETECTIONS = 5000
MIN_SCORE_THRESHOLD = 0.05
NMS_IOU_THRESHOLD = 0.35
MAX_CALIBRATION_IMAGES = 8

Example = tuple[np.ndarray, np.ndarray]  # an (H, W, 3) uint8 image and its (N, 4) boxes


class FcosDetector:
    """A `Detector` whose safetensors file contains the weights, the input scale and the score threshold."""

    suffix: ClassVar[str] = ".safetensors"

    def __init__(self, content: bytes) -> None:
        tensors = deserialize_state_dict(content)
        validate_format_version("The detector", int(tensors.pop("format_version")), FORMAT_VERSION)
        self._scale = float(tensors.pop("scale"))
        self._model = _build_model(None).eval()
        self._model.score_thresh = float(tensors.pop("threshold"))
        self._model.load_state_dict(tensors)
        self._device_context = DeviceContext(torch.device("cpu"), False)

    def place(self, compute: DeviceContext) -> None:
        self._device_context = compute
        self._model = compute.prepare_model(self._model)

    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        image, box_scale = _rescale_image(rgb, self._scale)
        return _detect_objects(self._model, self._device_context, image)["boxes"].cpu().numpy() / box_scale

    @staticmethod
    def train(name: str, examples: list[Example], config: Config, advance: Callable[[int], None]) -> bytes:
        configure_malloc()
        weights_path = fetch_pretrained_weights(ENCODER_NAME, config.model.weights) if config.model.pretrained else None
        box_sizes = np.concatenate([np.sqrt(_compute_box_areas(boxes)) for _, boxes in examples])
        scale = min(4, TARGET_BOX_SIZE / float(np.median(box_sizes)))
        device_context = DeviceContext.create()
        scaled_examples = []
        for rgb, boxes in examples:
            image, box_scale = _rescale_image(rgb, scale)
            scaled_examples.append((image, boxes * box_scale))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.train.seed)
            model = device_context.prepare_model(_build_model(weights_path))
            _train_model(model, device_context, scaled_examples, config, advance)
        threshold = _calibrate_score_threshold(model, device_context, scaled_examples)
        metadata = {"format_version": FORMAT_VERSION, "scale": scale, "threshold": threshold}
        return serialize_state_dict(model.state_dict() | {key: torch.tensor(value) for key, value in metadata.items()})


def _train_model(
    model: FCOS,
    device_context: DeviceContext,
    examples: list[Example],
    config: Config,
    on_progress: Callable[[int], None],
) -> None:
    step_count = config.weak.detector_steps
    rng = np.random.default_rng(config.train.seed)
    encoder_parameters = set(model.backbone.encoder.parameters())
    parameter_groups = [
        {"params": [parameter for parameter in model.parameters() if parameter not in encoder_parameters]},
        {"params": [parameter for parameter in model.parameters() if parameter in encoder_parameters]},
    ]
    base_learning_rates = (LEARNING_RATE, ENCODER_LEARNING_RATE if config.model.pretrained else LEARNING_RATE)
    optimizer = torch.optim.AdamW(parameter_groups, betas=(0.9, 0.99), fused=True)
    for step in range(step_count):
        warmup_progress = 20 * (step + 1) / step_count  # the warm-up is the first 5% of the steps
        lr_factor = compute_lr_factor(step / step_count, warmup_progress)
        for group, base_learning_rate in zip(optimizer.param_groups, base_learning_rates, strict=True):
            group["lr"] = lr_factor * base_learning_rate
        crops = [_sample_crop(examples[index], rng) for index in rng.integers(len(examples), size=BATCH_SIZE)]
        images = _normalize_images(np.stack([image for image, _ in crops]), device_context)
        images = apply_photometric_augmentation(images, AugmentConfig())
        targets = []
        for _, crop_boxes in crops:
            boxes = torch.tensor(crop_boxes, dtype=torch.float32, device=device_context.device)
            targets.append({"boxes": boxes, "labels": boxes.new_zeros(len(boxes)).long()})
        with device_context.autocast():
            losses = model(list(images), targets)
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        if nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM).isfinite():
            optimizer.step()
        on_progress(1)
    model.eval()


def _sample_crop(example: Example, rng: np.random.Generator) -> Example:
    """Return a random crop of `CROP_SIZE` with scale jitter and flips, and the boxes that are visible in it."""
    image, boxes = example
    source_size = round(CROP_SIZE * MAX_SCALE_JITTER ** rng.uniform(-1, 1))
    image_size = np.array(image.shape[1::-1])  # width and height
    if len(boxes) and rng.random() < OBJECT_CROP_PROBABILITY:
        anchor_point = rng.choice(boxes).reshape(2, 2).mean(0)
    else:
        anchor_point = rng.uniform(0, image_size)
    origin = anchor_point - source_size * rng.uniform(0.1, 0.9, 2)
    origin = origin.clip(0, np.maximum(image_size - source_size, 0)).astype(int)
    left, top = origin
    crop = image[top : top + source_size, left : left + source_size]
    padding = ((0, source_size - crop.shape[0]), (0, source_size - crop.shape[1]), (0, 0))
    crop = resize_image(np.pad(crop, padding), (CROP_SIZE, CROP_SIZE))

    transformed_boxes = (boxes - np.tile(origin, 2)) * CROP_SIZE / source_size
    crop_boxes = transformed_boxes.clip(0, CROP_SIZE)
    min_areas = MIN_BOX_VISIBILITY * np.minimum(_compute_box_areas(transformed_boxes), CROP_SIZE**2)
    crop_boxes = crop_boxes[_compute_box_areas(crop_boxes) > min_areas]
    for axis in np.flatnonzero(rng.random(2) < 0.5).tolist():  # 0 is x, and 1 is y
        crop = np.flip(crop, 1 - axis)
        crop_boxes[:, [axis, axis + 2]] = CROP_SIZE - crop_boxes[:, [axis + 2, axis]]
    return crop, crop_boxes


def _calibrate_score_threshold(model: FCOS, device_context: DeviceContext, examples: list[Example]) -> float:
    """Return the score threshold at which the number of detections equals the number of annotated boxes."""
    calibration_examples = examples[:: math.ceil(len(examples) / MAX_CALIBRATION_IMAGES)]
    scores = torch.cat([_detect_objects(model, device_context, image)["scores"] for image, _ in calibration_examples])
    scores = scores.sort(descending=True).values
    box_count = sum(len(boxes) for _, boxes in calibration_examples)
    if len(scores) <= box_count:
        return MIN_SCORE_THRESHOLD
    # The midpoint, in case there is a gap between the scores of objects and those of noise.
    return float(scores[max(0, box_count - 1) : box_count + 1].mean())


@torch.inference_mode()
def _detect_objects(model: FCOS, device_context: DeviceContext, image: np.ndarray) -> dict[str, Tensor]:
    with device_context.autocast():
        return model(list(_normalize_images(image[None], device_context)))[0]


def _compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _rescale_image(rgb: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the resized image, and the four factors that map its boxes to the new size."""
    shape = compute_scaled_shape(rgb.shape, min(scale, MAX_IMAGE_SIZE / max(rgb.shape)))
    scale_xy = np.divide(shape, rgb.shape[:2])[::-1]
    return resize_image(rgb, shape), np.tile(scale_xy, 2)


def _normalize_images(images: np.ndarray, device_context: DeviceContext) -> Tensor:
    mean, std = IMAGENET_MEAN_STD
    normalized_images = ((images / np.float32(255) - mean) / std).astype(np.float32)
    return torch.from_numpy(normalized_images).to(device_context.device).permute(0, 3, 1, 2)


def _build_model(weights_path: str | None) -> FCOS:
    anchor_generator = AnchorGenerator(
        sizes=tuple((stride,) for stride in FEATURE_STRIDES), aspect_ratios=((1.0,),) * len(FEATURE_STRIDES)
    )
    model = FCOS(
        _FpnBackbone(weights_path),
        num_classes=1,
        anchor_generator=anchor_generator,
        head=_Float32Head(FPN_CHANNELS, num_anchors=1, num_classes=1, num_convs=2),
        score_thresh=MIN_SCORE_THRESHOLD,
        nms_thresh=NMS_IOU_THRESHOLD,
        detections_per_img=MAX_DETECTIONS,
        topk_candidates=2 * MAX_DETECTIONS,
    )
    model.transform = _NoResizeTransform(min_size=0, max_size=0, image_mean=[0.0] * 3, image_std=[1.0] * 3)
    # With a bias of zero, half of the outputs of the following ReLU would start without a gradient.
    nn.init.constant_(model.head.regression_head.bbox_reg.bias, 3)
    return model


class _FpnBackbone(nn.Module):
    """An encoder with a feature pyramid. The submodule names are stored, as keys of the detector's file."""

    out_channels = FPN_CHANNELS

    def __init__(self, weights_path: str | None) -> None:
        super().__init__()
        model_config = NetworkSpec(
            architecture="fcos", channels=3, classes=1, encoder=ENCODER_NAME, encoder_weights=weights_path
        )
        self.encoder = build_encoder(model_config)
        self.neck = FeaturePyramidNetwork(
            [self.encoder.feature_channels[stride] for stride in FEATURE_STRIDES], FPN_CHANNELS
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.encoder(images.contiguous(memory_format=torch.channels_last))
        pyramid = self.neck({str(stride): features[stride] for stride in FEATURE_STRIDES})
        # In float32, like the head's outputs: torchvision computes box coordinates in the dtype of these tensors.
        return {name: feature_map.float() for name, feature_map in pyramid.items()}


class _Float32Head(FCOSHead):
    def forward(self, feature_maps: list[Tensor]) -> dict[str, Tensor]:
        return {name: output.float() for name, output in super().forward(feature_maps).items()}


class _NoResizeTransform(GeneralizedRCNNTransform):
    def resize(self, image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
        return image, target
