"""Statistics of the raw values in a mask, from which the label schema is inferred."""

from dataclasses import dataclass, replace

import numpy as np
from skimage.measure import label

from raypipe.data.labels.masks import RawMask
from raypipe.data.labels.schema import IGNORE_INDEX, LabelSchema, MaskEncoding, decode_mask_values, split_into_strips


@dataclass(frozen=True)
class MaskStatistics:
    """The distinct values of one mask, with arrays of counts that are parallel to `values`."""

    uri: str
    values: np.ndarray  # in ascending order
    pixel_counts: np.ndarray
    component_counts: np.ndarray  # 8-connected components
    perimeters: np.ndarray  # pixel edges shared with another value
    is_high_bit_depth: bool  # more than 8 bits for each channel
    is_color: bool
    palette: np.ndarray | None

    def decode_values(self, encoding: MaskEncoding) -> np.ndarray:
        return decode_mask_values(RawMask(self.values, self.is_color, self.palette), encoding)

    def sum_by_class(self, schema: LabelSchema, counts: np.ndarray) -> np.ndarray:
        """Sum `counts`, an array parallel to `values`, over the mask values of each class."""
        class_indices = schema.map_values_to_indices(self.decode_values(schema.reading))
        return np.bincount(class_indices, counts, IGNORE_INDEX + 1)[: len(schema.classes)].astype(np.int64)

    def apply_encoding(self, encoding: MaskEncoding) -> "MaskStatistics":
        """Decode the values, and merge the counts of those that become equal."""
        return merge_statistics([replace(self, values=self.decode_values(encoding))])


def compute_mask_statistics(uri: str, mask: RawMask) -> MaskStatistics:
    """Count the pixels, connected components and perimeter of each value in `mask`.

    A large mask is processed in horizontal strips, so a component that spans two strips counts twice.
    """
    return merge_statistics(
        [
            _compute_strip_statistics(uri, replace(mask, values=mask.values[strip]))
            for strip in split_into_strips(mask.values.shape)
        ]
    )


def _compute_strip_statistics(uri: str, mask: RawMask) -> MaskStatistics:
    # Run-length encoding keeps every value, and leaves far fewer elements to sort.
    flat_values = mask.values.ravel()
    run_starts = np.flatnonzero(np.concatenate([[True], flat_values[1:] != flat_values[:-1]]))
    run_lengths = np.diff(run_starts, append=flat_values.size)
    values, run_value_indices = np.unique(flat_values[run_starts], return_inverse=True)
    index_map = np.repeat(run_value_indices.astype(np.int32), run_lengths).reshape(mask.values.shape)

    run_component_ids = label(index_map, background=-1, connectivity=2).ravel()[run_starts]
    _, first_run_indices = np.unique(run_component_ids, return_index=True)

    differs_horizontally = index_map[:, 1:] != index_map[:, :-1]
    differs_vertically = index_map[1:] != index_map[:-1]
    boundary_value_indices = np.concatenate(
        [
            index_map[:, 1:][differs_horizontally],
            index_map[:, :-1][differs_horizontally],
            index_map[1:][differs_vertically],
            index_map[:-1][differs_vertically],
        ]
    )
    return MaskStatistics(
        uri,
        values.astype(np.int64),
        pixel_counts=np.bincount(run_value_indices, run_lengths).astype(np.int64),
        component_counts=np.bincount(run_value_indices[first_run_indices], minlength=len(values)),
        perimeters=np.bincount(boundary_value_indices, minlength=len(values)),
        is_high_bit_depth=mask.values.itemsize > 1 and not mask.is_color,
        is_color=mask.is_color,
        palette=mask.palette,
    )


def merge_statistics(statistics: list[MaskStatistics]) -> MaskStatistics:
    """Sum the counts of several masks by value. The URI and the format fields are those of the first mask."""
    values, value_indices = np.unique(np.concatenate([stats.values for stats in statistics]), return_inverse=True)

    def sum_by_value(counts: list[np.ndarray]) -> np.ndarray:
        return np.bincount(value_indices, np.concatenate(counts)).astype(np.int64)

    return MaskStatistics(
        statistics[0].uri,
        values,
        pixel_counts=sum_by_value([stats.pixel_counts for stats in statistics]),
        component_counts=sum_by_value([stats.component_counts for stats in statistics]),
        perimeters=sum_by_value([stats.perimeters for stats in statistics]),
        is_high_bit_depth=statistics[0].is_high_bit_depth,
        is_color=statistics[0].is_color,
        palette=statistics[0].palette,
    )
