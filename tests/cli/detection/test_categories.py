import pytest

from thundernna_ext.cli.detection.annotations import Category
from thundernna_ext.cli.detection.categories import map_by_id, map_by_name
from thundernna_ext.cli.inputs.classes import ClassIndex

COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def create_categories(ids):
    return [Category(id=each, name=f"c{each}", supercategory="c0") for each in ids]


@pytest.mark.parametrize(
    ("ids", "class_count", "has_background", "expected"),
    [
        (COCO_IDS, 91, False, COCO_IDS),
        (COCO_IDS, 91, True, COCO_IDS),
        (COCO_IDS, 80, False, range(80)),
        (COCO_IDS, 81, True, range(1, 81)),
        ([2, 3, 1], 3, False, [1, 2, 0]),
        (["10", "9"], 2, False, [1, 0]),
        (["b", "a"], 2, False, [0, 1]),
        ([0, 1], 3, True, [1, 2]),
        ([0, 1], None, False, [0, 1]),
        ([1, 2], None, False, None),
        ([1, 3], 80, False, None),
        ([0, 1], 2, True, None),
        (COCO_IDS, 81, False, None),
    ],
)
def test_mapping_without_names(ids, class_count, has_background, expected):
    arguments = create_categories(ids), range(len(ids)), class_count, has_background
    if expected is None:
        with pytest.raises(ValueError, match="--classes FILE"):
            map_by_id(*arguments)
    else:
        assert map_by_id(*arguments).classes == dict(enumerate(expected))


@pytest.mark.parametrize(("class_count", "expected"), [(2, {1: 0, 2: 1}), (3, {1: 1, 2: 2})])
def test_a_placeholder_has_no_class(class_count, expected):
    assert map_by_id(create_categories([0, 1, 2]), [1], class_count, False).classes == expected


def test_mapping_by_name():
    classes = ClassIndex(4, ["N/A", "traffic light", "N/A", "car"])
    names = ["car", "Car", "Traffic_Light", "N/A", "forklift"]
    categories = [Category(id=index, name=name) for index, name in enumerate(names)]
    mapping = map_by_name(categories, [1, 2, 4], classes)
    assert mapping.classes == {1: 3, 2: 1} and "AP is 0: forklift" in mapping.notes[0]
    for used, expected in ([0, 1], "distinct name"), ([3], "distinct name"), ([4], "none of"):
        with pytest.raises(ValueError, match=expected):
            map_by_name(categories, used, classes)


@pytest.mark.parametrize(
    ("factory", "lines", "names", "expected"),
    [
        ("create_cell_detector", "5\n10\n20", ["5", "10", "2"], [0, 1, None]),
        ("create_list_detector", "name\nnothing\n5\n10\n20", ["5", "10", "4"], [1, 2, None]),
    ],
)
def test_a_numeric_name_is_no_class_index(
    run_detector, coco, tmp_path, factory, lines, names, expected
):
    del coco["images"][3:]
    for category, name in zip(coco["categories"], names, strict=True):
        category["name"] = name
    (tmp_path / "classes.txt").write_text(lines)
    run = run_detector("--classes", tmp_path / "classes.txt", factory=factory, eps="0")
    assert [each["class"] for each in run.results["categories"]] == expected
