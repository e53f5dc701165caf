"""Box-prompted segmentation with SAM or SAM 2: one embedding per image, then the boxes are decoded in batches."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from raypipe.data.images.io import compute_scaled_shape, resize_image
from raypipe.data.images.preprocessing import IMAGENET_MEAN_STD
from raypipe.errors import InputError
from raypipe.models.hub import fetch_hub_file, translate_download_errors
from raypipe.utils.device import DeviceContext, run_with_oom_retry
from raypipe.weak.merge import InstanceMask

# How far a mask may extend beyond its approximate box.
BOX_MARGIN_FRACTION = 0.15
MIN_BOX_MARGIN_PIXELS = 2

# The decoder's cost grows with the number of embedding cells, so each box is decoded in a region of interest (ROI).
ROI_SIZES = (8, 12, 16, 24, 32, 48)  # in cells
ROI_CONTEXT_CELLS = 4
MAX_CPU_CELLS_PER_BATCH = 2**13
MAX_GPU_CELLS_PER_BATCH = 2**18

MIN_OBJECT_INPUT_SIZE = 12  # in pixels of SAM's input; smaller objects are segmented in tiles
TILE_MARGIN_FRACTION = 0.05

MODEL_CLASS_NAMES = {"sam": "SamModel", "sam2": "Sam2Model", "sam2_video": "Sam2Model"}  # by `model_type`
WATERSHED_HINT = "For the watershed alone, which needs no weights: --set weak.sam=none"


@dataclass(frozen=True)
class ImageEmbedding:
    feature_maps: list[Tensor]  # (C, H, W), the coarsest last
    input_scale: np.ndarray  # factors from the image's x and y to those of SAM's input
    image_shape: tuple[int, int]


class SamPredictor:
    """Wraps a `SamModel` or `Sam2Model` of transformers. Boxes are (N, 4) arrays of left, top, right and bottom."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval()
        self.device_context = DeviceContext(torch.device("cpu"), False)
        self._input_size = model.config.prompt_encoder_config.image_size
        self._is_sam1 = model.config.model_type == "sam"

    def move_to_device(self, device_context: DeviceContext) -> None:
        self.device_context = device_context
        self.model.to(device_context.device)

    def __call__(self, rgb: np.ndarray, boxes: np.ndarray) -> list[InstanceMask]:
        """Return one mask per box, in order. Objects that resizing would make too small are segmented in tiles."""
        longest_size = max(rgb.shape)
        image_size = np.array(rgb.shape[1::-1])  # width and height
        box_sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
        max_tile_sizes = self._input_size * np.maximum(1, box_sizes / MIN_OBJECT_INPUT_SIZE)
        pyramid_levels = np.log2(longest_size / max_tile_sizes).round().clip(min=0)  # each level halves the tile size
        box_centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        tile_coordinates = box_centers // (longest_size / 2**pyramid_levels)[:, None]
        tiles, tile_index_per_box = np.unique(np.c_[pyramid_levels, tile_coordinates], axis=0, return_inverse=True)

        masks_by_index: dict[int, InstanceMask] = {}
        for tile_index, (pyramid_level, column, row) in enumerate(tiles.tolist()):
            box_indices = np.flatnonzero(tile_index_per_box == tile_index)
            tile_boxes = boxes[box_indices]
            tile_size = longest_size / 2**pyramid_level
            # The last tile is shifted inwards, because resizing would distort a narrow remainder.
            tile_start = np.minimum(np.multiply((column, row), tile_size), image_size - tile_size)
            tile_end = np.multiply((column + 1, row + 1), tile_size)
            crop_start = np.minimum(tile_start, tile_boxes[:, :2].min(0)) - TILE_MARGIN_FRACTION * tile_size
            crop_end = np.maximum(tile_end, tile_boxes[:, 2:].max(0)) + TILE_MARGIN_FRACTION * tile_size
            left, top = crop_start.clip(0, image_size).astype(int).tolist()
            right, bottom = crop_end.clip(0, image_size).astype(int).tolist()
            instances = self.decode_masks(
                self.compute_embedding(rgb[top:bottom, left:right]), tile_boxes - (left, top, left, top)
            )
            for box_index, instance in zip(box_indices.tolist(), instances, strict=True):
                masks_by_index[box_index] = replace(instance, top=instance.top + top, left=instance.left + left)
        return [masks_by_index[box_index] for box_index in range(len(boxes))]

    @torch.inference_mode()
    def compute_embedding(self, rgb: np.ndarray) -> ImageEmbedding:
        """Run the image encoder on an (H, W, 3) uint8 image."""
        input_size = self._input_size
        image_shape = (rgb.shape[0], rgb.shape[1])
        # SAM was trained on images that are padded to a square, and SAM 2 on images that are stretched to one.
        if self._is_sam1:
            height, width = compute_scaled_shape(image_shape, input_size / max(image_shape))
        else:
            height = width = input_size
        mean, std = IMAGENET_MEAN_STD
        model_input = np.zeros((input_size, input_size, 3), np.float32)
        model_input[:height, :width] = (resize_image(rgb, (height, width)) / 255 - mean) / std
        with self.device_context.autocast():
            encoder_output = self.model.get_image_embeddings(self._to_tensor(model_input).permute(2, 0, 1)[None])
        feature_maps = [encoder_output] if self._is_sam1 else encoder_output
        input_scale = np.array([width / image_shape[1], height / image_shape[0]])
        return ImageEmbedding([feature_map[0] for feature_map in feature_maps], input_scale, image_shape)

    @torch.inference_mode()
    def decode_masks(self, embedding: ImageEmbedding, boxes: np.ndarray) -> list[InstanceMask]:
        """Run the mask decoder, and return one mask per box, in order."""
        grid_size = embedding.feature_maps[-1].shape[1]  # in cells
        box_scale = np.tile(embedding.input_scale, 2)
        # Without autocast: a coordinate in bf16 would be wrong by several pixels.
        sparse_prompts, dense_prompts = self.model.get_prompt_embeddings(
            input_boxes=self._to_tensor(boxes * box_scale)[None]
        )
        positional_embeddings = self.model.get_image_wide_positional_embeddings()[0]
        mask_bounds = _expand_boxes(boxes, embedding.image_shape)
        roi_sizes, roi_origins = _select_rois(mask_bounds * box_scale * grid_size / self._input_size, grid_size)

        def decode_batch(roi_size: int, box_indices: list[int]) -> tuple[Tensor, ...]:
            *high_resolution_features, image_features, positional_features = (
                _crop_rois(feature_map, roi_origins[box_indices], roi_size, grid_size)
                for feature_map in (*embedding.feature_maps, positional_embeddings)
            )
            sam2_arguments = {"high_resolution_features": high_resolution_features} if high_resolution_features else {}
            with self.device_context.autocast():
                return self.model.mask_decoder(
                    image_embeddings=image_features,
                    image_positional_embeddings=positional_features,
                    sparse_prompt_embeddings=sparse_prompts[0, box_indices, None],
                    dense_prompt_embeddings=dense_prompts[..., :1, :1],
                    multimask_output=False,
                    **sam2_arguments,
                )

        is_cpu = self.device_context.device.type == "cpu"
        max_cells_per_batch = MAX_CPU_CELLS_PER_BATCH if is_cpu else MAX_GPU_CELLS_PER_BATCH
        masks_by_index = {}
        for roi_size in np.unique(roi_sizes).tolist():
            box_indices = np.flatnonzero(roi_sizes == roi_size).tolist()
            batch_size = max(1, max_cells_per_batch // roi_size**2)
            for batch_indices, outputs in run_with_oom_retry(partial(decode_batch, roi_size), box_indices, batch_size):
                logits, predicted_ious = outputs[:2]
                logits_per_cell = logits.shape[-1] / roi_size
                logits_per_pixel = embedding.input_scale * grid_size / self._input_size * logits_per_cell
                logit_maps = logits[:, 0, 0].float().cpu().numpy()
                for box_index, logit_map, predicted_iou in zip(
                    batch_indices, logit_maps, predicted_ious.ravel().tolist(), strict=True
                ):
                    origin = roi_origins[box_index] * logits_per_cell
                    masks_by_index[box_index] = _resample_mask(
                        logit_map, origin, logits_per_pixel, mask_bounds[box_index], predicted_iou
                    )
        return [masks_by_index[box_index] for box_index in range(len(boxes))]

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.float32, copy=False)).to(self.device_context.device)


