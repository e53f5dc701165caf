"""The RGB colour of each class id, shared by masks, overlays and reports."""

import colorsys

import numpy as np

# Black, then hues separated by the golden angle, so that consecutive ids are easy to distinguish.
PALETTE = np.array(
    [(0, 0, 0), *(colorsys.hsv_to_rgb(0.12 + 0.382 * index, 0.75, 255) for index in range(255))], np.uint8
)
