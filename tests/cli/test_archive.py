"""Images and labels in an .npz file."""

import csv
import zipfile

import numpy as np
import pytest

from .conftest import ONE_STEP, get_model_spec, load_directory


@pytest.fixture
def arrays(image_directory, label_table):
    with label_table.open() as file:
        labels = np.array([int(row["label"]) for row in csv.DictReader(file)])
    return load_directory(image_directory).contiguous().numpy(), labels


def test_every_layout_equals_the_directory(run_cli, image_directory, label_table, arrays, tmp_path):
    x, y = arrays
    expected = run_cli("evaluate", image_directory, "--labels", label_table, *ONE_STEP).rows
    expected = [row | {"file": str(index)} for index, row in enumerate(expected)]
    for save, contents, options in [
        (np.savez, {"images": x, "labels": y}, []),
        (np.savez_compressed, {"x": x.transpose(0, 2, 3, 1), "y": y[:, None]}, []),
        (np.savez, {"arr_0": x / 255, "arr_1": np.eye(12)[y]}, []),
        (np.savez, {"data": np.asfortranarray(x.astype(">f4")), "targets": y.astype(float)}, []),
        (np.savez, {"x_train": x[:2], "y_train": y[:2], "x_test": x, "y_test": y}, []),
        (np.savez, {"x_test": x[:2], "val_images": x, "val_labels": y}, ["--split", "val"]),
    ]:
        save(tmp_path / "data.npz", **contents)
        options = [*options, *ONE_STEP, "--overwrite", "--batch-size", "8"]
        assert run_cli("evaluate", tmp_path / "data.npz", *options).rows == expected


def test_gray_arrays_suit_gray_and_color_models(run_cli, arrays, tmp_path):
    np.savez(tmp_path / "gray.npz", images=arrays[0][:, 0])
    for factory, channel_count in ("create_gray", 1), ("create_linear", 3):
        options = ["--model", get_model_spec(factory), "--save-images", *ONE_STEP]
        run = run_cli("evaluate", tmp_path / "gray.npz", *options, out=factory, eps="0")
        expected = (arrays[0][7, :1] / np.float32(255)).repeat(channel_count, 0)
        np.testing.assert_array_equal(np.load(run.out / "images/7.npy"), expected)


def test_bad_archives_name_the_cause(run_cli, arrays, tmp_path):
    x, y = arrays
    for contents, message in [
        ({"x": x / 128 - 1, "y": y}, "before normalization"),
        ({"x": np.where(x == 0, np.nan, x), "y": y}, "nan"),
        ({"x": x.reshape(len(x), -1), "y": y}, "[N, C, H, W]"),
        ({"x": x, "y": y[1:]}, "shape (20,)"),
        ({"x": x, "y": y * 0 + 12}, "1-based"),
        ({"x": x, "truth": y}, "--no-labels"),
        ({"x_train": x, "x_val": x}, "--split with one of ['train', 'val']"),
        ({"pictures": x}, "'images' and 'labels'"),
    ]:
        np.savez(tmp_path / "data.npz", **contents)
        run = run_cli("attack", tmp_path / "data.npz")
        assert run.status == 2 and message in run.text
    (tmp_path / "data.npz").write_bytes((tmp_path / "data.npz").read_bytes()[:999])
    assert "not a valid .npz" in run_cli("attack", tmp_path / "data.npz").text


def evaluate_archive(run_cli, path, *options, **contents):
    np.savez(path, **contents)
    return run_cli("evaluate", path, *ONE_STEP, "--overwrite", *options)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("image_key", "label_key", "other_key"),
    [
        ("images", "labels", "targets"),
        ("images", "labels", "target_labels"),
        ("images", "labels", "y"),
        ("images", "labels", "data"),
        ("images", "labels", "arr_0"),
        ("test_images", "labels_test", "y_test"),
        ("x", "y_true", "y_pred"),
    ],
)
def test_images_and_labels_outrank_their_synonyms(
    run_cli, arrays, tmp_path, order, image_key, label_key, other_key
):
    x, y = arrays
    other = 255 - x if other_key in ("data", "arr_0") else (y + 1) % 12
    contents = dict([(image_key, x), (label_key, y), (other_key, other)][::order])
    assert evaluate_archive(run_cli, tmp_path / "data.npz", **contents).results["correct"] == 19


@pytest.mark.parametrize(
    "keys", [("x", "data"), ("y", "targets"), ("targets", "true_labels"), ("labels", "Labels")]
)
def test_ambiguous_keys_are_both_named(run_cli, arrays, tmp_path, keys):
    x, y = arrays
    is_image_key = "x" in keys
    contents = dict.fromkeys(keys, x if is_image_key else y)
    contents |= {"labels": y} if is_image_key else {"images": x}
    run = evaluate_archive(run_cli, tmp_path / "data.npz", **contents)
    assert run.status == 2 and str(list(keys)) in run.text
    run = evaluate_archive(run_cli, tmp_path / "data.npz", "--no-labels", **contents)
    assert run.status == (2 if is_image_key else 0)


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"),
    [(1, 2e-7, "f4"), (1, -1e-6, "f8"), (1, 9e-4, "f2"), (255, 0.2, "f4"), (255, -0.1, "f8")],
)
def test_rounding_error_and_fractional_levels_are_read(
    run_cli, arrays, tmp_path, scale, offset, dtype
):
    images = (arrays[0] / 255 * scale + offset).astype(dtype)
    assert images.min() < 0 or images.max() > scale
    options = "--save-images", "--eps", "0"
    run = evaluate_archive(run_cli, tmp_path / "data.npz", *options, images=images)
    assert run.status == 0
    saved = np.stack([np.load(run.out / row["adversarial_file"]) for row in run.rows])
    np.testing.assert_allclose(saved, (images / scale).clip(0, 1), atol=1e-7)


@pytest.mark.parametrize("scale", [1.05, 4.4, 300])
def test_other_ranges_are_refused(run_cli, arrays, tmp_path, scale):
    run = evaluate_archive(run_cli, tmp_path / "data.npz", images=arrays[0] / 255 * scale)
    assert run.status == 2 and f"ranges from 0 to {scale:g}" in run.text


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("member", ["images.npy", "labels.npy"])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_corrupt_member_names_the_file(run_cli, arrays, tmp_path, save, member, dtype):
    path = tmp_path / "data.npz"
    save(path, images=np.tile(arrays[0].astype(dtype), (1, 1, 4, 4)), labels=arrays[1])
    with zipfile.ZipFile(path) as archive:
        info = archive.getinfo(member)
    data = bytearray(path.read_bytes())
    data[info.header_offset + info.compress_size] ^= 1
    path.write_bytes(data)
    run = run_cli("attack", path)
    assert run.status == 2 and f"{path} is not a valid .npz" in run.text
    assert "Traceback" not in run.text and not run.out.exists()


def test_pickled_labels_name_the_file(run_cli, arrays, tmp_path):
    contents = {"images": arrays[0], "labels": arrays[1].astype(object)}
    run = evaluate_archive(run_cli, tmp_path / "data.npz", **contents)
    assert run.status == 2 and "data.npz is not a valid .npz file of plain arrays" in run.text
