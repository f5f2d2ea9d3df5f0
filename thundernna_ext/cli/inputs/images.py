"""Decodes image files to [C, H, W] tensors and encodes tensors as files."""

import io
import struct
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from torch import Tensor

from . import rasters
from .discovery import ARRAY_SUFFIX

# What the decoders raise for corrupt files. imagecodecs' errors derive from RuntimeError.
DECODER_ERRORS = (
    OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, TypeError,
    ArithmeticError, struct.error,
)  # fmt: skip
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TIFF_SIGNATURES = b"II", b"MM"
type Transform[T] = Callable[[Image.Image | Tensor], T]

# `rasters.validate_size` enforces the size limit, and corrupt metadata is ignored.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")


class UnreadableImageError(Exception):
    """The file is skipped; the message gives the reason."""


def read_image(path: Path, bit_depth: int | None = None) -> Image.Image | Tensor:
    """Return an image file as 8-bit RGB, or an array file as its [C, H, W] tensor."""
    try:
        if path.suffix.lower() == ARRAY_SUFFIX:
            return _read_array(path)
        with path.open("rb") as file:
            is_tiff = file.read(2) in TIFF_SIGNATURES
        image = (is_tiff and rasters.read_tiff(path, bit_depth)) or _decode_image(path, bit_depth)
    except Image.DecompressionBombError:
        raise UnreadableImageError(rasters.TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("empty, or not in a format that Pillow reads") from None
    except (OSError, ValueError) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None
    except DECODER_ERRORS as error:
        raise UnreadableImageError(f"corrupt or unsupported data ({error!r})") from None
    with suppress(*DECODER_ERRORS):
        ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_stored_size(path: Path) -> tuple[int, ...]:
    """Return (height, width) from the header, before EXIF rotation; (0, 0) if that fails."""
    try:
        if path.suffix.lower() == ARRAY_SUFFIX:
            return np.load(path, mmap_mode="r").shape[1:]
        with Image.open(path) as file:
            rasters.validate_size(*file.size)
            return file.height, file.width
    except (*DECODER_ERRORS, Image.DecompressionBombError):
        return 0, 0


def get_size(image: Image.Image | Tensor) -> tuple[int, ...]:
    """Return (height, width)."""
    return tuple(image.shape[1:]) if isinstance(image, Tensor) else image.size[::-1]


def _read_array(path: Path) -> Tensor:
    array = np.load(path)
    if array.dtype.kind != "f" or array.ndim != 3 or array.shape[0] not in (1, 3):
        raise ValueError(f"expected floats of shape [C, H, W], got {array.dtype} {array.shape}")
    if not rasters.is_in_range(array.min(), array.max(), 1):
        raise ValueError("its values are outside 0..1")
    return torch.from_numpy(array.astype(np.float32).clip(0, 1))


def _decode_image(path: Path, bit_depth: int | None) -> Image.Image:
    with _open_image(path) as file:
        rasters.validate_size(*file.size)
        raw_mode = file.tile[0].args if file.tile else None
        if file.format == "PPM" and file.mode in ("L", "I", "RGB") and raw_mode != file.mode:
            return rasters.read_netpbm(path, bit_depth)
        is_color_jpeg_2000 = file.format == "JPEG2000" and file.mode in ("RGB", "RGBA", "LA")
        if is_color_jpeg_2000 and (deep_image := rasters.read_deep_jpeg_2000(path)):
            return deep_image
        file.load()
        if file.format == "PNG" and ";16" in str(raw_mode):
            depths = (chunk[8] for chunk in _iterate_png_chunks(path) if chunk[4:8] == b"sBIT")
            image = rasters.read_16_bit_png(path, next(depths, 0) or 16, bit_depth)
        elif file.mode.startswith(("I", "F")):
            image = rasters.convert_samples(np.asarray(file), 0, bit_depth)
        else:
            return file
        with suppress(*DECODER_ERRORS):
            image.getexif()[ExifTags.Base.Orientation] = file.getexif()[ExifTags.Base.Orientation]
        return image


def _open_image(path: Path) -> ImageFile.ImageFile:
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