def load_sam(name_or_path: str) -> SamPredictor:
    """Load SAM or SAM 2 from a directory that transformers saved, or from a repository on the Hugging Face Hub."""
    import transformers  # takes seconds to import

    transformers.logging.set_verbosity_error()  # SAM 2's checkpoint includes layers for video, which are not used
    transformers.logging.disable_progress_bar()
    directory = os.path.expanduser(name_or_path)
    if not os.path.isdir(directory):
        directory = _download_checkpoint(name_or_path)
    try:
        model_type = transformers.PreTrainedConfig.get_config_dict(directory)[0].get("model_type")
        if model_type not in MODEL_CLASS_NAMES:
            raise ValueError(f"its config.json is of a {model_type} model" if model_type else "it has no config.json")
        model_class = getattr(transformers, MODEL_CLASS_NAMES[model_type])
        model, loading_info = model_class.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
        if loading_info["missing_keys"]:  # transformers would initialise them randomly
            raise ValueError(f"{len(loading_info['missing_keys'])} of its tensors are missing")
    except Exception as error:  # safetensors and transformers each have their own exception types
        raise InputError(
            f"weak.sam={name_or_path} does not contain SAM or SAM 2: {str(error)[:300]}\n{WATERSHED_HINT}"
        ) from None
    return SamPredictor(model)


