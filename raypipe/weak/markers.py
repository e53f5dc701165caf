"""Marker detection and the marker-controlled watershed (Prokopov et al. 2025). A marker is a specular highlight."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from raypipe.data.images.io import compute_scaled_shape, resize_image
from raypipe.data.labels.schema import compute_nearest_indices

MAX_WORKING_PIXELS = 2**20  # a larger image is downscaled to this working resolution

# Fractions of the geometric mean of the image's height and width.
ILLUMINATION_SIGMA_FRACTION = 0.09  # gives the paper's sigma of about 60 at 800x600
TOP_HAT_KERNEL_FRACTION = 0.045  # the kernel bounds the width of a marker
MIN_TOP_HAT_KERNEL_SIZE = 25  # in pixels; a small image is more often a crop of a scene than a whole scene

LOG_OFFSET_FRACTION = 0.1  # of the mean; added before the logarithm so that noise in dark regions is not amplified
MIN_CONTRAST = 0.04  # in log units
MIN_CONTRAST_TO_NOISE_RATIO = 4  # in standard deviations of the noise
QUANTIZATION_LEVELS_PER_LOG_UNIT = 100

# Fractions of a component's maximum contrast that every pixel of a marker, and of its peak, must reach.
MARKER_CONTRAST_FRACTION = 0.4
PEAK_CONTRAST_FRACTION = 0.7

FOREGROUND_THRESHOLD_FRACTION = 0.25  # of the marker threshold; the watershed excludes darker pixels
LARGE_MARKER_RADIUS_RATIO = 2  # relative to the median marker radius
MAX_OBJECT_RADIUS_RATIO = 4  # an object ends within this many radii of its marker

# Fractions of the area of an object's box.
MIN_MARKER_AREA_FRACTION = 0.02
MAX_PEAK_AREA_FRACTION = 0.25


@dataclass(frozen=True)
class Markers:
    """The markers of one image. Row N of each per-marker array describes the marker with id N + 1."""

    ids: np.ndarray  # marker id map, at the working resolution
    log_intensity: np.ndarray  # illumination-corrected log intensity, at the working resolution
    foreground_mask: np.ndarray  # pixels brighter than their surroundings, at the working resolution
    image_shape: tuple[int, int]
    centers: np.ndarray  # x and y, in image pixels
    boxes: np.ndarray  # left, top, right and bottom, in image pixels
    radii: np.ndarray  # of the largest inscribed circle, at the working resolution
    peak_areas: np.ndarray  # in image pixels

    @property
    def is_small(self) -> np.ndarray:
        """For each marker, whether a morphological opening that is sized by the median marker would remove it."""
        if not len(self.radii):
            return np.zeros(0, bool)
        return self.radii < LARGE_MARKER_RADIUS_RATIO * np.median(self.radii)

    def sample_at_centers(self, array: np.ndarray) -> np.ndarray:
        """Return the values of `array`, which has the image's shape, at the marker centres."""
        columns, rows = self.centers.astype(int).T
        return array[rows, columns]


def convert_to_grayscale(pixels: np.ndarray) -> np.ndarray:
    return pixels.mean(2, dtype=np.float32)


def find_markers(pixels: np.ndarray) -> Markers:
    """Detect the highlights of an (H, W, C) image by retinex, top-hat filtering and Otsu's threshold."""
    image_shape = (pixels.shape[0], pixels.shape[1])
    working_shape = compute_scaled_shape(image_shape, min(1, math.sqrt(MAX_WORKING_PIXELS / math.prod(image_shape))))
    retinex = _compute_retinex(convert_to_grayscale(resize_image(pixels, working_shape)))
    noise_std = float(np.median(np.abs(retinex - cv2.GaussianBlur(retinex, (0, 0), 1)))) / 0.6
    log_intensity = cv2.bilateralFilter(retinex, 5, 0.3, 75)

    mean_size = math.sqrt(math.prod(working_shape))
    top_hat_kernel = _build_disk_kernel(max(TOP_HAT_KERNEL_FRACTION * mean_size, MIN_TOP_HAT_KERNEL_SIZE))
    denoising_kernel = _build_disk_kernel(3)
    top_hat = cv2.morphologyEx(log_intensity, cv2.MORPH_TOPHAT, top_hat_kernel)
    black_hat = cv2.morphologyEx(log_intensity, cv2.MORPH_BLACKHAT, top_hat_kernel)
    opened_contrast = cv2.morphologyEx(top_hat - black_hat, cv2.MORPH_OPEN, denoising_kernel)
    contrast = np.asarray(cv2.morphologyEx(opened_contrast, cv2.MORPH_CLOSE, denoising_kernel), np.float32)

    quantized_contrast = (QUANTIZATION_LEVELS_PER_LOG_UNIT * contrast).clip(0, 255).astype(np.uint8)
    otsu_threshold = cv2.threshold(quantized_contrast, 0, 1, cv2.THRESH_OTSU)[0] / QUANTIZATION_LEVELS_PER_LOG_UNIT
    # Otsu's method splits even an empty frame into two classes, so the threshold needs lower bounds.
    threshold = max(otsu_threshold, MIN_CONTRAST, MIN_CONTRAST_TO_NOISE_RATIO * noise_std)
    # A small object may exceed the threshold entirely, and would then share a marker with those that it touches.
    component_ids = np.asarray(cv2.connectedComponents((contrast > threshold).view(np.uint8))[1], np.int32)
    local_thresholds = MARKER_CONTRAST_FRACTION * _compute_component_maxima(contrast, component_ids)[component_ids]
    marker_mask = ((component_ids > 0) & (contrast >= local_thresholds)).view(np.uint8)

    _, marker_ids, statistics, centroids = cv2.connectedComponentsWithStats(marker_mask)
    radii = _compute_component_maxima(cv2.distanceTransform(marker_mask, cv2.DIST_L2, 5), marker_ids)
    box_origins = statistics[1:, :2]
    box_sizes = statistics[1:, 2:4]
    scale_xy = np.divide(image_shape, working_shape)[::-1]
    is_peak = contrast >= PEAK_CONTRAST_FRACTION * _compute_component_maxima(contrast, marker_ids)[marker_ids]
    peak_pixel_counts = np.bincount(marker_ids[is_peak], minlength=len(radii))
    return Markers(
        marker_ids,
        log_intensity,
        foreground_mask=top_hat > FOREGROUND_THRESHOLD_FRACTION * threshold,
        image_shape=image_shape,
        centers=(centroids[1:] + 0.5) * scale_xy,
        boxes=np.c_[box_origins * scale_xy, (box_origins + box_sizes) * scale_xy],
        radii=radii[1:],
        peak_areas=peak_pixel_counts[1:] * scale_xy.prod(),
    )


