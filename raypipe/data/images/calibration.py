"""Read calibration metadata from microscope TIFF files: the pixel size and the height of the information bar."""

import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from xml.etree import ElementTree

import tifffile

from raypipe.errors import InputError

# ImageJ writes the micro sign as an escape sequence.
MICROMETERS_PER_UNIT = {
    **{"pm": 1e-6, "å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6},
    **dict.fromkeys(("um", "μm", "\\u00b5m", "micron", "microns", "micrometer", "micrometre"), 1.0),
}
ZEISS_REFERENCE_WIDTH = 1024  # the image width, in pixels, to which the `ap_pixel_size` tag refers


@dataclass(frozen=True)
class PixelSize:
    """The physical width of one pixel.

    The cache key of a prediction hashes this class's `repr`, so the class and field names are a stored format.
    """

    micrometres: float
    source: str  # the metadata format that it was read from, or "given" if the user specified it


def parse_pixel_size(text: str) -> float:
    """Convert text such as `0.5um` or `12 nm` to micrometres."""
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:[eE][-+]?\d+)?)\s*(\D+?)\s*", text)
    if match and (micrometers := _convert_to_micrometers(match[1], match[2])):
        return micrometers
    hint = "a point for decimals" if "," in text else "a number above zero and a unit"
    raise InputError(f"{text!r} is not a valid pixel size. Write it with {hint}, such as 0.5um or 12nm.")


def parse_pixel_size_override(text: str | None) -> PixelSize | None:
    """Parse the optional pixel size with which the user overrides the image metadata."""
    return None if text is None else PixelSize(parse_pixel_size(text), "given")


def read_pixel_size(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> PixelSize | None:
    """Read the pixel size from FEI, Zeiss, OME or ImageJ metadata, in that order of precedence.

    A DPI tag alone is ignored, because it gives the print size, not the scale of the specimen.
    """
    readers = {
        "FEI": _read_fei_pixel_size,
        "Zeiss": _read_zeiss_pixel_size,
        "OME": _read_ome_pixel_size,
        "ImageJ": _read_imagej_pixel_size,
    }
    for source, reader in readers.items():
        # An image with missing or malformed tags is still usable, without a pixel size.
        with suppress(KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError, ElementTree.ParseError):
            if micrometers := reader(tiff, page):
                return PixelSize(micrometers, source)
    return None


def read_info_bar_rows(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> int:
    """Return the height of an FEI information bar, or 0 if the metadata is missing or does not match the page."""
    image_metadata = (tiff.fei_metadata or {}).get("Image", {})
    scan_height = image_metadata.get("ResolutionY")
    # A different width means that the image was cropped or resized after acquisition.
    if image_metadata.get("ResolutionX") != page.imagewidth or not isinstance(scan_height, int):
        return 0
    return max(0, page.imagelength - scan_height) if 2 * scan_height > page.imagelength else 0


def _read_fei_pixel_size(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> float | None:
    return _convert_to_micrometers((tiff.fei_metadata or {})["Scan"]["PixelWidth"], "m")


def _read_zeiss_pixel_size(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> float | None:
    metadata = tiff.sem_metadata or {}
    if "ap_image_pixel_size" in metadata:
        return _convert_to_micrometers(*metadata["ap_image_pixel_size"][1:])
    _, reference_pixel_size, unit = metadata["ap_pixel_size"]
    return _convert_to_micrometers(reference_pixel_size * ZEISS_REFERENCE_WIDTH / page.imagewidth, unit)


def _read_ome_pixel_size(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> float | None:
    element = ElementTree.fromstring(tiff.ome_metadata or "").find(".//{*}Pixels")
    if element is None:
        return None
    return _convert_to_micrometers(element.attrib["PhysicalSizeX"], element.get("PhysicalSizeXUnit", "um"))


def _read_imagej_pixel_size(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> float | None:
    pixel_count, length = tiff.pages.first.tags["XResolution"].value
    return _convert_to_micrometers(length / pixel_count, (tiff.imagej_metadata or {})["unit"])


def _convert_to_micrometers(length: float | str, unit: str) -> float | None:
    """Return None if `unit` is unknown or `length` is not finite and positive."""
    micrometers = float(length) * MICROMETERS_PER_UNIT.get(unicodedata.normalize("NFKC", unit).lower(), 0)
    return micrometers if math.isfinite(micrometers) and micrometers > 0 else None
