import csv
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thundernna_ext.cli.inputs.classes import ClassIndex, ClassOrder, read_class_file
from thundernna_ext.cli.inputs.labels import read_directory_labels, read_table_labels
from thundernna_ext.cli.inputs.model_sources import get_imagenet_classes

from .conftest import predict_class, save_noise

NAMES = ["a.jpg", "sub/café b.png"]
CLEAN_TABLE = "file,label\na.jpg,0\nsub/café b.png,207\n"
IMAGENET = ClassIndex(1000, *get_imagenet_classes("imagenet-1k"))


def write_file(directory, text):
    (directory / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory / "t.csv"


def read_labels(directory, text, names=NAMES):
    labels = read_table_labels(write_file(directory, text), names, IMAGENET)
    return dict(zip((names[i] for i in labels.indices), labels.values, strict=True)), labels.notes


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_TABLE,
        *(CLEAN_TABLE.encode(encoding) for encoding in ("cp1252", "utf-16", "utf-32")),
        ("\ufeff" + CLEAN_TABLE).encode("utf-16-be"),
        "\ufeffMy photos;\r\n;\r\nFile;LABEL\r\na.jpg;0\r\n\r\nsub/café b.png;207\r\n;\r\n",
        "file\tlabel\ra.jpg\t0\rsub/café b.png\t207",
        'sep=,\n"File Name", "Class"\n"a.jpg", "0"\n"sub/café b.png", "207.0"\n',
        ",target,label,image_id\n0,5,0,a\n1,5,207,café b\n",
        "a.jpg,0\nsub/café b.png,207\n",
        "a.jpg,0.0e+00\nsub/café\u00a0b.png,2.07E+02\n",
        "a.jpg,0.000000\nsub/café b.png,207.000000\n",
        "a.jpg,0.000\nsub/café b.png,207.000\n",
        "photo;answer\na.jpg;0\nsub/café b.png;207,0\n",
        "id_code,diagnosis\na,0\ncafé b,207\n",
        "diagnosis,id_code\n0,a\n207,café b\n",
        ",id_code,diagnosis\n0,a,0\n1,café b,207\n",
        "id_code,fold,label\na,3,0\ncafé b,4,207\n",
        "id_code,diagnosis,comment\na,0,blurred\ncafé b,207,\n",
        "a,0\ncafé b,207\n",
        'a.jpg 0\n"sub/café b.png" 207\n',
        "file,label\n./A.JPG,n01440764\nC:\\data\\sub\\cafe\u0301 b.png,Golden_Retriever\n",
        "file,label\na.png,Tinca tinca\nfile,label\ncafé b.png,207\ncafé b.png,207\n",
    ],
)
def test_variants_equal_the_clean_table(tmp_path, text):
    assert read_labels(tmp_path, text) == ({"a.jpg": 0, "sub/café b.png": 207}, [])


