"""Images and labels in an .npz file."""

import csv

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


def test_grey_arrays_suit_grey_and_colour_models(run_cli, arrays, tmp_path):
    np.savez(tmp_path / "grey.npz", images=arrays[0][:, 0])
    for factory, channel_count in ("create_grey", 1), ("create_linear", 3):
        options = ["--model", get_model_spec(factory), "--save-images", *ONE_STEP]
        run = run_cli("evaluate", tmp_path / "grey.npz", *options, out=factory, eps="0")
        expected = (arrays[0][7, :1] / np.float32(255)).repeat(channel_count, 0)
        np.testing.assert_array_equal(np.load(run.out / "images/7.npy"), expected)


def test_bad_archives_name_the_cause(run_cli, arrays, tmp_path):
    x, y = arrays
    for contents, message in [
        ({"x": x / 128 - 1, "y": y}, "before normalisation"),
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
