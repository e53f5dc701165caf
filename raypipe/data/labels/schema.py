"""The label schema, which maps mask values to classes, and the conversion of a mask to a training target."""

from typing import Literal

import numpy as np
from pydantic import BaseModel
from skimage.measure import label

from raypipe.data.labels.instance_targets import INSTANCE_TARGET_NAMES, compute_instance_targets
from raypipe.data.labels.masks import RawMask
from raypipe.errors import InputError

IGNORE_INDEX = 255  # the class index of pixels that losses and metrics exclude
MAX_CLASSES = 255
GRAY_TO_PACKED_RGB = 0x010101  # multiplying a grey level by this gives its 0xRRGGBB colour
MAX_STRIP_PIXELS = 2**24  # processed at a time, because the temporary arrays take about 40 bytes for each pixel
STRIP_OVERLAP_ROWS = 256  # context that covers the whole of an instance that spans two strips

# How a mask pixel is decoded to an integer. The strings are stored in `model.json`.
#   value:  its stored value or palette index
#   colour: its displayed colour, as 0xRRGGBB
#   paint:  as `colour`, with every grey mapped to black, for labels painted over a copy of the image
MaskEncoding = Literal["value", "colour", "paint"]


class LabelClass(BaseModel, frozen=True):
    """One class of a label schema. The field names are stored keys."""

    id: int  # its value in predicted masks
    name: str
    value: int  # its value in the user's masks


