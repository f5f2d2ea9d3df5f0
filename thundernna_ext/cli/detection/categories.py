"""Maps the categories of an annotation file to a detector's classes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..inputs.classes import ClassIndex, parse_integer
from ..inputs.discovery import abbreviate_list
from .annotations import Category


class CategoryMap(NamedTuple):
    classes: dict[int, int]  # By index in the file's categories. Others have no class.
    description: str
    notes: Sequence[str] = ()


def map_by_name(
    categories: Sequence[Category], used: Collection[int], classes: ClassIndex
) -> CategoryMap:
    """`used` has the indices of the categories with objects, which take precedence."""
    category_by_class: dict[int, int] = {}
    for index in sorted(range(len(categories)), key=lambda index: index not in used):
        name = categories[index].name
        try:
            # `find_class` alone would read a numeric name as a class index.
            class_index = classes.find_class(name) if classes.has_name(name) else None
            if class_index in category_by_class:
                raise ValueError(f"{name!r} names a class that another category has")
        except ValueError as error:
            if index in used:
                raise ValueError(
                    f"the category {str(error).partition(';')[0]}; give each a distinct name in "
                    "the annotations and in --classes FILE"
                ) from None
        else:
            if class_index is not None:
                category_by_class[class_index] = index
    unknown = [categories[i].name for i in sorted(used) if i not in category_by_class.values()]
    remedy = "--classes FILE renames the model's classes"
    if len(unknown) == len(used):
        raise ValueError(
            f"none of the categories ({abbreviate_list(unknown)}) is a class of the model "
            f"({abbreviate_list(classes.names)}); {remedy}"
        )
    note = f"The model has no class for these categories, whose AP is 0: {', '.join(unknown)}."
    mapping = {index: class_index for class_index, index in category_by_class.items()}
    return CategoryMap(mapping, "by name", [f"{note} {remedy}."] if unknown else [])


def map_by_id(
    categories: Sequence[Category],
    used: Collection[int],
    class_count: int | None,
    has_background: bool,
) -> CategoryMap:
    """For a model without class names. A numbering must account for its `class_count` exactly."""
    indices = [i for i in range(len(categories)) if i in used or not _is_placeholder(categories, i)]
    ids = {i: n for i in indices if (n := parse_integer(str(categories[i].id))) is not None}
    order, first = "the file", int(has_background)
    if len(ids) == len(indices):
        indices, order = sorted(ids, key=ids.__getitem__), "their ids"
        values = sorted(set(ids.values()))
        fits_count = values[-1] + 1 == class_count and values[0] >= first
        if len(values) == len(ids) and (
            fits_count or (class_count is None and values == list(range(len(ids))))
        ):
            return CategoryMap(ids, "by id: the class index is the category id")
    if first + len(indices) == class_count:
        classes = {index: rank for rank, index in enumerate(indices, first)}
        return CategoryMap(classes, f"in the order of {order}, from class {first}")
    count = f"{class_count} unnamed classes" if class_count else "no class names or class count"
    listed = abbreviate_list([f"{categories[i].id} {categories[i].name}" for i in indices])
    raise ValueError(
        f"cannot tell which class each of the {len(indices)} categories ({listed}) is: the model "
        f"has {count}{', of which the first is the background' * has_background}. Pass --classes "
        "FILE with the name of class 0, class 1 and so on, one on each line"
    )


def _is_placeholder(categories: Sequence[Category], index: int) -> bool:
    """Roboflow lists the common supercategory as category 0, and VOC exports the background."""
    category = categories[index]
    others = [each for each in categories if each is not category]
    is_parent = all(each.supercategory == category.name for each in others)
    is_background = category.name.strip("_").lower() == "background"
    return str(category.id) == "0" and bool(others) and (is_parent or is_background)
