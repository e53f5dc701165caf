"""Convert images of any bit depth to 8 bits, for display and as the input of SAM and the detectors."""

import numpy as np

STRETCH_PERCENTILES = (0.01, 0.5, 99.5, 99.99)


def convert_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Apply a percentile contrast stretch, and return an 8-bit (H, W) greyscale or (H, W, 3) RGB image."""
    intensities = pixels.astype(np.float32) if pixels.shape[2] == 3 else pixels.mean(2, dtype=np.float32)
    row_stride = 1 + len(intensities) // 512
    minimum, black_point, white_point, maximum = np.percentile(intensities[::row_stride], STRETCH_PERCENTILES).tolist()
    intensity_range = white_point - black_point
    if 4 * intensity_range < maximum - minimum:
        # Sparse objects on a uniform background lie entirely in the histogram's tails, so the range is extended.
        # The extension is limited because a scale bar lies there too, and must not reduce the contrast of the rest.
        margin = intensity_range or np.inf
        black_point = max(minimum, black_point - margin)
        white_point = min(maximum, white_point + margin)
    gain = 255 / ((white_point - black_point) or 1)
    return ((intensities - black_point) * gain).clip(0, 255).astype(np.uint8)