def run_watershed(markers: Markers) -> np.ndarray:
    """Grow each marker as far as the dark boundaries around it, and return instance ids at the image's resolution."""
    from skimage.segmentation import watershed  # slow to import

    is_near_marker = np.zeros(markers.ids.shape, np.uint8)
    radius_map = np.r_[0, markers.radii.round()].astype(np.int32)[markers.ids]
    for radius in np.unique(markers.radii.round()):
        distance = cv2.distanceTransform((radius_map != radius).view(np.uint8), cv2.DIST_L2, 3)
        is_near_marker |= distance <= (MAX_OBJECT_RADIUS_RATIO - 1) * radius
    mask = (is_near_marker & markers.foreground_mask) | (markers.ids > 0)
    basin_ids = watershed(-cv2.GaussianBlur(markers.log_intensity, (0, 0), 1), markers.ids, mask=mask)
    return basin_ids[np.ix_(*compute_nearest_indices(basin_ids.shape, markers.image_shape))]


def compute_highlight_fraction(markers: Markers, boxes: np.ndarray) -> float:
    """Return the fraction of `boxes` with a marker near the centre that is neither tiny nor the whole object."""
    sampled_boxes = boxes[:: 1 + len(boxes) // 1000, None]
    box_sizes = sampled_boxes[..., 2:] - sampled_boxes[..., :2]
    box_areas = box_sizes.prod(2)
    marker_areas = (markers.boxes[:, 2:] - markers.boxes[:, :2]).prod(1)
    is_central = (np.abs(markers.centers - sampled_boxes[..., :2] - box_sizes / 2) < box_sizes / 3).all(2)
    exceeds_min_area = marker_areas > MIN_MARKER_AREA_FRACTION * box_areas
    has_small_peak = markers.peak_areas < MAX_PEAK_AREA_FRACTION * box_areas
    return float((is_central & exceeds_min_area & has_small_peak).any(1).mean())


def _compute_component_maxima(values: np.ndarray, component_ids: np.ndarray) -> np.ndarray:
    """Return the maximum of `values` in each component, indexed by id. That of the background is zero."""
    maxima = np.zeros(component_ids.max() + 1, np.float32)
    is_foreground = component_ids > 0
    np.maximum.at(maxima, component_ids[is_foreground], values[is_foreground])
    return maxima


def _compute_retinex(grayscale: np.ndarray) -> np.ndarray:
    """Return the single-scale retinex: the logarithm of the image divided by its estimated illumination."""
    grayscale = grayscale - min(0, grayscale.min())
    grayscale = grayscale + (LOG_OFFSET_FRACTION * grayscale.mean() or 1)
    # A blur with so large a sigma gives the same result on a thumbnail, and is far faster there.
    thumbnail = cv2.resize(grayscale, compute_scaled_shape(grayscale.shape, 1 / 8)[::-1], interpolation=cv2.INTER_AREA)
    illumination = cv2.GaussianBlur(thumbnail, (0, 0), ILLUMINATION_SIGMA_FRACTION * math.sqrt(thumbnail.size))
    return np.log(grayscale / cv2.resize(illumination, grayscale.shape[::-1]))


def _build_disk_kernel(diameter: float) -> np.ndarray:
    odd_size = max(3, round(diameter) | 1)
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (odd_size, odd_size))
