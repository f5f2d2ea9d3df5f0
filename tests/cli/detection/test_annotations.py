import pytest
from PIL import ExifTags, Image

from .conftest import IMAGE_COUNT, compute_reference_metrics


def use_string_ids(coco, directory):
    for each in coco["images"]:
        each["id"] = f"image-{each['id']:03}"
    for each in coco["annotations"]:
        each |= {
            "image_id": f"image-{each['image_id']:03}",
            "category_id": str(each["category_id"]),
        }


def use_windows_paths(coco, directory):
    for each in coco["images"]:
        each["file_name"] = f"C:\\export\\in\\{each['file_name']}"


def remove_optional_fields(coco, directory):
    for each in coco["images"]:
        del each["width"], each["height"]
    for each in coco["annotations"]:
        del each["area"], each["id"]
        if not each["iscrowd"]:
            del each["iscrowd"]


def declare_double_size(coco, directory):
    for each in coco["images"]:
        each |= {"width": 96, "height": 64}
    for each in coco["annotations"]:
        each["bbox"] = [2 * value for value in each["bbox"]]


def save_with_orientation(path, orientation, transpose=None):
    with Image.open(path) as file:
        image, exif = (
            file.transpose(transpose) if transpose is not None else file.copy(),
            Image.Exif(),
        )
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif)


def annotate_after_rotation(coco, directory):
    for path in directory.iterdir():
        save_with_orientation(path, 6, Image.Transpose.ROTATE_90)


def annotate_before_rotation(coco, directory):
    for index, path in enumerate(directory.iterdir()):
        save_with_orientation(path, 5 + index % 4)


def add_roboflow_placeholder(coco, directory):
    for each in coco["categories"]:
        each["supercategory"] = "red"
    coco["categories"].insert(0, {"id": 0, "name": "red", "supercategory": "none"})


@pytest.fixture(scope="module")
def module_cache():
    return {}


@pytest.fixture
def original_ap(run_detector, module_cache):
    """The clean AP of the unchanged `coco`, from one run for all tests."""
    if "ap" not in module_cache:
        module_cache["ap"] = run_detector(out="original", eps="0").results["clean_ap"]
    return module_cache["ap"]


@pytest.mark.parametrize(
    "rewrite",
    [
        *(use_string_ids, use_windows_paths, remove_optional_fields, declare_double_size),
        *(annotate_after_rotation, annotate_before_rotation, add_roboflow_placeholder),
    ],
)
def test_equivalent_files_give_the_same_ap(run_detector, coco, tmp_path, original_ap, rewrite):
    rewrite(coco, tmp_path / "in")
    run = run_detector(eps="0")
    assert run.status == 0 and run.results["clean_ap"] == pytest.approx(original_ap)
    paths = run.out / "ground-truth.json", run.out / "detections-clean.json"
    assert compute_reference_metrics(*paths)[0] == pytest.approx(original_ap)


@pytest.mark.parametrize(
    ("first_orientation", "is_oriented", "expected"),
    [(6, False, "without theirs: 3."), (6, True, ""), (1, True, "remove the tag): 3.")],
)
def test_flips_follow_the_other_images(
    run_detector, coco, tmp_path, original_ap, first_orientation, is_oriented, expected
):
    transposes = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 6: "ROTATE_90"}
    for entry, orientation in zip(coco["images"], [first_orientation, 2, 3, 4], strict=False):
        name = transposes.get(orientation) if is_oriented else None
        path = tmp_path / "in" / entry["file_name"]
        save_with_orientation(path, orientation, name and Image.Transpose[name])
    run = run_detector(eps="0")
    assert run.results["clean_ap"] == original_ap > 0
    assert expected in run.text and ("EXIF" in run.text) == bool(expected)


def test_images_on_one_side_only_are_left_out_and_counted(run_detector, coco):
    coco["images"][2]["file_name"] = "absent.png"
    del coco["images"][3]
    run = run_detector(eps="0")
    assert (run.status, run.results["samples"]) == (0, IMAGE_COUNT - 2)
    counts = [note.partition("left out: ")[2] for note in run.results["notes"]]
    assert counts == ["1 (absent.png).", "2 (photo02.png, photo03.png).", "1 (79)."]


def test_an_image_of_another_aspect_ratio_is_skipped(run_detector, coco):
    coco["images"][-1] |= {"width": 32, "height": 48}
    run = run_detector(eps="0")
    (skipped,) = run.results["skipped"]
    assert run.status == 3 and "declare 32x48" in skipped["reason"]


def test_a_box_outside_its_image_is_a_missed_object(run_detector, coco):
    coco["annotations"][-1]["bbox"] = [60, 0, 8, 8]
    run = run_detector()
    assert run.results["objects"] == 3 * IMAGE_COUNT - 4
    assert "extend beyond their image: 1" in run.text


@pytest.mark.parametrize(
    ("section", "changes", "expected"),
    [
        ("annotations", {"bbox": [1, 2, -3, 4]}, "annotations[0].bbox[2]"),
        ("annotations", {"bbox": []}, "annotations[0].bbox"),
        ("annotations", {"bbox": [0.1, 0.1, 0.5, 0.5]}, "fractions"),
        ("annotations", {"category_id": 4}, "category_id 4"),
        ("annotations", {"iscrowd": True}, "has no object"),
        ("images", {"id": 1}, "entries for the image id 1"),
        ("images", {"file_name": "photo01.png"}, "entries for the image file"),
        ("images", {"file_name": "absent.png"}, "names none of the images"),
        ("categories", {"id": 3}, "entries for the category id 3"),
    ],
)
def test_invalid_annotations(run_detector, coco, section, changes, expected):
    for each in coco[section]:
        each |= changes
    run = run_detector()
    assert run.status == 2 and expected in run.text
