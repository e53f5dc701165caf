"""Convert predicted classes and instance targets to instance ids, one band of rows at a time."""

import cv2
import numpy as np

from raypipe.data.labels.instance_targets import InstancePostprocessingConfig, compute_seed_mask, label_seeds
from raypipe.data.labels.schema import LabelClass, compute_nearest_indices, split_into_strips
from raypipe.utils.graph import label_connected_components

BAND_PIXELS = 2**22
# Context on each side of a band, so that an instance on its edge is split as in the whole image.
BAND_CONTEXT_ROWS = 128
MIN_SMALL_INSTANCE_PROBABILITY = 0.8  # a small instance needs this mean probability, and a seed
UINT16_MAX = 2**16 - 1
NEIGHBOR_OFFSETS = ((0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1))
# Column slices of an upper and a lower row that pair each pixel with its three 8-connected neighbours below.
ADJACENT_COLUMN_SLICES = ((np.s_[:], np.s_[:]), (np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]))


class InstanceSeparator:
    """Streaming instance separation: call `add_rows` from top to bottom, then `compute_instance_ids` once.

    Each band of rows is labelled independently, which yields fragments. Fragments are merged into instances where the
    bands on both sides of a boundary agree that they are connected.

    Args:
        shape: Height and width of the whole prediction.
        classes: The model's classes. The one with id 0 is the background, and has no instances.
        config: Thresholds for splitting and filtering instances. With None, instances are connected components.
    """

    def __init__(
        self, shape: tuple[int, int], classes: tuple[LabelClass, ...], config: InstancePostprocessingConfig | None
    ) -> None:
        height, width = shape
        self._config = config
        self._foreground_indices = [index for index, label_class in enumerate(classes) if label_class.id]
        # Fragment ids restart at 1 in each band, so they fit in 16 bits, which halves the memory. Adding the row's
        # offset makes them globally unique.
        self._local_fragment_ids: np.ndarray = np.empty(shape, np.uint16)
        self._row_id_offsets = np.zeros(height, np.int32)
        self._fragment_count = 0
        # One row per fragment: its area, and its sums of class index, probability and seed mask.
        self._fragment_statistics = [np.zeros((1, 4))]
        self._merge_pairs = [np.zeros((2, 0), np.int32)]
        self._row_buffer: list[np.ndarray] = []
        self._buffer_start_row = 0
        self._received_row_count = 0
        self._processed_row_count = 0
        # The rows above and below the previous band's end, as that band labelled them.
        self._boundary_rows = np.zeros((2, width), np.int32)

    def add_rows(self, predictions: np.ndarray) -> None:
        """Append rows, and label every band that is now complete.

        Args:
            predictions: uint8 array (rows, W, C). Channel 0 is the class index. With a `config`, channel 1 is that
                class's probability and the other channels are the instance targets, all scaled to 255.
        """
        self._row_buffer.append(predictions)
        self._received_row_count += len(predictions)
        height, width = self._local_fragment_ids.shape
        band_height = max(2 * BAND_CONTEXT_ROWS, BAND_PIXELS // width)
        while self._processed_row_count < height:
            band_end = min(height, self._processed_row_count + band_height)
            if self._received_row_count < min(height, band_end + BAND_CONTEXT_ROWS):
                break
            buffered_rows = np.concatenate(self._row_buffer) if len(self._row_buffer) > 1 else self._row_buffer[0]
            start = self._processed_row_count - self._buffer_start_row
            end = band_end - self._buffer_start_row
            self._process_band(buffered_rows[: end + BAND_CONTEXT_ROWS], start, end)
            next_buffer_start_row = max(0, band_end - BAND_CONTEXT_ROWS)
            self._row_buffer = [buffered_rows[next_buffer_start_row - self._buffer_start_row :]]
            self._buffer_start_row = next_buffer_start_row
            self._processed_row_count = band_end

    def compute_instance_ids(self, class_indices: np.ndarray, area_scale: float = 1) -> np.ndarray:
        """Merge the fragments, and remove small instances of low confidence.

        Args:
            class_indices: The class mask, at the resolution of the added rows or a higher one. Removed instances are
                set to 0 in place.
            area_scale: The area of one added pixel, in pixels at the network's input scale.

        Returns:
            Consecutive instance ids from 1, with the shape of `class_indices`.
        """
        self._row_buffer = []
        fragment_groups = label_connected_components(
            np.concatenate(self._merge_pairs, axis=1), self._fragment_count + 1
        )
        areas, class_index_sums, probability_sums, seed_areas = (
            np.bincount(fragment_groups, weights=column) for column in np.concatenate(self._fragment_statistics).T
        )
        group_classes = (class_index_sums / np.maximum(areas, 1)).round().astype(np.uint8)
        is_retained = areas > 0
        if self._config:
            is_confident = (seed_areas > 0) & (probability_sums > 255 * MIN_SMALL_INSTANCE_PROBABILITY * areas)
            is_large = areas * area_scale >= np.array(self._config.speck_areas)[group_classes]
            is_retained &= is_confident | is_large

        instance_ids = np.empty(class_indices.shape, np.uint16 if is_retained.sum() < UINT16_MAX else np.int32)
        instance_id_by_group = (np.cumsum(is_retained) * is_retained).astype(instance_ids.dtype)
        instance_id_by_fragment = instance_id_by_group[fragment_groups]
        for band in split_into_strips(class_indices.shape):
            if class_indices.shape == self._local_fragment_ids.shape:
                fragment_ids = _to_global_ids(self._local_fragment_ids[band], self._row_id_offsets[band, None])
            else:
                fragment_ids = self._upsample_fragment_ids(class_indices, band, group_classes[fragment_groups])
            instance_ids[band] = instance_id_by_fragment[fragment_ids]
            if self._config:
                class_indices[band] *= instance_ids[band] > 0
        del self._local_fragment_ids
        return instance_ids

    def _process_band(self, predictions: np.ndarray, start: int, end: int) -> None:
        """Label the band `predictions[start:end]`. The other rows of `predictions` are its context."""
        fragment_ids, fragment_count = self._label_fragments(predictions)
        self._record_statistics(fragment_ids[start:end], predictions[start:end], fragment_count)

        if fragment_count > UINT16_MAX:
            self._local_fragment_ids = self._local_fragment_ids.astype(np.int32, copy=False)
        band = slice(self._processed_row_count, self._processed_row_count + end - start)
        self._local_fragment_ids[band] = fragment_ids[start:end]
        self._row_id_offsets[band] = self._fragment_count

        np.add(fragment_ids, self._fragment_count, out=fragment_ids, where=fragment_ids > 0)
        self._fragment_count += fragment_count
        if start > 0:
            self._record_merge_pairs(fragment_ids[start - 1 : start + 1])
        self._boundary_rows = fragment_ids[end - 1 : end + 1].copy()

    def _label_fragments(self, predictions: np.ndarray) -> tuple[np.ndarray, int]:
        """Return fragment ids that are unique across classes, and the highest id."""
        fragment_ids = np.zeros(predictions.shape[:2], np.int32)
        class_indices = np.ascontiguousarray(predictions[..., 0])
        fragment_count = 0
        for class_index in self._foreground_indices:
            class_mask = class_indices == class_index
            if not class_mask.any():
                continue
            _, component_ids = cv2.connectedComponents(class_mask.view(np.uint8))
            if self._config:
                component_ids = _split_components(component_ids, predictions[..., 2:], self._config.least_contact)
            np.add(component_ids, fragment_count, out=fragment_ids, where=class_mask)
            fragment_count += int(component_ids.max())
        return fragment_ids, fragment_count

    def _record_statistics(self, fragment_ids: np.ndarray, predictions: np.ndarray, fragment_count: int) -> None:
        foreground_mask = fragment_ids > 0
        pixel_ids = fragment_ids[foreground_mask]
        pixel_predictions = predictions[foreground_mask]
        probabilities = None
        seed_mask = None
        if self._config:
            probabilities = pixel_predictions[:, 1]
            seed_mask = compute_seed_mask(pixel_predictions[:, 2:], pixel_ids > 0)
        columns = [
            np.bincount(pixel_ids, weights, minlength=fragment_count + 1)[1:]
            for weights in (None, pixel_predictions[:, 0], probabilities, seed_mask)
        ]
        self._fragment_statistics.append(np.stack(columns, axis=1))

    def _record_merge_pairs(self, boundary_rows: np.ndarray) -> None:
        """Pair the fragments that both the previous and the current band connect across their boundary."""
        previous_upper_row, previous_lower_row = self._boundary_rows
        current_upper_row, current_lower_row = boundary_rows
        for upper_columns, lower_columns in ADJACENT_COLUMN_SLICES:
            upper_ids = previous_upper_row[upper_columns]
            lower_ids = current_lower_row[lower_columns]
            connected_in_previous = upper_ids == previous_lower_row[lower_columns]
            connected_in_current = current_upper_row[upper_columns] == lower_ids
            is_connected = connected_in_previous & connected_in_current
            self._merge_pairs.append(np.stack([upper_ids[is_connected], lower_ids[is_connected]]))

    def _upsample_fragment_ids(
        self, class_indices: np.ndarray, band: slice, fragment_classes: np.ndarray
    ) -> np.ndarray:
        """Assign each pixel the nearest fragment of its own class, so that contours keep the higher resolution."""
        height, width = self._local_fragment_ids.shape
        source_rows, source_columns = compute_nearest_indices(self._local_fragment_ids.shape, class_indices.shape)
        source_rows = source_rows[band]
        pixel_classes = class_indices[band]
        source_ids = _to_global_ids(self._local_fragment_ids[source_rows], self._row_id_offsets[source_rows, None])
        fragment_ids = source_ids.take(source_columns, axis=1) * (pixel_classes > 0)

        # The pixels whose nearest fragment has another class search its neighbours.
        y, x = np.nonzero(fragment_classes[fragment_ids] != pixel_classes)
        fragment_ids[y, x] = 0
        for row_offset, column_offset in NEIGHBOR_OFFSETS:
            rows = (source_rows[y] + row_offset).clip(0, height - 1)
            columns = (source_columns[x] + column_offset).clip(0, width - 1)
            neighbor_ids = _to_global_ids(self._local_fragment_ids[rows, columns], self._row_id_offsets[rows])
            has_same_class = fragment_classes[neighbor_ids] == pixel_classes[y, x]
            fragment_ids[y[has_same_class], x[has_same_class]] = neighbor_ids[has_same_class]
            y = y[~has_same_class]
            x = x[~has_same_class]
        return fragment_ids


def label_class_components(class_indices: np.ndarray, classes: tuple[LabelClass, ...]) -> np.ndarray:
    """Return instance ids for a semantic mask: the 8-connected components of each class except the background."""
    height, width = class_indices.shape
    separator = InstanceSeparator((height, width), classes, config=None)
    separator.add_rows(class_indices[..., None])
    return separator.compute_instance_ids(class_indices)


def _to_global_ids(local_ids: np.ndarray, id_offsets: np.ndarray) -> np.ndarray:
    return (local_ids + id_offsets) * (local_ids > 0)


def _split_components(component_ids: np.ndarray, instance_targets: np.ndarray, min_contact: float) -> np.ndarray:
    """Split each component with several seeds by a watershed on the predicted distance transform.

    Two adjacent basins stay separate only if the mean predicted contact on their boundary is at least `min_contact`.
    """
    from skimage.segmentation import watershed  # slow to import, and `measure` does not need it

    seed_ids = label_seeds(compute_seed_mask(instance_targets, component_ids > 0))
    component_by_seed = np.zeros(seed_ids.max() + 1, np.int32)
    component_by_seed[seed_ids] = component_ids
    max_component_id = component_ids.max()
    has_multiple_seeds = np.bincount(component_by_seed[1:], minlength=max_component_id + 1) > 1
    has_multiple_seeds[0] = False
    split_mask = has_multiple_seeds[component_ids]
    if not split_mask.any():
        return component_ids
    # The watershed is the slow step, and the interior of a seed does not need it.
    seed_interior = cv2.erode((seed_ids > 0).view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    basin_ids = watershed(~instance_targets[..., 0], seed_ids, connectivity=2, mask=split_mask & ~seed_interior)
    basin_ids = np.where(seed_interior, seed_ids, basin_ids) * split_mask

    id_count = len(component_by_seed)
    pair_keys = []  # for each pair of adjacent pixels in different basins: lower id * id_count + higher id
    pair_contacts = []
    for pixels, neighbors in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        on_boundary = (basin_ids[pixels] != basin_ids[neighbors]) & split_mask[pixels] & split_mask[neighbors]
        basin_pairs = [basin_ids[pixels][on_boundary], basin_ids[neighbors][on_boundary]]
        lower_ids, higher_ids = np.sort(basin_pairs, axis=0).astype(np.int64)
        pair_keys.append(lower_ids * id_count + higher_ids)
        pixel_contact = instance_targets[pixels][on_boundary, 1]
        neighbor_contact = instance_targets[neighbors][on_boundary, 1]
        pair_contacts.append(pixel_contact / (2 * 255) + neighbor_contact / (2 * 255))
    boundary_keys, boundary_indices = np.unique(np.concatenate(pair_keys), return_inverse=True)
    contact_sums = np.bincount(boundary_indices, weights=np.concatenate(pair_contacts))
    should_merge = contact_sums < min_contact * np.bincount(boundary_indices)
    basin_groups = label_connected_components(np.array(np.divmod(boundary_keys[should_merge], id_count)), id_count)
    return np.where(split_mask, basin_groups[basin_ids] + max_component_id + 1, component_ids)