@settings(max_examples=25)
@given(
    st.sets(
        st.from_regex(r'[a-zéü][a-zñ€ ,;"|]{0,6}\.png', fullmatch=True), min_size=1, max_size=4
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_written_table_reads_back(tmp_path_factory, files, delimiter, quoting, encoding):
    names, path = sorted(files), tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([("file", "label"), *((name, i) for i, name in enumerate(names))])
    assert read_table_labels(path, names, IMAGENET).values.tolist() == list(range(len(names)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.jpg,1000", "line 2: .*1-based"),
        ("file,label\n\na.jpg,-1", "line 3: .*'-1'"),
        ("file,label\na.jpg,2.5", "'2.5'"),
        ("file,label\na.jpg,1.000", "1 or 1000"),
        ("file,label\na.jpg", "label ''"),
        ("file,label\na.jpg,crane", r"\[134, 517\]"),
        ("file,label\na.jpg,maillot", r"\[638, 639\]"),
        ("file,label\na.jpg,1\na.jpg,2", "two different labels"),
        ("file,label\nother.jpg,1", "no row"),
        ("a.jpg,1,2", "headings"),
        ("", "headings"),
        ("file,label\0", "UTF-8"),
    ],
)
def test_bad_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_labels(tmp_path, text)


def test_table_never_guesses_between_two_files(tmp_path):
    with pytest.raises(ValueError, match=r"could be a/x\.jpg, b/x\.jpg"):
        read_labels(tmp_path, "file,label\nx.jpg,1", ["a/x.jpg", "b/x.jpg"])


@pytest.mark.parametrize("header", ["file,label\n", "id_code,diagnosis\n", ""])
def test_unmatched_images_and_rows_are_counted(tmp_path, header):
    labels, notes = read_labels(tmp_path, f"{header}absent,2\na,cardigan")
    assert labels == {"a.jpg": 474}
    assert "1 (sub/café b.png)" in notes[0] and "1 (absent)" in notes[1]


def test_table_takes_little_memory_for_each_row(tmp_path):
    names = [f"train/image_{index:07}.jpg" for index in range(8000)]
    path = write_file(tmp_path, "file,label\n" + "".join(f"{name},7\n" for name in names))
    read_labels(tmp_path / "..", CLEAN_TABLE.encode("cp1252"))  # imports the codecs
    tracemalloc.start()
    labels = read_table_labels(path, names, IMAGENET)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(labels.values) == len(names) and peak_bytes < 350 * len(names)


@pytest.mark.parametrize(
    "text",
    [
        "tabby cat\ncafé, bar\n7 up\n",
        "tabby cat\r\ncafé, bar\r\n7 up\r\n\r\n".encode("cp1252"),
        "tabby cat\ncafé, bar\n7 up".encode("utf-16"),
        '\ufeffname\ntabby cat\n"café, bar"\n7 up\n',
        "0,tabby cat\n1,café, bar\n2,7 up\n",
        'index;name\n2;7 up\n0;tabby cat\n1;"café, bar"\n',
        "0 tabby cat\n1 café, bar\n2 7 up\n",
        "1. tabby cat\n2. café, bar\n3. 7 up\n",
        'tabby cat\t0\n"café, bar"\t1\n7 up\t2\n',
        "{0: 'tabby cat',\n 1: 'café, bar',\n 2: '7 up'}",
        "n00000001 tabby cat\nn00000002 café, bar\nn00000003 7 up\n",
    ],
)
def test_class_file_variants_equal_the_clean_file(tmp_path, text):
    assert read_class_file(write_file(tmp_path, text), 3)[0] == ["tabby cat", "café, bar", "7 up"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1: red\n2: green", ["", "red", "green", ""]),
        ("green,3\nred,1", ["", "red", "", "green"]),
        ("0 red\n1 green", ["red", "green", "", ""]),
    ],
)
def test_indices_below_an_upper_bound_apply_as_written(tmp_path, text, expected):
    assert read_class_file(write_file(tmp_path, text), 4, is_upper_bound=True) == (expected, [])


def test_a_numeric_name_precedes_the_index_of_an_unlisted_class(tmp_path):
    classes = ClassIndex(9, *read_class_file(write_file(tmp_path, "1\n2\n3\n4"), 9, True))
    names, order = [f"{each}/a.png" for each in "1234"], ClassOrder("natural", True)
    assert read_directory_labels(names, classes, order, True).values.tolist() == [0, 1, 2, 3]
    assert classes.find_class("7") == 7 and classes.names[7] == "7"


@pytest.mark.parametrize(("width", "class_count"), [(5, 43), (2, 100), (2, 101)])
def test_zero_padded_directories_sort_as_their_indices(width, class_count):
    names = [f"{index:0{width}}/a.png" for index in range(12)]
    arguments = names, ClassIndex(class_count), ClassOrder("lexicographic")
    if class_count <= 10**width:
        assert read_directory_labels(*arguments).values.tolist() == list(range(12))
    else:  # "100" sorts before "11".
        with pytest.raises(ValueError, match="the directory 11 denotes"):
            read_directory_labels(*arguments)


def test_numbers_in_class_names_are_kept(tmp_path):
    for names in ["1 star", "2 stars"], ["0", "1"], ["20 km/h", "30 km/h"]:
        assert read_class_file(write_file(tmp_path, "\n".join(names)), 2) == (names, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,a\n2,b", "numbered lines"),
        ("", "is empty"),
        ("\ufeff \r\n", "is empty"),
        ("a\nb", "2 class names for the model's 12"),
    ],
)
def test_bad_class_file_is_an_error(run_cli, image_directory, tmp_path, text, message):
    run = run_cli("attack", image_directory, "--classes", write_file(tmp_path, text))
    assert run.status == 2 and message in run.text