class LabelSchema(BaseModel, frozen=True):
    """The mapping from mask values to classes that all masks of a dataset share. The field names are stored keys."""

    kind: Literal["classes", "objects"]  # whether a mask value identifies a class or an instance
    classes: tuple[LabelClass, ...]  # in the order of the class indices, with the background first
    reading: MaskEncoding = "value"  # mask encoding
    ignored: tuple[int, ...] = ()  # mask values that map to the ignore index
    threshold: int | None = None  # binarisation threshold, for binary masks that were smoothed or saved as JPEG
    separate_objects: bool = False  # the mask values are classes, and a separate array holds instance ids

    @property
    def label_kind(self) -> str:
        """Like `kind`, but also "objects" if the instance ids are in a separate array."""
        return "objects" if self.separate_objects else self.kind

    def map_values_to_indices(self, values: np.ndarray) -> np.ndarray:
        """Map decoded mask values to class indices. Ignored and unknown values map to the ignore index."""
        if self.threshold is not None:
            is_foreground_bright = self.classes[1].value > self.threshold
            class_indices = ((values > self.threshold) == is_foreground_bright).astype(np.uint8)
        elif self.kind == "objects":
            class_indices = (values != self.classes[0].value).astype(np.uint8)
        else:
            class_indices = np.full(values.shape, IGNORE_INDEX, np.uint8)
            for class_index, label_class in enumerate(self.classes):
                class_indices[values == label_class.value] = class_index
        for value in self.ignored:
            class_indices[values == value] = IGNORE_INDEX
        return class_indices

    def format_mask_value(self, label_class: LabelClass) -> str:
        """Format the mask value of `label_class` as the user would write it."""
        if self.kind == "objects" and label_class != self.classes[0]:
            return "any other"
        return format_encoded_value(label_class.value, self.reading)

    def map_class_indices(self, model_schema: "LabelSchema") -> list[int]:
        """Return the model's class index for each of these classes.

        The masks may be encoded differently from those that the model was trained on.

        Raises:
            InputError: If the classes cannot be matched by name, id or mask value.
        """
        class_ids = [label_class.id for label_class in self.classes]
        model_class_ids = [label_class.id for label_class in model_schema.classes]
        if len(class_ids) == len(model_class_ids) == 2 and class_ids[0] == model_class_ids[0] == 0:
            return [0, 1]
        if self._has_custom_names() and model_schema._has_custom_names():
            model_names = model_schema._get_class_names()
            are_names_known = all(label_class.name in model_names for label_class in self.classes if label_class.id)
            is_background_known = class_ids[0] != 0 or model_class_ids[0] == 0
            if are_names_known and is_background_known:
                return [model_names.index(label_class.name) if label_class.id else 0 for label_class in self.classes]
        elif self._are_values_class_ids() and set(class_ids) <= set(model_class_ids):
            return [model_class_ids.index(class_id) for class_id in class_ids]
        # Colours or grey levels that differ from the model's cannot be matched by their order.
        elif class_ids == model_class_ids and (
            model_schema._are_values_class_ids() or self._get_class_values() == model_schema._get_class_values()
        ):
            return list(range(len(class_ids)))
        raise InputError(
            f"The labels contain {self._format_classes()}; the model was trained on {model_schema._format_classes()}. "
            "Save the masks with the model's mask values or class ids."
        )

    def is_equivalent_to(self, model_schema: "LabelSchema") -> bool:
        """Return whether both schemas have the same label kind and the same classes in the same order.

        This is stricter than `map_class_indices`, which matches any binary schema to any other.
        """
        try:
            model_indices = self.map_class_indices(model_schema)
        except InputError:
            return False
        if model_indices != list(range(len(model_schema.classes))) or self.label_kind != model_schema.label_kind:
            return False
        is_renamed = (
            self._has_custom_names()
            and model_schema._has_custom_names()
            and self._get_class_names()[1:] != model_schema._get_class_names()[1:]
        )
        is_inverted = self._get_class_values() == model_schema._get_class_values()[::-1]
        return not is_renamed and not is_inverted

    def _get_class_names(self) -> list[str]:
        return [label_class.name for label_class in self.classes]

    def _get_class_values(self) -> list[int]:
        return [label_class.value for label_class in self.classes]

    def _format_classes(self) -> str:
        return ", ".join(f"{label_class.name} ({self.format_mask_value(label_class)})" for label_class in self.classes)

    def _has_custom_names(self) -> bool:
        return all(
            label_class.name not in (f"class {label_class.id}", "foreground", "object") for label_class in self.classes
        )

    def _are_values_class_ids(self) -> bool:
        return self.kind == "classes" and all(label_class.id == label_class.value for label_class in self.classes)

    def to_class_indices(self, mask: RawMask) -> np.ndarray:
        """Convert `mask` to ground-truth class indices at its own resolution."""
        return self.map_values_to_indices(decode_mask_values(mask, self.reading))

    def build_target(self, mask: RawMask, shape: tuple[int, ...], with_instance_targets: bool = False) -> np.ndarray:
        """Build the (H, W, C) uint8 training target of `mask`, resized to `shape`.

        Channel 0 holds the class indices. With `with_instance_targets`, the distance and contact targets follow.
        """
        row_indices, column_indices = compute_nearest_indices(mask.values.shape, shape)
        channel_count = 1 + len(INSTANCE_TARGET_NAMES) if with_instance_targets else 1
        target = np.empty((*shape, channel_count), np.uint8)
        for strip in split_into_strips(shape):
            context_start = max(0, strip.start - STRIP_OVERLAP_ROWS)
            context_stop = strip.stop + STRIP_OVERLAP_ROWS
            strip_mask = mask.select_pixels(np.ix_(row_indices[context_start:context_stop], column_indices))
            channels = [self.to_class_indices(strip_mask)]
            if with_instance_targets:
                channels.append(compute_instance_targets(self.to_instance_ids(strip_mask)))
            target[strip] = np.dstack(channels)[strip.start - context_start : strip.stop - context_start]
        return target

    def to_instance_ids(self, mask: RawMask) -> np.ndarray:
        """Label each connected component of each instance from 1. Without instances, label those of each class."""
        class_indices = self.to_class_indices(mask)
        if self.kind == "objects":
            region_keys = decode_mask_values(mask, self.reading).astype(np.int64) * 256 + class_indices
        elif self.separate_objects and mask.instance_ids is not None:
            region_keys = mask.instance_ids.astype(np.int64) * 256 + class_indices
        else:
            region_keys = class_indices
        foreground = (class_indices > 0) & (class_indices != IGNORE_INDEX)
        return label(np.where(foreground, region_keys, 0), connectivity=2)


def compute_nearest_indices(input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return the row indices and the column indices that resize an array by nearest-neighbour interpolation."""
    return [
        ((np.arange(output_size) + 0.5) * input_size / output_size).astype(int)
        for input_size, output_size in zip(input_shape, output_shape, strict=True)
    ]


def split_into_strips(shape: tuple[int, ...]) -> list[slice]:
    """Return row slices that divide an array of `shape` into strips of about `MAX_STRIP_PIXELS` pixels."""
    strip_height = max(1, MAX_STRIP_PIXELS // shape[1])
    return [slice(top, top + strip_height) for top in range(0, shape[0], strip_height)]


def decode_mask_values(mask: RawMask, encoding: MaskEncoding) -> np.ndarray:
    """Return the integer that represents each pixel of `mask` in `encoding`."""
    if encoding == "paint":
        colors = decode_mask_values(mask, "colour")
        return np.where(colors % GRAY_TO_PACKED_RGB, colors, 0)
    if encoding == "value" or mask.is_color:
        return mask.values
    if mask.palette is not None:
        return mask.palette[mask.values]
    return mask.values.astype(np.int64) * GRAY_TO_PACKED_RGB


def format_encoded_value(value: int, encoding: MaskEncoding) -> str:
    """Format a decoded mask value as a decimal number or a `#rrggbb` colour."""
    return str(value) if encoding == "value" else f"#{value:06x}"
