"""Decodes the samples that Pillow truncates or misinterprets: deep, signed and multi-band ones."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

MAX_PIXELS = 80_000_000
# Resizing the short side of a thinner image would make the long side exceed any memory.
MAX_ASPECT_RATIO = 200
# Rounding error outside 0..1 that is clipped. It covers one unit in the last place of float16.
RANGE_TOLERANCE = 1e-3
TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"


def validate_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(TOO_LARGE)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other")


def is_in_range(low: float, high: float, white_level: int) -> bool:
    return low >= -RANGE_TOLERANCE * white_level and high <= (1 + RANGE_TOLERANCE) * white_level


def read_tiff(path: Path, bit_depth: int | None) -> Image.Image | None:
    """Return the first page, or None if it is a form that Pillow decodes correctly."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    color_counts = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}
    with TiffFile(path) as file:
        page = file.pages.first
        count = color_counts.get(page.photometric)  # type: ignore[call-overload]
        is_8_bit = page.bitspersample in (1, 8) and page.dtype != np.int8
        if count is None or (is_8_bit and page.samplesperpixel == count):
            return None
        alpha_types = EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA
        alpha = [count + i for i, each in enumerate(page.extrasamples) if each in alpha_types][:1]
        ignored_count = len(page.extrasamples) if count == 3 else len(alpha)
        if page.samplesperpixel != count + ignored_count:
            raise ValueError(
                f"it has {page.samplesperpixel} bands and does not declare which are color or "
                "alpha; save it as grayscale, RGB or RGBA"
            )
        validate_size(page.imagewidth, page.imagelength)
        segments = zip(page.dataoffsets, page.databytecounts, strict=True)
        if max(map(sum, segments)) > file.filehandle.size:  # tifffile would pad it with zeros.
            raise ValueError("the TIFF file is truncated")
        # The axes are (plane, depth, height, width, interleaved band).
        bands = np.concatenate(page.asarray(squeeze=False)[:, 0], axis=2)
        white_level = 2 ** (page.bitspersample - (bands.dtype.kind == "i")) - 1
        if page.bitspersample >= 16:
            # A MaxSampleValue other than 2**depth - 1 is a statistic of this image, not a depth.
            maximum = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
            is_in_type = bands[..., :count].max() <= maximum < _get_type_maximum(bands)
            white_level = maximum if is_in_type and (maximum + 1).bit_count() == 1 else 0
        image = convert_samples(
            bands[..., [*range(count), *alpha]],
            white_level,
            bit_depth,
            is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
        )
        image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
        return image


def read_netpbm(path: Path, bit_depth: int | None) -> Image.Image:
    from netpbmfile import NetpbmFile

    with NetpbmFile(path) as file:
        try:
            frames = file.asarray().reshape(-1, file.height, file.width, file.depth)
        except ValueError:
            raise ValueError("the PNM file is truncated or has invalid samples") from None
        return convert_samples(frames[0], file.maxval if file.maxval < 65535 else 0, bit_depth)


def read_deep_jpeg_2000(path: Path) -> Image.Image | None:
    """Return None for 8 bits or fewer. With more, Pillow wraps the brightest colors to 0."""
    from imagecodecs import jpeg2k_decode

    data = path.read_bytes()
    depth = data[data.index(b"\xff\x4f\xff\x51") + 42] + 1  # Ssiz, after the SOC and SIZ markers
    return convert_samples(jpeg2k_decode(data), 2**depth - 1, None) if 8 < depth <= 16 else None


def read_16_bit_png(path: Path, declared_depth: int, bit_depth: int | None) -> Image.Image:
    from imagecodecs import png_decode

    values, white_level = np.atleast_3d(png_decode(path.read_bytes())), 0
    if declared_depth < 16:
        # PNG prescribes scaling such data to 16 bits, but many writers store it unscaled.
        color, white_level = _split_alpha(values)[0], 2**declared_depth - 1
        step = 65535 / white_level
        is_shifted = not (color % 2 ** (16 - declared_depth)).any()
        is_scaled = (abs((color / step).round() * step - color) < 1).all()
        if is_shifted or is_scaled or color.max() > white_level:
            white_level = 65535
    return convert_samples(values, white_level, bit_depth)


def convert_samples(
    values: np.ndarray,
    white_level: int,
    bit_depth: int | None,
    is_inverted: bool = False,
    is_premultiplied: bool = False,
) -> Image.Image:
    """Convert gray or RGB samples to 8 bits, over white. `white_level` is 0 if none is declared."""
    color, alpha = _split_alpha(np.atleast_3d(values))
    hint = "" if white_level or color.min() < 0 else "pass the right --bit-depth, or "
    white_level = white_level or _infer_white_level(color, bit_depth)
    if not is_in_range(color.min(), color.max(), white_level):
        raise ValueError(
            f"its values ({color.min():g} to {color.max():g}) are outside 0..{white_level}; "
            f"{hint}save it with 8 bits"
        )
    color = color.astype(np.float32) / white_level
    opacity = np.ones(1, np.float32)
    if alpha.size:  # Alpha may span the whole type, though the colors use fewer bits.
        opacity = alpha / (white_level if alpha.max() <= white_level else _get_type_maximum(alpha))
    color = color if is_premultiplied else color * opacity
    color = 1 - color if is_inverted else color + (1 - opacity)
    levels = (color.clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def _split_alpha(values: np.ndarray) -> list[np.ndarray]:
    return np.split(values, [3 if values.shape[2] > 2 else 1], axis=2)


def _get_type_maximum(values: np.ndarray) -> int:
    """Integers of 32 bits conventionally hold 16-bit data, as in Pillow's mode I."""
    return 1 if values.dtype.kind == "f" else min(np.iinfo(values.dtype).max, 65535)


def _infer_white_level(color: np.ndarray, bit_depth: int | None) -> int:
    if color.dtype.kind == "f":
        return 2**bit_depth - 1 if bit_depth and not is_in_range(0, color.max(), 1) else 1
    if bit_depth:
        return min(2**bit_depth - 1, np.iinfo(color.dtype).max)
    maximum = _get_type_maximum(color)
    # With the top two bits unused, the file may as well hold unscaled data of a lower depth.
    if 0 <= color.min() <= (peak := int(color.max())) <= maximum // 4 and (color % 257).any():
        raise ValueError(
            f"its bit depth is ambiguous: it is stored with 16 or more bits, but its largest value "
            f"is {peak}; pass --bit-depth, such as {max(8, (peak.bit_length() + 1) // 2 * 2)} or 16"
        )
    return maximum
