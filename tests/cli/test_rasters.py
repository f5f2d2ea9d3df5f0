"""TIFF, Netpbm and JPEG 2000 files are read as a viewer shows them, or skipped with the cause."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from thundernna_ext.cli.inputs.images import UnreadableImageError, read_image

RGB = np.random.default_rng(0).integers(0, 256, (6, 5, 3), dtype=np.uint8)
RGB[0, 0], RGB[0, 1] = 0, 255
GRAY = RGB[..., :1]
WHITE_LEVELS = {"u1": 255, "u2": 65535, "i2": 32767, "f2": 1.0, "f4": 1.0, "f8": 1.0}


def scale_levels(levels, white_level, dtype):
    values = levels / 255 * white_level
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def assert_displays(path, expected, bit_depth=None, tolerance=0):
    actual = np.array(read_image(path, bit_depth), dtype=float)
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), atol=tolerance)


@pytest.fixture
def write_tiff(tmp_path):
    def write(values, **options):
        tifffile.imwrite(tmp_path / "x.tif", values.squeeze(), **options)
        return tmp_path / "x.tif"

    return write


def write_netpbm(path, magic_number, values, max_value):
    header = f"{magic_number}\n# comment\n{values.shape[1]} {values.shape[0]}\n{max_value}\n"
    is_plain = magic_number in ("P2", "P3")
    body = " ".join(map(str, values.flat)).encode() if is_plain else values.astype(">u2").tobytes()
    path.write_bytes(header.encode() + body)
    return path


@pytest.mark.parametrize("dtype", WHITE_LEVELS)
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite", "rgb"])
def test_tiff_of_any_sample_type(write_tiff, dtype, photometric):
    expected = RGB if photometric == "rgb" else GRAY
    levels = 255 - expected if photometric == "miniswhite" else expected
    values = scale_levels(levels, WHITE_LEVELS[dtype], dtype)
    assert_displays(write_tiff(values, photometric=photometric), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw", "predictor": True},
        {"byteorder": ">", "bigtiff": True},
        {"tile": (16, 16)},
        {"planarconfig": "separate"},
    ],
)
def test_tiff_of_any_storage_layout(write_tiff, options):
    values = scale_levels(RGB, 65535, "u2")
    values = values.transpose(2, 0, 1) if "planarconfig" in options else values
    assert_displays(write_tiff(values, photometric="rgb", **options), RGB)


def test_packed_12_bit_tiff(write_tiff):
    assert_displays(write_tiff(scale_levels(RGB, 4095, "u2"), bitspersample=12), RGB)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("extra_sample", ["unspecified", "unassalpha", "assocalpha"])
def test_fourth_band_is_alpha_only_if_declared(write_tiff, dtype, extra_sample):
    opacity = GRAY[::-1] / 255
    color = RGB * opacity if extra_sample == "assocalpha" else RGB
    values = scale_levels(np.dstack([color, opacity * 255]), WHITE_LEVELS[dtype], dtype)
    expected = RGB if extra_sample == "unspecified" else RGB * opacity + 255 * (1 - opacity)
    path = write_tiff(values, photometric="rgb", extrasamples=[extra_sample])
    assert_displays(path, expected, tolerance=0.51)


@pytest.mark.parametrize("band_count", [2, 4, 5])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_multispectral_tiff_names_its_bands(write_tiff, band_count, dtype):
    values = GRAY.repeat(band_count, 2).astype(dtype)
    path = write_tiff(values, photometric="minisblack", planarconfig="contig")
    with pytest.raises(UnreadableImageError, match=f"{band_count} bands"):
        read_image(path)


def test_rgb_tiff_with_an_undeclared_fourth_band_is_skipped(write_tiff):
    path = write_tiff(np.dstack([RGB, GRAY]), photometric="rgb", byteorder="<")
    with tifffile.TiffFile(path) as file:
        offset = file.pages.first.tags["ExtraSamples"].offset
    data = path.read_bytes()
    path.write_bytes(data[:offset] + (65000).to_bytes(2, "little") + data[offset + 2 :])
    with pytest.raises(UnreadableImageError, match="4 bands"):
        read_image(path)


def test_negative_samples_are_named(write_tiff):
    with pytest.raises(UnreadableImageError, match=r"\(-1000 to 1550\)"):
        read_image(write_tiff(GRAY.astype("i2") * 10 - 1000))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr"])
def test_8_bit_tiff_modes(tmp_path, mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "x.tif", compression="group4" if mode == "1" else "tiff_lzw")
    assert_displays(tmp_path / "x.tif", np.array(image.convert("RGB")), tolerance=2)


def test_truncated_tiff_is_skipped(write_tiff):
    for options in {}, {"compression": "lzw"}, {"compression": "zlib"}:
        path = write_tiff(scale_levels(RGB, 65535, "u2"), **options)
        data = path.read_bytes()
        for length in 2, 8, 60, len(data) - 40:
            path.write_bytes(data[:length])
            with pytest.raises(UnreadableImageError):
                read_image(path)


@pytest.mark.parametrize("magic_number", ["P2", "P3", "P5", "P6"])
def test_12_bit_netpbm(tmp_path, magic_number):
    path, expected = tmp_path / "x.pnm", RGB if magic_number in ("P3", "P6") else GRAY
    for levels in expected, expected // 8:  # A declared maximum keeps a dark image dark.
        write_netpbm(path, magic_number, scale_levels(levels, 4095, "u2"), 4095)
        for bit_depth in None, 12, 16:
            assert_displays(path, levels, bit_depth)
    write_netpbm(path, magic_number, scale_levels(expected, 4095, "u2"), 65535)
    with pytest.raises(UnreadableImageError, match=r"ambiguous.*--bit-depth, such as 12"):
        read_image(path)
    assert_displays(path, expected, bit_depth=12)


@pytest.mark.parametrize("magic_number", ["P3", "P6"])
def test_truncated_netpbm_is_skipped(tmp_path, magic_number):
    path = write_netpbm(tmp_path / "x.ppm", magic_number, scale_levels(RGB, 4095, "u2"), 4095)
    path.write_bytes(path.read_bytes()[:-41])
    with pytest.raises(UnreadableImageError, match="PNM file is truncated"):
        read_image(path)


def test_bit_depth_is_not_suggested_where_it_has_no_effect(write_tiff, tmp_path):
    above_maximum = write_netpbm(tmp_path / "x.pgm", "P5", scale_levels(GRAY, 4095, "u2"), 1023)
    for path in above_maximum, write_tiff(GRAY.astype("i2") - 100):
        with pytest.raises(UnreadableImageError, match=r"are outside 0\.\.\d+; save it"):
            read_image(path)


def test_max_sample_value_of_the_image_is_no_bit_depth(write_tiff):
    def write_with_maximum(values):
        return write_tiff(values, extratags=[("MaxSampleValue", "H", 1, int(values.max()))])

    assert_displays(write_with_maximum(scale_levels(GRAY // 3, 65535, "u2")), GRAY // 3)
    path = write_with_maximum(scale_levels(GRAY // 3, 4095, "u2"))
    assert_displays(path, GRAY // 3, bit_depth=12)
    with pytest.raises(UnreadableImageError, match="ambiguous"):
        read_image(path)


@pytest.mark.parametrize("depth", [8, 12, 16])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_color_jpeg_2000_keeps_its_white(tmp_path, depth, has_alpha):
    levels = np.dstack([RGB, np.full_like(GRAY, 255)]) if has_alpha else RGB
    values = scale_levels(levels, 2**depth - 1, "u2" if depth > 8 else "u1")
    path = tmp_path / "x.jp2"
    path.write_bytes(imagecodecs.jpeg2k_encode(values, level=0, bitspersample=depth))
    assert_displays(path, RGB)


def test_rounding_error_in_float_files_is_clipped(write_tiff, tmp_path):
    values = (RGB / 255 * 1.0000002).astype("f4")
    assert_displays(write_tiff(values[..., 0]), GRAY)
    np.save(tmp_path / "x.npy", values.transpose(2, 0, 1))
    assert read_image(tmp_path / "x.npy").max() == 1
