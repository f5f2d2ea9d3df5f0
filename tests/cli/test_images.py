"""Finding and decoding image files."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from thundernna_ext.cli.inputs.discovery import create_output_names, find_images, normalize_name
from thundernna_ext.cli.inputs.images import UnreadableImageError, convert_to_tensor, read_image

from .conftest import load_pixels, read_tree, save_noise

LEVELS = np.array([[0, 1, 100, 255]])


def create_png_chunk(kind, data, is_checksum_valid=True):
    checksum = zlib.crc32(kind + data) if is_checksum_valid else 0
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)


def write_16_bit_png(path, values, channel_count=1, significant_bits=None):
    pixels = np.repeat(values[..., None], channel_count, 2).astype(">u2")
    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, channel_count - 1, 0, 0, 0)
    chunks = [(b"IHDR", header)]
    chunks += [(b"sBIT", bytes([significant_bits] * channel_count))] if significant_bits else []
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)))]
    body = b"".join(create_png_chunk(*chunk) for chunk in [*chunks, (b"IEND", b"")])
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return path


def scale_levels(bit_depth):
    return (LEVELS * (2**bit_depth - 1) / 255).round().astype(np.uint16)


def read_levels(path, bit_depth=None):
    return np.array(read_image(path, bit_depth))[..., 0].tolist()


@pytest.mark.parametrize(
    ("name", "reference", "tolerance"),
    [
        ("café photo.png", "plain.png", 0),
        ("lossless.webp", "plain.png", 0),
        ("rgba.png", "plain.png", 0),
        ("UPPER.JPEG", "plain.png", 5),
        ("cmyk.jpg", "plain.png", 5),
        ("palette.png", "plain.png", 16),  # dithered
        ("exif-rotated.jpg", "plain.png", 5),
        ("grey.png", "grey.png", 0),
        ("grey16.png", "grey.png", 0),
    ],
)
def test_file_is_read_as_displayed(data_dir, name, reference, tolerance):
    pixels = convert_to_tensor(read_image(data_dir / "awkward" / name))
    assert pixels.shape == (3, 96, 96)
    expected = load_pixels(data_dir / "awkward" / reference)
    assert (pixels.float() - expected).abs().mean() <= tolerance


@pytest.mark.parametrize("table", ["labels.csv", "labels-spreadsheet.csv"])
def test_directory_of_mixed_formats(run_cli, data_dir, tmp_path, table):
    (tmp_path / "model.py").write_text(
        "from tests.cli.factories import *\nmodel = create_linear(class_count=1000)"
    )
    directory, spec = data_dir / "awkward", f"{tmp_path}/model.py:model"
    run = run_cli("attack", directory, "--labels", directory / table, "--model", spec)
    assert run.status == 3
    assert [each["file"] for each in run.results["skipped"]] == ["empty.png", "truncated.jpg"]
    assert [row["label"] for row in run.rows] == ["305"] * 10


def test_depth_rotation_and_transparency(tmp_path):
    def round_trip(image, name, **options):
        image.save(tmp_path / name, **options)
        return read_levels(tmp_path / name)

    deep, exif = Image.fromarray(scale_levels(16)), Image.Exif()
    exif[274] = 6
    for suffix in ("png", "tiff"):
        assert round_trip(deep, f"deep.{suffix}") == LEVELS.tolist()
        assert round_trip(deep, f"rotated.{suffix}", exif=exif) == LEVELS.T.tolist()
    transparent = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8))
    assert round_trip(transparent, "transparent.png") == [[255, 0]]
    with pytest.raises(UnreadableImageError, match=r"outside 0\.\.1"):
        round_trip(Image.new("F", (2, 2), 300.0), "float.tiff")


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
def test_png_is_read_by_its_declared_depth(tmp_path, bit_depth, channel_count):
    path, unscaled = tmp_path / "x.png", scale_levels(bit_depth)
    scaled = (unscaled * (65535 / (2**bit_depth - 1))).round()
    for values in unscaled, scaled:
        write_16_bit_png(path, values, channel_count, bit_depth)
        assert read_levels(path) == LEVELS.tolist()
    write_16_bit_png(path, unscaled, channel_count)
    with pytest.raises(UnreadableImageError, match=f"ambiguous.*--bit-depth, such as {bit_depth}"):
        read_image(path)
    assert read_levels(path, bit_depth) == LEVELS.tolist()


def test_dark_16_bit_png_stays_dark(tmp_path):
    assert read_levels(write_16_bit_png(tmp_path / "x.png", np.array([[257, 2570]]))) == [[1, 10]]
    shifted = write_16_bit_png(tmp_path / "x.png", np.array([[256, 2560]]), significant_bits=12)
    assert read_levels(shifted) == [[1, 10]]


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_tiff_is_read_by_its_declared_depth(tmp_path, compression):
    path = tmp_path / "x.tiff"
    for values, bit_depth in (LEVELS.astype(np.int32), 8), (np.dstack([scale_levels(12)] * 3), 12):
        options = {"photometric": "rgb" if values.ndim == 3 else None, "compression": compression}
        tifffile.imwrite(path, values, **options)
        with pytest.raises(UnreadableImageError, match="ambiguous"):
            read_image(path)
        assert read_levels(path, bit_depth) == LEVELS.tolist()
    Image.fromarray(scale_levels(12)).save(path, tiffinfo={281: 4095})
    assert read_levels(path) == LEVELS.tolist()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"not TIFF data", b"II*\0\xff\xff\0\0", b"MM\0*\0\0\0\x08\0\x09"])
def test_corrupt_exif_is_ignored(tmp_path, exif):
    path = save_noise(tmp_path / "x.png")
    expected, data = read_levels(path), path.read_bytes()
    for is_checksum_valid in True, False:
        path.write_bytes(data[:33] + create_png_chunk(b"eXIf", exif, is_checksum_valid) + data[33:])
        assert read_levels(path) == expected
    for name in "x.webp", "x.jpg":
        read_image(path).save(tmp_path / name, exif=b"Exif\0\0" + exif)
        assert read_image(tmp_path / name).size == (8, 8)


@pytest.mark.parametrize(
    ("size", "message"),
    [((9000, 9000), "80 megapixels"), ((10**5, 10**5), "80 megapixels"), ((1, 999), "200 times")],
)
def test_huge_image_is_refused_from_its_header(tmp_path, size, message):
    data = save_noise(tmp_path / "huge.png").read_bytes()
    header = create_png_chunk(b"IHDR", struct.pack(">II", *size) + data[24:29])
    (tmp_path / "huge.png").write_bytes(data[:8] + header + data[33:])
    with pytest.raises(UnreadableImageError, match=message):
        read_image(tmp_path / "huge.png")


def test_hidden_and_other_files_are_ignored(tmp_path):
    for name in (".DS_Store", "._x.jpg", "Thumbs.db", "notes.txt", "labels.npy"):
        (tmp_path / name).write_text("not an image")
    for name in ("x.JPG", ".cache/y.png", "__MACOSX/z.png", "more/é z.png"):
        save_noise(tmp_path / name)
    assert find_images(tmp_path) == (["more/é z.png", "x.JPG"], [])


def test_each_real_file_counts_once_under_its_real_path(tmp_path):
    for name in ("in/a/x.png", "in/b/y.png", "outside/z.png", "blob.png"):
        save_noise(tmp_path / name)
    duplicates = {
        "a/to_b/": "../b",
        "b/to_a/": "../a",
        "a/loop/": "..",
        "a/parent/": "../..",
        "a/copy.png": "../b/y.png",
        "a/z.png": "../../outside/z.png",
        "b/blob.png": "../../blob.png",
        "d/": "../outside",
    }
    for name, target in (duplicates | {"c": "../outside", "a/blob.png": "../../blob.png"}).items():
        (tmp_path / "in" / name).symlink_to(target)
    expected = ["a/blob.png", "a/x.png", "b/y.png", "c/z.png"]
    assert find_images(tmp_path / "in") == (expected, sorted(duplicates))


def test_unreadable_images_are_named_skipped_and_counted(run_cli, image_directory):
    (image_directory / "00.png").write_bytes(b"")
    (image_directory / "07.png").write_bytes((image_directory / "07.png").read_bytes()[:150])
    (image_directory / "link.png").symlink_to("absent.png")
    run = run_cli("attack", image_directory)
    assert (run.status, run.results["samples"], len(run.rows)) == (3, 19, 19)
    assert "Skipped files: 3" in run.report
    for name, skipped in zip(["00.png", "07.png", "link.png"], run.results["skipped"], strict=True):
        assert skipped["file"] == name and name in run.text and name in run.report


def test_no_output_overwrites_another(run_cli, tmp_path):
    for seed, name in enumerate(["a/x.jpg", "b/x.jpg", "x.jpg", "x.jpg.png", "x.png"]):
        save_noise(tmp_path / "in" / name, seed)
    run = run_cli("attack", tmp_path / "in", "--no-labels")
    assert len(read_tree(run.out / "images")) == 5
    for row in run.rows:
        saved = load_pixels(run.out / row["adversarial_file"]).int()
        assert (saved - load_pixels(tmp_path / "in" / row["file"])).abs().max() == 4


@settings(max_examples=25)
@given(st.sets(st.from_regex(r"(a/)?[xX](\.jpg|\.png|\.PNG|\.jpg~){1,3}", fullmatch=True)))
def test_output_names_are_distinct_on_any_file_system(names):
    outputs = create_output_names(sorted(names), ".png")
    assert len(set(map(normalize_name, outputs))) == len(names)
    assert all(name.endswith(".png") for name in outputs)
