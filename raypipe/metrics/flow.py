"""Dense optical flow between two 8-bit greyscale images, with OpenCV's DIS or torchvision's RAFT."""

import math
import os

import cv2
import numpy as np

from raypipe.data.images.io import compute_scaled_shape
from raypipe.errors import InputError
from raypipe.metrics.stability import FlowEstimator

MAX_RAFT_PIXELS = 2**19  # larger frames are downscaled, because RAFT's memory is quadratic in the pixel count
MIN_DIS_SIZE = 64
MIN_RAFT_SIZE = 128


def compute_dis_flow(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Compute the flow (H, W, 2) from `source` to `target` with dense inverse search."""
    height, width = source.shape
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow = estimator.calc(_pad_image(source, MIN_DIS_SIZE), _pad_image(target, MIN_DIS_SIZE), None)  # type: ignore[call-overload]
    return flow[:height, :width]


def load_raft_estimator(weights_path: str) -> FlowEstimator:
    """Load torchvision's `raft_large` or `raft_small` from a weights file, and return it as a flow estimator."""
    import torch  # takes seconds to import, and DIS does not need it
    from torchvision.models.optical_flow import raft_large, raft_small

    from raypipe.utils.device import select_device

    try:
        state_dict = torch.load(os.path.expanduser(weights_path), map_location="cpu", weights_only=True)
        is_large = any(key.startswith("mask_predictor") for key in state_dict)
        network = raft_large() if is_large else raft_small()
        network.load_state_dict(state_dict)
    except Exception as error:  # pickle and torch raise unrelated exception types
        raise InputError(
            f"--raft {weights_path} does not hold torchvision's RAFT: {str(error)[:200]}\n"
            "Name the .pth file of its raft_large or raft_small, or omit --raft to use OpenCV's flow."
        ) from None
    device = select_device()
    network.eval().to(device)

    def preprocess_frame(frame: np.ndarray, height: int, width: int) -> torch.Tensor:
        resized = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)
        normalized = torch.from_numpy(_pad_image(resized, MIN_RAFT_SIZE)).to(device) / 127.5 - 1
        return normalized.expand(1, 3, -1, -1)

    @torch.inference_mode()
    def estimate_flow(source: np.ndarray, target: np.ndarray) -> np.ndarray:
        full_height, full_width = source.shape
        height, width = compute_scaled_shape(source.shape, min(1, math.sqrt(MAX_RAFT_PIXELS / source.size)))
        flow_iterations = network(preprocess_frame(source, height, width), preprocess_frame(target, height, width))
        flow = flow_iterations[-1][0, :, :height, :width].permute(1, 2, 0).contiguous().cpu().numpy()
        displacement_scale = np.divide((full_width, full_height), (width, height), dtype=np.float32)
        return cv2.resize(flow, (full_width, full_height)) * displacement_scale

    return estimate_flow


def _pad_image(image: np.ndarray, min_size: int) -> np.ndarray:
    """Pad the bottom and right edges: both estimators need a minimum size, and RAFT needs a multiple of 8."""
    padding = [(0, max(min_size - size, -size % 8)) for size in image.shape]
    return np.pad(image, padding, mode="edge")