def _download_checkpoint(repo_id: str) -> str:
    with translate_download_errors(
        f"weak.sam={repo_id} is not a directory, and its weights",
        download_arguments=f"{repo_id} config.json model.safetensors --local-dir sam",
        config_key="weak.sam",
        local_path="sam",
        fallback_hint=WATERSHED_HINT,
    ):
        fetch_hub_file(repo_id, "config.json")
        return os.path.dirname(fetch_hub_file(repo_id, "model.safetensors"))


def _expand_boxes(boxes: np.ndarray, image_shape: tuple[int, int]) -> np.ndarray:
    """Return the integer bounds of each box's mask: the box plus its margin, clipped to the image."""
    height, width = image_shape
    margins = np.maximum(BOX_MARGIN_FRACTION * (boxes[:, 2:] - boxes[:, :2]), MIN_BOX_MARGIN_PIXELS)
    bounds = np.c_[np.floor(boxes[:, :2] - margins), np.ceil(boxes[:, 2:] + margins)]
    return bounds.clip(0, (width, height, width, height)).astype(int)


def _select_rois(cell_bounds: np.ndarray, grid_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the size and the (x, y) origin of the smallest square ROI around each box. All values are in cells."""
    available_sizes = np.array([*(size for size in ROI_SIZES if size < grid_size), grid_size])
    required_sizes = (cell_bounds[:, 2:] - cell_bounds[:, :2]).max(1) + ROI_CONTEXT_CELLS
    roi_sizes = available_sizes[np.searchsorted(available_sizes, required_sizes.clip(max=grid_size))]
    centered_origins = (cell_bounds[:, :2] + cell_bounds[:, 2:] - roi_sizes[:, None]) / 2
    return roi_sizes, centered_origins.round().clip(0, grid_size - roi_sizes[:, None]).astype(int)


def _crop_rois(feature_map: Tensor, roi_origins: np.ndarray, roi_size: int, grid_size: int) -> Tensor:
    features_per_cell = feature_map.shape[1] // grid_size
    crop_size = roi_size * features_per_cell
    crop_origins = (roi_origins * features_per_cell).tolist()
    return torch.stack([feature_map[:, top : top + crop_size, left : left + crop_size] for left, top in crop_origins])


def _resample_mask(
    logits: np.ndarray, origin: np.ndarray, logits_per_pixel: np.ndarray, bounds: np.ndarray, predicted_iou: float
) -> InstanceMask:
    """Interpolate `logits`, which start at `origin`, at the image's pixels within `bounds`, and threshold them."""
    left, top, right, bottom = bounds.tolist()
    affine_matrix = np.c_[np.diag(logits_per_pixel), (bounds[:2] + 0.5) * logits_per_pixel - 0.5 - origin]
    resampled_logits = cv2.warpAffine(
        logits,
        affine_matrix,
        (right - left, bottom - top),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return InstanceMask(top, left, resampled_logits > 0, predicted_iou)
