"""Runs that earlier releases stored, with checkpoints of formats 1 and 2."""

import json
import shutil

import pytest
import tifffile

from .conftest import CommandRun, load_pixels, read_tree, save_noise


@pytest.fixture
def stored(data_dir, tmp_path):
    """A writable copy, with new modification times."""
    for name, content in read_tree(data_dir / "format1").items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.fixture
def resume(run_cli, stored):
    options = ["--model", f"{stored}/model.py:create_model", "--eps", "2/255", "8/255"]
    return lambda out="interrupted": run_cli("evaluate", stored / "images", *options, out=out)


def edit_rows(stored, edit_row):
    for path in stored.glob("interrupted/.progress/*.part"):
        part = json.loads(path.read_text())
        part["rows"] = [edit_row(row) for row in part["rows"]]
        path.write_text(json.dumps(part))


def test_copied_run_resumes_and_its_survivors_are_attacked_again(resume, run_cli, stored):
    # As a weaker cascade would have left it: every other image survives both budgets.
    edit_rows(stored, lambda row: row | ({"verdicts": [3, 3]} if row["index"] % 2 else {}))
    run = resume()
    assert run.status == 0 and "Resuming: 1 of 24" in run.text
    expected = CommandRun(0, stored / "finished", "").rows
    assert [{key: row[key] for key in expected[0]} for row in run.rows] == expected
    assert run.results["fooled_by"]["earlier cascade"] == 1

    diff = run_cli("diff", stored / "finished", run.out)
    assert [(each["before"], each["change"]) for each in diff.results["budgets"]] == [
        (21 / 24, 0),
        (7 / 24, 0),
    ]
    assert "earlier, weaker cascade" in diff.text


@pytest.mark.parametrize("change", ["image", "order", "weights"])
def test_changed_run_is_refused_and_kept(resume, stored, change):
    if change == "image":
        save_noise(stored / "images/05.png", seed=1)
    elif change == "order":
        shutil.copy(stored / "images/23.png", stored / "images/0.png")
    else:
        (stored / "model.py").write_text((stored / "model.py").read_text().replace("/ 8", "/ 7"))
    before = read_tree(stored / "interrupted")
    run = resume()
    assert run.status == 2 and "differs in" in run.text and read_tree(run.out) == before


def test_interrupted_attack_keeps_its_saved_images(run_cli, stored):
    options = ["attack", stored / "images", "--model", f"{stored}/model.py:create_model"]
    expected = run_cli(*options, out="expected", eps="8/255")
    path = stored / "interrupted/.progress/settings.json"
    changes = {"command": "attack", "method": "thundernna", "eps": {"pixels": [8 / 255]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    edit_rows(stored, lambda row: row | {key: row[key][1:] for key in ("verdicts", "predictions")})
    shutil.copytree(expected.out / "images", stored / "interrupted/images")
    run = run_cli(*options, out="interrupted", eps="8/255")
    assert "Resuming: 8 of 24" in run.text and run.rows == expected.rows
    assert read_tree(run.out / "images") == read_tree(expected.out / "images")


@pytest.mark.parametrize(("name", "kept_count"), [("interrupted", 2), ("interrupted-0.2.0", 2)])
def test_stored_runs_resume_and_open_in_diff(resume, run_cli, stored, name, kept_count):
    assert "its run is unfinished" in run_cli("diff", stored / "finished", stored / name).text
    run = resume(name)
    assert run.status == 0 and f"Resuming: {kept_count} of 24" in run.text
    for pair in ("finished", name), (name, "finished-0.2.0"), ("finished", "finished-0.2.0"):
        diff = run_cli("diff", *map(stored.joinpath, pair), "--overwrite")
        assert diff.status == 0 and diff.rows == [] and "weaker cascade" in diff.text
        assert [each["after"] for each in diff.results["budgets"]] == [21 / 24, 7 / 24]


def downgrade_to_format_2(output_directory, stale_index):
    """Rewrite a checkpoint as format 2 stored it, with a wrong result at `stale_index`."""
    path = output_directory / ".progress/settings.json"
    settings = {k: v for k, v in json.loads(path.read_text()).items() if "resized" not in k}
    path.write_text(json.dumps(settings | {"format": 2}))
    path = output_directory / f".progress/{0:012}.part"
    part = json.loads(path.read_text())
    part["columns"]["confidence"][stale_index] = 0.01
    path.write_text(json.dumps(part))


@pytest.mark.parametrize("cause", ["size", "decoder"])
def test_format_2_rows_that_are_now_read_differently_are_attacked_again(
    run_cli, run_with_hook, image_directory, cause
):
    if cause == "size":
        save_noise(image_directory / "02.png", size=(6, 6))
    for path in sorted(image_directory.glob("0[12].png")) if cause == "decoder" else ():
        tifffile.imwrite(path.with_suffix(".tif"), load_pixels(path)[0].permute(1, 2, 0).numpy())
        path.unlink()
    command = "attack", image_directory, "--size", "6"
    downgrade_to_format_2(run_with_hook(*command).out, stale_index=2)
    run, expected = run_cli(*command), run_cli(*command, out="expected")
    assert "Resuming: 7 of 21" in run.text and run.rows == expected.rows
    assert read_tree(run.out / "images") == read_tree(expected.out / "images")
