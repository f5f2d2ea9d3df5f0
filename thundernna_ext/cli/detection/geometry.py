"""Relates an image file to the coordinates of its boxes."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image
from torch import Tensor

from ..inputs.images import DECODER_ERRORS, UnreadableImageError, convert_to_image
from .annotations import ImageEntry

# By EXIF orientation, for those that swap the sides: the inverse of what the decoder applied.
_INVERSE_TRANSPOSES = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
ADJUSTMENTS = {
    "scaled": "Images whose declared size differs from the file's, so that the boxes are scaled",
    "unrotated": "Images that are declared without their EXIF rotation, and so are not rotated",
}


class Frame(NamedTuple):
    """The extent of an image in the coordinates of the annotations."""

    width: float
    height: float
    adjustment: str = ""  # A key of `ADJUSTMENTS`.


def align_image(
    image: Image.Image | Tensor, entry: ImageEntry, path: Path
) -> tuple[Image.Image | Tensor, Frame]:
    """Return the image as it was annotated. Raise if its boxes cannot belong to it."""
    picture = convert_to_image(image) if isinstance(image, Tensor) else image
    if not entry.width or not entry.height or picture.size == (entry.width, entry.height):
        return image, Frame(*picture.size)
    frame = Frame(entry.width, entry.height)
    if _has_aspect_ratio(picture.size, frame):
        return image, frame._replace(adjustment="scaled")
    if _has_aspect_ratio(picture.size[::-1], frame):
        with suppress(*DECODER_ERRORS), Image.open(path) as file:
            transpose = _INVERSE_TRANSPOSES[file.getexif()[ExifTags.Base.Orientation]]
            return picture.transpose(transpose), frame._replace(adjustment="unrotated")
    raise UnreadableImageError(
        f"the annotations declare {entry.width:g}x{entry.height:g} pixels and the file has "
        f"{picture.width}x{picture.height}, another aspect ratio"
    )


def _has_aspect_ratio(size: tuple[int, ...], frame: Frame) -> bool:
    """Up to the rounding of each side to whole pixels."""
    width, height = size
    tolerance = (width + height + frame.width + frame.height) / 2
    return abs(width * frame.height - height * frame.width) <= tolerance
