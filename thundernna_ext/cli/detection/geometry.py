"""Relates an image file to the coordinates of its boxes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image
from torch import Tensor

from ..inputs.images import DECODER_ERRORS, UnreadableImageError, convert_to_image
from .annotations import ImageEntry

# By EXIF orientation: the inverse of what the decoder applied. From 5 on, they swap the sides.
_INVERSE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
ADJUSTMENTS = {
    "scaled": "Images whose declared size differs from the file's, so that the boxes are scaled",
    "unrotated": "Images that are declared without their EXIF rotation, and so are not rotated",
    "inferred": "Images whose EXIF orientation is ignored, as others are declared without theirs",
    "ambiguous": (
        "Images whose EXIF orientation is applied, although their boxes may refer to the stored "
        "pixels (if so, remove the tag)"
    ),
}


class Frame(NamedTuple):
    """The extent of an image in the coordinates of the annotations."""

    width: float
    height: float
    adjustment: str = ""  # Keys of `ADJUSTMENTS`, separated by spaces.


def align_image(
    image: Image.Image | Tensor,
    entry: ImageEntry,
    path: Path,
    get_convention: Callable[[], bool | None],
) -> tuple[Image.Image | Tensor, Frame]:
    """Return the image as it was annotated. Raise if its boxes cannot belong to it.
    `get_convention` returns the result of `infer_convention` for the whole annotation file."""
    picture = convert_to_image(image) if isinstance(image, Tensor) else image
    orientation, adjustment = _read_header(path)[0], ""
    if orientation in _INVERSE_TRANSPOSES:
        stored, adjustment = picture.transpose(_INVERSE_TRANSPOSES[orientation]), "unrotated"
        if (is_oriented := _is_declared_oriented(entry, orientation, stored.size)) is None:
            is_oriented, adjustment = get_convention(), "inferred"
        if is_oriented is None:
            adjustment = "ambiguous"
        elif is_oriented:
            adjustment = ""
        else:
            image = picture = stored
    if not entry.width or not entry.height or picture.size == (entry.width, entry.height):
        return image, Frame(*picture.size, adjustment)
    if _has_aspect_ratio(picture.size, frame := Frame(entry.width, entry.height)):
        return image, frame._replace(adjustment=f"{adjustment} scaled")
    raise UnreadableImageError(
        f"the annotations declare {entry.width:g}x{entry.height:g} pixels and the file has "
        f"{picture.width}x{picture.height}, another aspect ratio"
    )


def infer_convention(images: Iterable[tuple[ImageEntry, Path]]) -> bool | None:
    """Whether boxes refer to the images after their EXIF orientation. None if no declared size
    shows it, or if they disagree."""
    values = {_is_declared_oriented(entry, *_read_header(path)) for entry, path in images} - {None}
    return values.pop() if len(values) == 1 else None


def _is_declared_oriented(
    entry: ImageEntry, orientation: int, size: tuple[int, int]
) -> bool | None:
    """`size` is the stored one. None unless the declared size fits exactly one interpretation."""
    if orientation not in range(5, 9) or not entry.width or not entry.height:
        return None
    frame = Frame(entry.width, entry.height)
    fits_stored, fits_oriented = (_has_aspect_ratio(each, frame) for each in (size, size[::-1]))
    if fits_stored and fits_oriented:  # Nearly square.
        fits_stored, fits_oriented = frame[:2] == size, frame[:2] == size[::-1]
    return None if fits_stored == fits_oriented else fits_oriented


def _read_header(path: Path) -> tuple[int, tuple[int, int]]:
    """The EXIF orientation, and the stored width and height."""
    with suppress(*DECODER_ERRORS), Image.open(path) as file:
        exif, size = file.getexif(), file.size
        if file.format == "TIFF":  # Pillow reports its size after the orientation.
            size = exif[ExifTags.Base.ImageWidth], exif[ExifTags.Base.ImageLength]
        return exif[ExifTags.Base.Orientation], size
    return 1, (0, 0)


def _has_aspect_ratio(size: tuple[int, ...], frame: Frame) -> bool:
    """Up to the rounding of each side to whole pixels."""
    width, height = size
    tolerance = (width + height + frame.width + frame.height) / 2
    return abs(width * frame.height - height * frame.width) <= tolerance
