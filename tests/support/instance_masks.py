"""Synthetic instance masks for the tests of instance separation."""

import numpy as np

from support import draw_discs


def create_touching_discs(seed, image_size=160):
    """Return the instance ids of discs on a jittered grid, most of which touch a neighbour."""
    rng = np.random.default_rng(seed)
    grid_coordinates = range(10, image_size, 20)
    circles = []
    for grid_y in grid_coordinates:
        for grid_x in grid_coordinates:
            center_y, center_x = rng.normal((grid_y, grid_x), 1.5)
            circles.append((center_y, center_x, rng.uniform(9, 12)))
    retained_circles = [circle for circle in circles if rng.random() < 0.8]
    return draw_discs((image_size, image_size), *retained_circles)
