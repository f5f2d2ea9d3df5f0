"""Decodes image files to [C, H, W] tensors and encodes tensors as files."""

from __future__ import annotations

import io
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from .discovery import ARRAY_SUFFIX

MAX_PIXELS = 80_000_000
# Resizing the short side of a thinner image would make the long side exceed any memory.
MAX_ASPECT_RATIO = 200
# A 16-bit file with no value this large may as well hold unscaled data of 14 bits or fewer.
MIN_16_BIT_PEAK = 2**14
DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, struct.error)
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# `read_image` enforces MAX_PIXELS itself, and ignores corrupt metadata.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")


class UnreadableImageError(Exception):
    """The file is skipped; the message gives the reason."""


def read_image(path: Path, bit_depth: int | None = None) -> Image.Image | Tensor:
    """Return an image file as 8-bit RGB, or an array file as its [C, H, W] tensor."""
    too_large = UnreadableImageError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels")
    try:
        if path.suffix.lower() == ARRAY_SUFFIX:
            return _read_array(path)
        with _open_image(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise too_large
            if max(file.size) > MAX_ASPECT_RATIO * min(file.size):
                raise UnreadableImageError(f"one side is over {MAX_ASPECT_RATIO} times the other")
            image = _decode_8_bit(file, path, bit_depth)
            transpose = _get_exif_transpose(file)
            return _convert_to_rgb(image if transpose is None else image.transpose(transpose))
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("empty, or not in a format that Pillow reads") from None
    except DECODER_ERRORS as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None


def count_pixels(path: Path) -> int:
    """Return the number of pixels that `read_image` would decode, from the header alone."""
    try:
        if path.suffix.lower() == ARRAY_SUFFIX:
            return int(np.prod(np.load(path, mmap_mode="r").shape[1:]))
        with Image.open(path) as file:
            return file.width * file.height if file.width * file.height <= MAX_PIXELS else 0
    except (*DECODER_ERRORS, Image.DecompressionBombError):
        return 0


def _read_array(path: Path) -> Tensor:
    array = np.load(path)
    if array.dtype.kind != "f" or array.ndim != 3 or array.shape[0] not in (1, 3):
        raise ValueError(f"expected floats of shape [C, H, W], got {array.dtype} {array.shape}")
    if not (array.min() >= 0 and array.max() <= 1):
        raise ValueError("its values are outside 0..1")
    return torch.from_numpy(array.astype(np.float32))


def _open_image(path: Path) -> Image.Image:
    try:
        return Image.open(path)
    except Image.UnidentifiedImageError:
        # Pillow rejects a whole PNG when the checksum of its EXIF chunk is wrong.
        chunks = [chunk for chunk in _iterate_png_chunks(path) if chunk[4:8] != b"eXIf"]
        return Image.open(io.BytesIO(b"".join([PNG_SIGNATURE, *chunks])))


def _iterate_png_chunks(path: Path) -> Iterator[bytes]:
    """Yield each chunk with its length, type and checksum; nothing for other formats."""
    with path.open("rb") as file:
        if file.read(len(PNG_SIGNATURE)) == PNG_SIGNATURE:
            while length := file.read(4):
                yield length + file.read(int.from_bytes(length) + 8)


def _get_exif_transpose(file: Image.Image) -> Image.Transpose | None:
    try:
        return EXIF_TRANSPOSES.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    except (*DECODER_ERRORS, TypeError):
        return None


def _decode_8_bit(file: Image.Image, path: Path, bit_depth: int | None) -> Image.Image:
    is_deep_color = any(";16" in str(tile.args) for tile in getattr(file, "tile", ()))
    is_deep_color &= file.format in ("PNG", "TIFF") and file.mode in ("RGB", "RGBA")
    file.load()
    if file.mode.startswith(("I", "F")):
        values = np.asarray(file)
    elif is_deep_color:
        values = np.asarray(file)[..., :3].astype(np.uint16) << 8 | _decode_low_bytes(path)
    else:
        return file
    white = 2**bit_depth - 1 if bit_depth else _find_white_level(file, path, values)
    if not (values.min() >= 0 and values.max() <= white):
        raise UnreadableImageError(
            f"its values ({values.min():g} to {values.max():g}) are outside 0..{white}; "
            "pass the right --bit-depth, or save it with 8 bits"
        )
    image = Image.fromarray((values.astype(np.float32) * (255 / white)).round().astype(np.uint8))
    if file.mode == "RGBA":
        image.putalpha(file.getchannel("A"))
    return image


def _decode_low_bytes(path: Path) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour, so the other byte order yields the low byte."""

    def swap_byte_order(mode: str) -> str:
        return re.sub(r"(?<=^RGB[AX];16)\w|(?<=^RGB;16)\w", lambda m: "LB"[m[0] != "B"], mode)

    with Image.open(path) as file:
        file.tile = [
            tile._replace(args=(swap_byte_order(str(tile.args[0])), *tile.args[1:]))
            if isinstance(tile.args, tuple)
            else tile._replace(args=swap_byte_order(str(tile.args)))
            for tile in file.tile
        ]
        return np.asarray(file)[..., :3]


def _find_white_level(file: Image.Image, path: Path, values: np.ndarray) -> int:
    """Return the value that means white, by the declared bit depth."""
    if file.mode == "F":
        return 1
    peak, declared_depth = int(values.max()), _get_declared_depth(file, path)
    if declared_depth < 16:
        # PNG prescribes scaling such data to 16 bits, but many writers store it unscaled.
        shift = 16 - declared_depth
        step = 65535 / (2**declared_depth - 1)
        is_shifted = not (values % 2**shift).any()
        is_scaled = bool((abs((values / step).round() * step - values) < 1).all())
        if peak < 2**declared_depth and not (file.format == "PNG" and (is_shifted or is_scaled)):
            return 2**declared_depth - 1
    elif peak < MIN_16_BIT_PEAK and (values % 257).any():
        raise UnreadableImageError(
            f"its bit depth is ambiguous: it is stored with 16 or more bits, but its largest value "
            f"is {peak}; pass --bit-depth, such as {max(8, (peak.bit_length() + 1) // 2 * 2)} or 16"
        )
    return 65535


def _get_declared_depth(file: Image.Image, path: Path) -> int:
    if file.format == "TIFF":
        tags = file.tag_v2  # type: ignore[attr-defined]
        maximum = np.max(tags.get(ExifTags.Base.MaxSampleValue, 65535))
        return min(int(np.max(tags[ExifTags.Base.BitsPerSample])), int(maximum).bit_length() or 16)
    chunks = _iterate_png_chunks(path)
    return next((chunk[8] for chunk in chunks if chunk[4:8] == b"sBIT"), 0) or 16


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def convert_to_tensor(image: Image.Image) -> Tensor:
    """Return [C, H, W] uint8."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def convert_to_image(pixels: Tensor) -> Image.Image:
    """Convert [C, H, W], uint8 or floats in 0..1."""
    return Image.fromarray(convert_to_uint8(pixels).permute(1, 2, 0).squeeze(2).cpu().numpy())


def convert_to_uint8(pixels: Tensor) -> Tensor:
    return (pixels * 255).round().clamp(0, 255).byte() if pixels.is_floating_point() else pixels


def convert_to_float(pixels: Tensor) -> Tensor:
    return pixels if pixels.is_floating_point() else pixels / 255


def encode_losslessly(pixels: Tensor) -> bytes:
    """Encode uint8 pixels as PNG and floats as a NumPy array file."""
    buffer = io.BytesIO()
    if pixels.is_floating_point():
        np.save(buffer, pixels.contiguous().numpy())
    else:
        # Adversarial noise has no repeats, so run-length coding is faster and a third smaller.
        convert_to_image(pixels).save(buffer, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return buffer.getvalue()
