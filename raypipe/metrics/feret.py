"""Feret diameters, from the convex hull of each instance's pixel centres.

Rasterisation removes up to a pixel at each end of an instance, which is 5% at a diameter of 20 pixels, and the amount
depends on whether that end is round, flat or a corner. So if an ellipse or a rectangle fits an instance's pixels, the
diameters and the perimeter are those of the fitted shape. Any other instance gets the diameters of its hull, plus the
mean rasterisation error.
"""

import math

import numpy as np

MAX_VERTEX_PAIRS_PER_BATCH = 2**20
FIT_TOLERANCE = 0.3  # pixels by which a fitted contour may deviate
MAX_CORNER_EXTENSION = 1.3  # pixels by which a right-angled corner can extend beyond the last pixel centre
MAX_ELLIPSE_AREA_RATIO = 1.015  # of the ellipse with an instance's second moments to the instance


def compute_feret_diameters(
    hulls: list[np.ndarray], areas: np.ndarray, centroids: np.ndarray, covariances: np.ndarray
) -> np.ndarray:
    """Measure N instances.

    Args:
        hulls: The integer (x, y) vertices (V, 2) of each instance's convex hull.
        areas: Pixel counts (N,).
        centroids: (x, y) coordinates (N, 2).
        covariances: Second central moments (N, 2, 2).

    Returns:
        An array (3, N) of the maximum Feret diameter, the minimum Feret diameter and the perimeter. The perimeter is
        NaN where neither an ellipse nor a rectangle fits.
    """
    measurements = np.empty((3, len(hulls)))
    vertex_counts = np.array([len(hull) for hull in hulls], int)
    for vertex_count in np.unique(vertex_counts):
        hull_indices = np.flatnonzero(vertex_counts == vertex_count)
        pair_count = len(hull_indices) * vertex_count**2
        batch_count = min(len(hull_indices), 1 + pair_count // MAX_VERTEX_PAIRS_PER_BATCH)
        for batch in np.array_split(hull_indices, batch_count):
            vertices = np.stack([hulls[index] for index in batch])
            measurements[:, batch] = _measure_hull_batch(vertices, areas[batch], centroids[batch], covariances[batch])
    return measurements


def _measure_hull_batch(
    vertices: np.ndarray, areas: np.ndarray, centroids: np.ndarray, covariances: np.ndarray
) -> np.ndarray:
    """Measure hulls (N, V, 2) that have the same number of vertices."""
    centered_vertices = vertices - centroids[:, None]
    edges = np.roll(vertices, -1, axis=1) - vertices
    edges[~edges.any(2), 0] = 1  # the hull of a single pixel has one edge of length 0
    edge_lengths = np.linalg.norm(edges, axis=2)
    tangents = edges / edge_lengths[..., None]
    normals = tangents[..., ::-1] * (1, -1)
    tangent_extents = np.ptp(tangents @ centered_vertices.mT, axis=2)
    normal_extents = np.ptp(normals @ centered_vertices.mT, axis=2)
    hull_diameter = np.linalg.norm(centered_vertices[:, None] - centered_vertices[:, :, None], axis=3).max((1, 2))
    # The true contour lies between a hull edge and the next parallel line of pixel centres.
    line_spacing = np.gcd(edges[..., 0], edges[..., 1]) / edge_lengths
    feret_max = hull_diameter + 0.5
    feret_min = np.minimum(feret_max, (normal_extents + line_spacing).min(1))
    hull_measurements = np.stack([feret_max, feret_min, np.full_like(hull_diameter, np.nan)])

    # The minimum-area bounding rectangle of the pixel centres, expanded equally on all sides to the instance's area.
    min_area_edge = (np.arange(len(vertices)), (tangent_extents * normal_extents).argmin(1))
    length = tangent_extents[min_area_edge]
    width = normal_extents[min_area_edge]
    expansion = (np.sqrt((length - width) ** 2 + 4 * areas) - length - width) / 2
    length = length + expansion
    width = width + expansion
    diagonal = np.hypot(length, width)
    rectangle_measurements = np.stack([diagonal, np.minimum(length, width), 2 * (length + width)])
    edges_fit = expansion > line_spacing[min_area_edge] - 2 * FIT_TOLERANCE
    corners_fit = diagonal < hull_diameter + 2 * MAX_CORNER_EXTENSION
    is_rectangle = edges_fit & corners_fit

    # Only an ellipse fills the ellipse that has the same second moments.
    semi_minor, semi_major = 2 * np.sqrt(np.linalg.eigvalsh(covariances)).T
    squared_mahalanobis = (centered_vertices @ np.linalg.inv(covariances) * centered_vertices).sum(2)
    max_normalized_radius = np.sqrt(squared_mahalanobis.max(1)) / 2
    area_fits = math.pi * semi_minor * semi_major < MAX_ELLIPSE_AREA_RATIO * areas
    contour_fits = (max_normalized_radius - 1) * semi_minor < FIT_TOLERANCE
    is_ellipse = area_fits & contour_fits
    ellipse_perimeter = _approximate_ellipse_perimeter(semi_major, semi_minor)
    ellipse_measurements = np.stack([2 * semi_major, 2 * semi_minor, ellipse_perimeter])

    return np.where(is_ellipse, ellipse_measurements, np.where(is_rectangle, rectangle_measurements, hull_measurements))


def _approximate_ellipse_perimeter(semi_major: np.ndarray, semi_minor: np.ndarray) -> np.ndarray:
    """Apply Ramanujan's first approximation."""
    root = np.sqrt((3 * semi_major + semi_minor) * (semi_major + 3 * semi_minor))
    return math.pi * (3 * (semi_major + semi_minor) - root)
