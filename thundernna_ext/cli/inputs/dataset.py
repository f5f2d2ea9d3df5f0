"""Image sources: a directory, or an `ArchiveDataset` with the same methods."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import batched, chain
from pathlib import Path

from . import images
from .archive import ArchiveDataset
from .discovery import abbreviate_list, find_images, is_image_name
from .images import Transform


@dataclass
class DirectoryDataset:
    path: Path
    names: list[str]
    executor: Executor
    bit_depth: int | None = None
    notes: list[str] = field(default_factory=list)

    def load_images[T](self, indices: Iterable[int], transform: Transform[T]) -> list[T | str]:
        """Return each transformed image, or the reason why it cannot be read."""

        def load_image(index: int) -> T | str:
            try:
                return transform(images.read_image(self.path / self.names[index], self.bit_depth))
            except images.UnreadableImageError as error:
                return str(error)

        return list(self.executor.map(load_image, indices))

    def compute_checksums(self, indices: Iterable[int]) -> list[bytes]:
        def hash_files(chunk: Iterable[int]) -> list[bytes]:
            return [_hash_file(self.path / self.names[index]) for index in chunk]

        return list(chain.from_iterable(self.executor.map(hash_files, batched(indices, 64))))

    def read_stored_size(self, index: int) -> tuple[int, ...]:
        return images.read_stored_size(self.path / self.names[index])


Dataset = DirectoryDataset | ArchiveDataset


def has_uniform_size(dataset: Dataset, indices: Iterable[int], size: tuple[int, int]) -> bool:
    """Whether every readable image among `indices` has `size`, as (height, width)."""
    for index in indices:
        # The header suffices if it matches and EXIF rotation cannot change the size.
        if not dataset.read_stored_size(index) == size == size[::-1]:
            (actual,) = dataset.load_images([index], images.get_size)
            if actual != size and not isinstance(actual, str):
                return False
    return True


def open_directory(path: Path, executor: Executor, bit_depth: int | None) -> DirectoryDataset:
    """`path` may also be a single image."""
    if path.is_file():
        if not is_image_name(path.name):
            raise ValueError(f"{path} is not an image; pass a directory of images or an .npz file")
        return DirectoryDataset(path.parent, [path.name], executor, bit_depth)
    if not path.is_dir():
        raise ValueError(f"there is no directory or file {path}")
    names, duplicate_links = find_images(path)
    notes = describe_excluded("Links to images that are already counted", duplicate_links)
    return DirectoryDataset(path, names, executor, bit_depth, notes)


def describe_excluded(subject: str, names: Sequence[str]) -> list[str]:
    """Return a note on the items that are in none of the figures, if there are any."""
    note = f"{subject}, and so left out: {len(names)} ({abbreviate_list(names)})."
    return [note] if names else []


def _hash_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:  # `load_images` reports it
        return bytes(32)
