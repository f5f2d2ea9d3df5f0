"""Images and labels in an .npz file. Images are streamed, so memory is independent of the count."""

import hashlib
import math
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch

from .images import Transform
from .rasters import is_in_range

ROLE_WORDS = {
    "images": {"x", "image", "images", "img", "imgs", "data", "input", "inputs"},
    "labels": {"y", "label", "labels", "target", "targets"},
}
POSITIONAL_KEYS = {"arr_0": "x", "arr_1": "y"}
CHANNEL_COUNTS = (1, 3)
# Fractional values that all lie below this are more likely standardized than dark 0..255 levels.
MIN_FRACTIONAL_PEAK = 32


class ArchiveDataset:
    """An image's name is its index. The file stays open until `stack` closes."""

    def __init__(self, path: Path, split: str | None, stack: ExitStack) -> None:
        self.path = path
        with self._report_invalid_file():
            self._zip = stack.enter_context(zipfile.ZipFile(path))
            # Seeking within a member disables zipfile's own CRC check.
            if member := self._zip.testzip():
                raise ValueError(f"bad CRC in {member}")
            self._archive = stack.enter_context(np.load(path))
        self._split = _select_split(path, self._archive.files, split)
        self._key = self._select_key("images", [self._split])
        self.description = f"{self._key!r} in {path}"
        with self._report_invalid_file():
            self._file = stack.enter_context(self._zip.open(f"{self._key}.npy"))
            is_version_1 = np.lib.format.read_magic(self._file) == (1, 0)
            self._shape, is_fortran_order, self._dtype = (
                np.lib.format.read_array_header_1_0(self._file)
                if is_version_1
                else np.lib.format.read_array_header_2_0(self._file)
            )
            self._data_offset = self._file.tell()
            # Column-major storage interleaves the images, so it cannot be streamed.
            self._array = self._archive[self._key] if is_fortran_order else None
        self._axes = self._find_axes()
        self.names = [str(index) for index in range(self._shape[0])]
        self.notes: list[str] = []
        self._white_level, self._is_8_bit = self._find_scale()

    def enable_random_access(self, stack: ExitStack) -> None:
        """Copy the images to a temporary file, which stays open until `stack` closes."""
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._file.seek(0)
        shutil.copyfileobj(self._file, copy)
        self._file = copy

    @contextmanager
    def _report_invalid_file(self) -> Iterator[None]:
        try:
            yield
        except (
            zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, RuntimeError, ValueError
        ) as error:  # fmt: skip
            raise ValueError(
                f"{self.path} is not a valid .npz file of plain arrays ({error}); copy it again, "
                "or rewrite it with numpy.savez"
            ) from error

    def _select_key(self, role: str, splits: list[str]) -> str:
        """Return the one key for `role`, or "" if none. The word `role` outranks its synonyms."""
        groups = _group_by_split(self._archive.files, role)
        keys = [key for split in splits for key in groups.get(split, [])]
        words = {role, *self._split.split("_")}
        exact = [key for key in keys if words.issuperset(_split_words(key))]
        if len(keys := exact or keys) > 1:
            raise ValueError(
                f"the arrays {keys} in {self.path} could each be the {role}; keep one, or name "
                f"it {f'{self._split}_{role}'.lstrip('_')!r}"
            )
        return keys[0] if keys else ""

    def read_labels(self) -> np.ndarray | None:
        """Return None if the images are the only array."""
        splits = [f"{self._split}_{word}".strip("_") for word in ("", "true", "gt")]
        if key := self._select_key("labels", splits):
            with self._report_invalid_file():
                return self._archive[key]
        if other_keys := [key for key in self._archive.files if key != self._key]:
            raise ValueError(
                f"none of the arrays {other_keys} is named as the labels of {self.description}; "
                "name the pair 'images' and 'labels', or pass --no-labels"
            )
        return None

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

    def _find_scale(self) -> tuple[int, bool]:
        """Return the value of white, 1 or 255, and whether the values are whole 8-bit levels."""
        if self._dtype == np.uint8:
            return 255, True
        low, high, is_whole = math.inf, -math.inf, True
        for array in self._read_arrays(range(len(self.names))):
            low, high = np.minimum(low, array.min()), np.maximum(high, array.max())
            is_whole = is_whole and bool((array == array.round()).all())
        if is_in_range(low, high, 1):
            return 1, False
        if is_in_range(low, high, 255) and (is_whole or high >= MIN_FRACTIONAL_PEAK):
            return 255, is_whole
        raise ValueError(
            f"{self.description} ranges from {low:g} to {high:g}; store values that span 0..1 or "
            "0..255, before normalization, and pass --mean and --std"
        )

    def _read_arrays(self, indices: Iterable[int]) -> Iterator[np.ndarray]:
        byte_count = math.prod(self._shape[1:]) * self._dtype.itemsize
        with self._report_invalid_file():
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
            array = array.astype(np.uint8 if self._is_8_bit else np.float32, order="C")
            yield array if self._is_8_bit else (array / self._white_level).clip(0, 1)

    def load_images[T](self, indices: Iterable[int], transform: Transform[T]) -> list[T | str]:
        return [transform(torch.from_numpy(array)) for array in self._read_images(indices)]

    def compute_checksums(self, indices: Iterable[int]) -> list[bytes]:
        return [hashlib.sha256(array.data).digest() for array in self._read_images(indices)]

    def read_stored_size(self, index: int) -> tuple[int, ...]:
        return tuple(self._shape[1:][axis] for axis in self._axes[1:])


def _split_words(key: str) -> list[str]:
    return re.split(r"[_\W]+", POSITIONAL_KEYS.get(key, key).lower())


def _group_by_split(keys: list[str], role: str) -> dict[str, list[str]]:
    """`x_test` and `test_images` have the role "images" and the split "test"."""
    groups = defaultdict(list)
    for key in keys:
        words = _split_words(key)
        if ROLE_WORDS[role].intersection(words):
            groups["_".join(word for word in words if word not in ROLE_WORDS[role])].append(key)
    return groups


def _select_split(path: Path, keys: list[str], split: str | None) -> str:
    splits = sorted(_group_by_split(keys, "images"))
    if split is None:
        split = splits[0] if len(splits) == 1 or "" in splits else "test"
    if split.lower() not in splits:
        remedy = f"pass --split with one of {splits}"
        raise ValueError(
            f"cannot select the images among the arrays {keys} in {path}; "
            + (remedy if splits else "name the arrays 'images' and 'labels'")
        )
    return split.lower()
