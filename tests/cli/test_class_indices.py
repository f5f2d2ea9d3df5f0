"""The command on a model that returns class indices."""

import pytest

from .conftest import get_model_spec, predict_class, save_noise


@pytest.mark.parametrize("heading", [[], ["name"]])
def test_class_names_apply_to_indices(run_cli, tmp_path, heading):
    names = [f"kind{index}" for index in range(12)]
    (tmp_path / "classes.txt").write_text("\n".join([*heading, *names]))
    for seed in range(3):
        label = predict_class(save_noise(tmp_path / "image.png", seed))
        save_noise(tmp_path / "in" / names[label] / f"{seed}.png", seed)
    options = ["--model", get_model_spec("create_indices"), "--classes", tmp_path / "classes.txt"]
    run = run_cli("evaluate", tmp_path / "in", *options, "--steps", 60, eps=None)
    assert run.status == 0 and len(run.rows) == 3
    assert all(0 < float(row["distance"]) < 0.3 for row in run.rows)
