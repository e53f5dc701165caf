"""Generate synthetic micrographs: touching grains in a scratched, unevenly illuminated matrix."""

import cv2
import numpy as np

from raypipe.data.images.io import encode_png
from raypipe.storage import filesystem

MATRIX_INTENSITY = 0.55


def generate_micrograph(rng: np.random.Generator, image_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a square 8-bit greyscale image and its 16-bit instance ids."""

    def generate_smooth_noise(cell_size: int) -> np.ndarray:
        grid_size = image_size // cell_size + 2
        noise = rng.standard_normal((grid_size, grid_size))
        return cv2.resize(noise, (image_size, image_size), interpolation=cv2.INTER_CUBIC)

    instance_ids = np.zeros((image_size, image_size), np.uint16)
    image = MATRIX_INTENSITY + 0.03 * generate_smooth_noise(6)
    contrast = rng.uniform(0.12, 0.3)
    for _ in range(image_size // 24):  # polishing scratches, as dark as the grains
        start, end = rng.integers(image_size, size=(2, 2)).tolist()
        cv2.line(image, start, end, MATRIX_INTENSITY - contrast, int(rng.integers(1, 3)))
    for instance_id in range(1, 2 + image_size**2 // 2400):
        angles = np.sort(rng.uniform(0, 2 * np.pi, 12))
        radii = rng.uniform(9, 20) * rng.uniform(0.7, 1.1, 2)
        vertices = rng.integers(image_size, size=2) + np.c_[np.cos(angles), np.sin(angles)] * radii
        contours = [vertices.round().astype(np.int32)]
        cv2.fillPoly(instance_ids, contours, instance_id)
        cv2.fillPoly(image, contours, MATRIX_INTENSITY - contrast * rng.uniform(0.7, 1.1))
        cv2.polylines(image, contours, True, 0.5 - 1.2 * contrast)
    image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.6, 1.2)) + 0.08 * generate_smooth_noise(image_size)
    image += rng.normal(0, rng.uniform(0.02, 0.06), image.shape)
    return (255 * image.clip(0, 1)).astype(np.uint8), instance_ids


def write_dataset(
    output_directory: str, labeled_count: int, unlabeled_count: int, image_size: int = 256, seed: int = 0
) -> None:
    """Write synthetic images to `images/`, and instance masks for the first `labeled_count` of them to `masks/`."""
    rng = np.random.default_rng(seed)
    for index in range(labeled_count + unlabeled_count):
        image, instance_ids = generate_micrograph(rng, image_size)
        filesystem.write_bytes(f"{output_directory}/images/{index:03}.png", encode_png(image))
        if index < labeled_count:
            filesystem.write_bytes(f"{output_directory}/masks/{index:03}.png", encode_png(instance_ids))
