"""Finds the image that a label table refers to, by path, file name or stem."""

import posixpath
from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import numpy as np

from .discovery import abbreviate_list, is_image_name, normalize_name


class _HashIndex:
    """Maps keys to indices of `names` in 12 bytes for each key, a tenth of what a dict needs."""

    def __init__(self, names: Sequence[str], get_keys: Callable[[str], Collection[str]]) -> None:
        self._names, self._get_keys = names, get_keys
        hashes, indices = array("q"), array("i")
        for index, name in enumerate(names):
            for key in get_keys(name):
                hashes.append(hash(key))
                indices.append(index)
        order = np.argsort(hashes, kind="stable")
        # One lookup is several times faster on a memoryview than through NumPy.
        self._hashes, self._indices = (np.asarray(each)[order].data for each in (hashes, indices))

    def find_indices(self, key: str) -> list[int]:
        matches, position = [], bisect_left(self._hashes, hash(key))
        while position < len(self._hashes) and self._hashes[position] == hash(key):
            if key in self._get_keys(self._names[self._indices[position]]):
                matches.append(self._indices[position])
            position += 1
        return matches


class FileIndex:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._by_path = _HashIndex(names, lambda name: (normalize_name(name),))

    @cached_property
    def _by_abbreviation(self) -> _HashIndex:
        return _HashIndex(self._names, _list_abbreviations)

    def find_image(self, text: str) -> int | None:
        """Return the index of the image, if any. Raise ValueError if `text` is ambiguous."""
        matches = self.find_candidates(text)
        if len(matches) > 1:
            names = [self._names[index] for index in matches]
            if text not in names:
                raise ValueError(f"{text!r} could be {abbreviate_list(names)}; give the full path")
            return matches[names.index(text)]
        return matches[0] if matches else None

    def find_candidates(self, text: str) -> list[int]:
        parts = normalize_name(text).replace("\\", "/").split("/")
        parts = [part for part in parts if part not in ("", ".")]
        # The table's paths may start above the image directory.
        for start in range(len(parts)):
            if matches := self._by_path.find_indices("/".join(parts[start:])):
                return matches
        path = "/".join(parts)
        matches = self._by_abbreviation.find_indices(path)
        if not matches and parts and is_image_name(parts[-1]):  # converted, say from JPEG to PNG
            matches = self._by_abbreviation.find_indices(posixpath.splitext(path)[0])
        return matches


def _list_abbreviations(name: str) -> set[str]:
    path = normalize_name(name)
    path_without_suffix = path.rpartition(".")[0] or path
    return {path.rpartition("/")[2], path_without_suffix.rpartition("/")[2], path_without_suffix}