def label_directories(names, classes):
    return read_directory_labels([f"{name}/x.jpg" for name in names], classes).values.tolist()


def test_class_directories():
    names = ["n01443537", "tench", "3", "10", "sea-lion"]
    assert label_directories(names, IMAGENET) == [1, 0, 3, 10, 150]
    assert label_directories(["cat", "dog"], ClassIndex(2, ["dog", "cat"])) == [1, 0]
    assert label_directories(["dog", "cat"], ClassIndex(2)) == [1, 0]
    assert label_directories(range(12), ClassIndex(12)) == list(range(12))
    assert label_directories(["1", "2"], ClassIndex(2, ["1", "2"])) == [0, 1]


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["cat", "dog"], ClassIndex(3)),
        (["tench", "holiday"], IMAGENET),
        (["cats", "dog"], ClassIndex(2, ["dog", "cat"])),
        (range(1, 11), ClassIndex(10)),
    ],
)
def test_class_directories_are_never_guessed(names, classes):
    with pytest.raises(ValueError, match="not among the model's"):
        label_directories(names, classes)


def test_recorded_order_is_applied_or_its_conflict_is_an_error():
    def read_labels(directories, classes):
        names = [f"{each}/x.jpg" for each in directories]
        order = ClassOrder("lexicographic")
        return read_directory_labels(names, classes, order, classes.has_names).values.tolist()

    assert read_labels(range(10), ClassIndex(10)) == list(range(10))
    assert read_labels(range(1, 11), ClassIndex(10)) == [0, *range(2, 10), 1]
    for count in 3, 12:
        with pytest.raises(ValueError, match="--classes FILE with the directory name"):
            read_labels(range(count), ClassIndex(12))
    classes = ClassIndex(12, sorted(map(str, range(12))))
    assert read_labels(range(12), classes) == [0, 1, *range(4, 12), 2, 3]


def test_top_level_images_never_silently_drop_the_labels():
    names = ["cat/x.jpg", "dog/x.jpg", "preview.png"]
    labels = read_directory_labels(names, ClassIndex(2))
    assert (labels.indices.tolist(), labels.values.tolist()) == ([0, 1], [0, 1])
    assert "left out: 1 (preview.png)" in labels.notes[0]
    with pytest.raises(ValueError, match="not among the model's"):
        read_directory_labels(names, ClassIndex(3))
    with pytest.raises(ValueError, match="3 of 5 images are outside"):
        read_directory_labels([*names, "a.png", "b.png"], ClassIndex(2))
    flat = read_directory_labels(["more/x.jpg", "y.jpg"], IMAGENET)
    assert flat.source == "predictions" and "more" in flat.notes[0]


@pytest.mark.parametrize(("offset", "message"), [(0, None), (1, "1-based"), (-1, "background")])
def test_label_offset_is_named(run_cli, image_directory, tmp_path, offset, message):
    for seed, path in enumerate(sorted(image_directory.iterdir())):
        label = (predict_class(path) + offset) % 12
        save_noise(tmp_path / "classes" / str(label) / path.name, seed)
    run = run_cli("attack", tmp_path / "classes")
    assert run.results["clean_accuracy"] == (offset == 0)
    assert len(run.results["notes"]) == abs(offset)
    assert not message or (message in run.text and message in run.report.split("<h2")[0])
