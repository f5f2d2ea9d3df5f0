"""Each image's label: from a table, class directories or an array, or none."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np

from .archive import ArchiveDataset
from .classes import UNKNOWN_ORDER, ClassIndex, ClassOrder, parse_integer
from .dataset import describe_excluded
from .discovery import abbreviate_list, is_image_name
from .file_index import FileIndex
from .table import read_label_rows

UNLABELED = -1


@dataclass
class Labels:
    source: str  # "table", "folders", "array" or "predictions"
    indices: np.ndarray  # the dataset indices of the images to evaluate, ascending
    values: np.ndarray | None  # aligned with `indices`; None to use the clean predictions
    notes: list[str] = field(default_factory=list)


def use_predictions(names: Sequence[str], notes: Sequence[str] = ()) -> Labels:
    return Labels("predictions", np.arange(len(names)), None, list(notes))


def read_table_labels(path: Path, names: Sequence[str], classes: ClassIndex) -> Labels:
    """Select the images that have a row in the table."""
    files, resolve_class = FileIndex(names), lru_cache(maxsize=2**16)(classes.resolve_class)
    rows = read_label_rows(
        path,
        is_file=lambda text: (
            is_image_name(text.lstrip("./\\")) or bool(files.find_candidates(text))
        ),
        is_label=lambda text: parse_integer(text) is not None or text in classes.names,
    )
    values = np.full(len(names), UNLABELED)
    missing_files = []
    for line, file, text in rows:
        try:
            index = files.find_image(file)
            if index is None:
                missing_files.append(file)
                continue
            label = resolve_class(text)
            if values[index] not in (UNLABELED, label):
                raise ValueError(f"{file} has two different labels")
            values[index] = label
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    if (values == UNLABELED).all():
        raise ValueError(
            f"no row of {path} names one of the images: it lists "
            f"{abbreviate_list(missing_files) or 'nothing'}, and the images are "
            f"{abbreviate_list(names)}"
        )
    labels = _select_labeled("table", values, names, f"Images with no row in {path.name}")
    labels.notes += describe_excluded(f"Rows of {path.name} with no image", missing_files)
    return labels


def read_archive_labels(archive: ArchiveDataset, classes: ClassIndex) -> Labels:
    array, image_count = archive.read_labels(), len(archive.names)
    if array is None:
        return use_predictions(archive.names)
    is_matrix = array.ndim == 2 and array.shape[1] == classes.count and array.dtype.kind in "biuf"
    if is_matrix and ((array == 1).sum(1) == 1).all() and np.count_nonzero(array) == len(array):
        array = array.argmax(1)
    if array.shape not in ((image_count,), (image_count, 1)):
        raise ValueError(
            f"the labels of {archive.description} have shape {array.shape}; expected "
            f"{image_count} class indices or names, or one-hot rows of length {classes.count}"
        )
    distinct, inverse = np.unique(array.ravel(), return_inverse=True)
    texts = (distinct.astype(int) if array.dtype == bool else distinct).astype(str).tolist()
    try:
        values = np.array([classes.resolve_class(text) for text in reversed(texts)][::-1])
    except ValueError as error:
        raise ValueError(f"{archive.path}: {error}") from None
    return Labels("array", np.arange(image_count), values[inverse])


def read_directory_labels(
    names: Sequence[str],
    classes: ClassIndex,
    order: ClassOrder = UNKNOWN_ORDER,
    has_class_file: bool = False,
) -> Labels:
    """The first directory of each path is its class. A flat directory has no labels."""
    top_level = [name for name in names if "/" not in name]
    directories = sorted({name.partition("/")[0] for name in names if "/" in name})
    if not directories:
        return use_predictions(names)
    indices = {directory: classes.find_class(directory) for directory in directories}
    unknown = [directory for directory, index in indices.items() if index is None]
    if 2 * len(top_level) >= len(names):
        if len(directories) == len(unknown) == 1:
            return use_predictions(names, [f"The directory {unknown[0]} is not used as a class."])
        raise ValueError(
            f"{len(top_level)} of {len(names)} images are outside the class directories "
            f"({abbreviate_list(top_level)}); move them, or pass --labels CSV or --no-labels"
        )
    ordered = sorted(directories, key=_create_natural_key if order.scheme == "natural" else None)
    conflicts = [each for rank, each in enumerate(ordered) if indices[each] not in (None, rank)]
    notes = []
    if not unknown:
        _validate_class_order(ordered, conflicts, classes, order, has_class_file)
    elif _can_use_sort_order(ordered, unknown, conflicts, classes, order):
        indices = _number_directories(ordered, classes)
        if len(ordered) < classes.count:
            notes = [f"The class directories are taken as the first of {classes.count} classes."]
        elif order.scheme == "unknown":
            notes = [
                "Class directories are numbered in sort order, as in torchvision's ImageFolder."
            ]
            if directories != sorted(directories, key=_create_natural_key):
                notes[0] += " timm orders these differently; --classes FILE sets the order."
    else:
        raise ValueError(
            f"the directories {abbreviate_list(unknown)} are not among the model's "
            f"{classes.count} classes; name them by class id, name or index (0 to "
            f"{classes.count - 1}), or pass --classes FILE, --labels CSV, or --no-labels if "
            "they are not classes"
        )
    values = np.array([indices.get(name.partition("/")[0], UNLABELED) for name in names])
    labels = _select_labeled("folders", values, names, "Images outside the class directories")
    labels.notes += notes
    return labels


def _can_use_sort_order(
    directories: list[str],
    unknown: list[str],
    conflicts: list[str],
    classes: ClassIndex,
    order: ClassOrder,
) -> bool:
    """`conflicts` are the directories that denote another class than their rank in sort order."""
    is_complete = len(directories) == classes.count
    if order.scheme == "unknown":  # Numbered directories such as 1..10 have two sort orders.
        return is_complete and not conflicts and not any(map(str.isdecimal, unknown))
    has_unused_logits = order.has_default_head and len(directories) < classes.count
    return (
        order.scheme in ("lexicographic", "natural")
        and (is_complete or (has_unused_logits and not classes.has_names))
        and not any(map(classes.has_name, conflicts))
    )


def _validate_class_order(
    directories: list[str],
    conflicts: list[str],
    classes: ClassIndex,
    order: ClassOrder,
    has_class_file: bool,
) -> None:
    """Raise ValueError if training may have numbered a directory differently from its index or
    ImageNet id. Either can be right, since the training directories are not recorded."""
    if order.scheme == "lexicographic":  # "10" sorts before "2", but not before "02".
        width = max((len(each) for each in directories if each.startswith("0")), default=1)
        trained = enumerate(sorted(f"{index:0{width}}" for index in range(classes.count)))
        displaced = {int(name) for rank, name in trained if int(name) != rank}
        conflicts = conflicts + [each for each in directories if parse_integer(each) in displaced]
    for directory in conflicts:
        if classes.has_name(directory):
            is_ambiguous = order.has_default_head and not has_class_file
        else:
            is_ambiguous = order.scheme in ("lexicographic", "natural")
        if is_ambiguous:
            raise ValueError(
                f"the directory {directory} denotes class {classes.find_class(directory)}, but "
                "the checkpoint's training script numbers classes by position "
                f"({abbreviate_list(directories)}); pass --classes FILE with the directory name "
                "of class 0, class 1 and so on, one on each line"
            )


def _number_directories(directories: list[str], classes: ClassIndex) -> dict[str, int | None]:
    """Return each directory's index, and name the classes after them unless they have names."""
    if not classes.has_names:
        classes.names[: len(directories)] = directories
    return {directory: index for index, directory in enumerate(directories)}


def _create_natural_key(name: str) -> list[int | str]:
    """timm's sort key: case is ignored, and digits compare as numbers."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def _select_labeled(source: str, values: np.ndarray, names: Sequence[str], subject: str) -> Labels:
    indices, excluded = np.flatnonzero(values != UNLABELED), np.flatnonzero(values == UNLABELED)
    notes = describe_excluded(subject, [names[index] for index in excluded.tolist()])
    return Labels(source, indices, values[indices], notes)
