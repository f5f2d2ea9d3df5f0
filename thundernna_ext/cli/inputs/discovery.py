"""Lists the image files below a directory and names their adversarial copies."""

import os
import posixpath
import unicodedata
from collections import Counter, deque
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from ..storage.layout import PERTURBATION_FILES, is_saved_file, is_saved_image_directory

# Formats that Pillow may lack a decoder for are listed too, so that they are reported as skipped.
IMAGE_SUFFIXES = (
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl",
    ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
)  # fmt: skip
ARRAY_SUFFIX = ".npy"


def find_images(root: Path) -> tuple[list[str], list[str]]:
    """Return the sorted relative paths of the images, and the links that duplicate one of them.

    Array files, as --save-images writes, are listed only when there is no image file.
    """
    for suffixes in (IMAGE_SUFFIXES, (ARRAY_SUFFIX,)):
        names, duplicate_links = _walk(root, suffixes)
        if names:
            names.sort()
            return names, duplicate_links
    raise ValueError(f"there are no images (JPEG, PNG, WebP, TIFF, BMP...) in {root}")


def _walk(root: Path, suffixes: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Links are followed last, so a file is listed under its real path if that is below `root`."""
    names: list[str] = []
    file_links: list[str] = []
    duplicate_links = []
    visited: set[Path] = set()
    pending = deque([""])
    while pending:
        prefix = pending.popleft()
        real_path = (root / prefix).resolve()
        if real_path in visited or real_path in root.resolve().parents:
            duplicate_links.append(prefix)
            continue
        visited.add(real_path)
        directory_links = []
        with os.scandir(root / prefix) as entries:
            for entry in entries:
                name = prefix + entry.name
                if not os.path.isdir(entry) if entry.is_symlink() else not entry.is_dir():
                    if is_image_name(entry.name, suffixes) and not _is_output(entry):
                        (file_links if entry.is_symlink() else names).append(name)
                elif _is_excluded_directory(Path(entry)):
                    continue
                elif entry.is_symlink():
                    directory_links.append(name + "/")
                else:
                    pending.appendleft(name + "/")
        pending.extend(sorted(directory_links))
    link_targets: set[str] = set()
    for name in sorted(file_links):
        target = Path(os.path.realpath(root / name))
        is_listed = target.parent in visited and is_image_name(target.name, suffixes)
        if (is_listed and target.exists()) or str(target) in link_targets:
            duplicate_links.append(name)
        else:
            names.append(name)
            link_targets.add(str(target))
    return names, sorted(duplicate_links)


def _is_output(entry: os.DirEntry[str]) -> bool:
    return entry.name in PERTURBATION_FILES and is_saved_file(Path(entry))


def _is_excluded_directory(path: Path) -> bool:
    return path.name.startswith(".") or path.name == "__MACOSX" or is_saved_image_directory(path)


def is_image_name(name: str, suffixes: tuple[str, ...] = (*IMAGE_SUFFIXES, ARRAY_SUFFIX)) -> bool:
    return not name.startswith(".") and name.lower().endswith(suffixes)


def normalize_name(name: str) -> str:
    """Map the spellings that a file system or a reader treats as equal to one string."""
    return unicodedata.normalize("NFKC", name).casefold()


def create_output_names(names: Sequence[str], suffix: str) -> list[str]:
    """Give each name a distinct output name: `x.png`, or `x.jpg.png` if there is another `x`."""
    outputs = [posixpath.splitext(name)[0] + suffix for name in names]
    use_counts = Counter(map(normalize_name, outputs))
    taken = {key for key, use_count in use_counts.items() if use_count == 1}
    for index, name in enumerate(names):
        if use_counts[normalize_name(outputs[index])] > 1:
            candidates = (f"{name}{'~' * length}{suffix}" for length in count())
            outputs[index] = next(each for each in candidates if normalize_name(each) not in taken)
            taken.add(normalize_name(outputs[index]))
    return outputs


def abbreviate_list(items: Sequence[str]) -> str:
    return ", ".join(items[:3]) + (", ..." if len(items) > 3 else "")
