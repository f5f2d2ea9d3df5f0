"""Images and labels in an .npz file. Images are streamed, so memory is independent of the count."""

from __future__ import annotations

import hashlib
import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .dataset import Preprocess

IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "input", "inputs"}
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
POSITIONAL_KEYS = {"arr_0": "images", "arr_1": "labels"}
CHANNEL_COUNTS = (1, 3)


class ArchiveDataset:
    """An image's name is its index. The file stays open until `stack` closes."""

    def __init__(self, path: Path, split: str | None, stack: ExitStack) -> None:
        if not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is not a valid .npz file; write it with numpy.savez")
        archive = stack.enter_context(np.load(path))
        image_key, label_key = _select_keys(path, archive.files, split)
        self.path, self.description = path, f"{image_key!r} in {path}"
        self.labels = archive[label_key] if label_key else None
        self.other_keys = [key for key in archive.files if key != image_key]
        self._file = stack.enter_context(archive.zip.open(f"{image_key}.npy"))
        is_version_1 = np.lib.format.read_magic(self._file) == (1, 0)
        self._shape, is_fortran_order, self._dtype = (
            np.lib.format.read_array_header_1_0(self._file)
            if is_version_1
            else np.lib.format.read_array_header_2_0(self._file)
        )
        self._data_offset = self._file.tell()
        self._axes = self._find_axes()
        # Column-major storage interleaves the images, so it cannot be streamed.
        self._array = archive[image_key] if is_fortran_order else None
        self.names = [str(index) for index in range(self._shape[0])]
        self.notes: list[str] = []
        self._is_8_bit = self._dtype == np.uint8 or self._has_8_bit_values()

    def _find_axes(self) -> tuple[int, int, int]:
        """Return the permutation from a stored image, with at least three axes, to [C, H, W]."""
        shape = self._shape
        if self._dtype.kind in "uif" and 0 not in shape:
            is_channels_first = len(shape) == 4 and shape[1] in CHANNEL_COUNTS
            is_channels_last = len(shape) == 3 or (len(shape) == 4 and shape[3] in CHANNEL_COUNTS)
            if is_channels_first != is_channels_last:
                return (0, 1, 2) if is_channels_first else (2, 0, 1)
        raise ValueError(
            f"{self.description} has dtype {self._dtype} and shape {shape}; expected numbers of "
            "shape [N, H, W], [N, C, H, W] or [N, H, W, C], with N > 0 and one axis C of 1 or 3"
        )

    def _has_8_bit_values(self) -> bool:
        """Distinguish whole numbers in 0..255 from floats in 0..1, and reject any other range."""
        low, high, is_whole = math.inf, -math.inf, True
        for array in self._read_arrays(range(len(self.names))):
            low, high = np.minimum(low, array.min()), np.maximum(high, array.max())
            is_whole = is_whole and bool((array == array.round()).all())
        if low >= 0 and high <= 1:
            return False
        if low >= 0 and high <= 255 and is_whole:
            return True
        raise ValueError(
            f"{self.description} ranges from {low:g} to {high:g}; store whole numbers in 0..255 "
            "or floats in 0..1, before normalisation, and pass --mean and --std"
        )

    def _read_arrays(self, indices: Iterable[int]) -> Iterator[np.ndarray]:
        byte_count = math.prod(self._shape[1:]) * self._dtype.itemsize
        for index in indices:
            if self._array is not None:
                yield self._array[index]
            else:
                self._file.seek(self._data_offset + int(index) * byte_count)
                data = self._file.read(byte_count)
                yield np.frombuffer(data, self._dtype).reshape(self._shape[1:])

    def _read_images(self, indices: Iterable[int]) -> Iterator[np.ndarray]:
        """Read sequentially: a compressed member can seek backwards only by starting again."""
        for stored in self._read_arrays(indices):
            array = np.atleast_3d(stored).transpose(self._axes)
            yield array.astype(np.uint8 if self._is_8_bit else np.float32, order="C")

    def load_images(self, indices: Iterable[int], preprocess: Preprocess) -> list[Tensor | str]:
        return [preprocess(torch.from_numpy(array)) for array in self._read_images(indices)]

    def compute_checksums(self, indices: Iterable[int]) -> list[bytes]:
        return [hashlib.sha256(array.data).digest() for array in self._read_images(indices)]

    def count_max_pixels(self) -> int:
        return math.prod(self._shape[1:][axis] for axis in self._axes[1:])


def _select_keys(path: Path, keys: list[str], split: str | None) -> tuple[str, str | None]:
    """Return the image and label keys. `x_test` and `test_images` have the split `test`."""

    def group_by_split(role_words: set[str]) -> dict[str, str]:
        by_split = {}
        for key in keys:
            words = re.split(r"[_\W]+", POSITIONAL_KEYS.get(key, key).lower())
            if role_words.intersection(words):
                by_split["_".join(word for word in words if word not in role_words)] = key
        return by_split

    image_keys, label_keys = group_by_split(IMAGE_WORDS), group_by_split(LABEL_WORDS)
    if split is None:
        split = (
            next(iter(image_keys)) if len(image_keys) == 1 else "" if "" in image_keys else "test"
        )
    if split.lower() not in image_keys:
        remedy = (
            f"pass --split with one of {sorted(image_keys)}"
            if image_keys
            else "name the arrays 'images' and 'labels'"
        )
        raise ValueError(f"cannot select the images among the arrays {keys} in {path}; {remedy}")
    return image_keys[split.lower()], label_keys.get(split.lower())
