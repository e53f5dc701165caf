"""The `check` command, through the CLI entry point and the Python API."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import make_texture, save_image, write_image_mask_pairs

import raypipe
from raypipe.cli import main

MASK = np.zeros((48, 64), np.uint8)
MASK[10:20, 10:30] = 255
FOREGROUND_PIXEL_COUNT = 10 * 20
BACKGROUND_PIXEL_COUNT = 48 * 64 - FOREGROUND_PIXEL_COUNT


def run_check_command(capsys, *arguments):
    """Return the exit status and the standard output."""
    with pytest.raises(SystemExit) as exit_info:
        main(["check", *map(str, arguments)])
    return exit_info.value.code, capsys.readouterr().out


def test_a_valid_dataset_is_summarized_and_not_modified(tmp_path, capsys):
    dataset_directory = write_image_mask_pairs(tmp_path / "data", [MASK] * 2)
    save_image(dataset_directory / "images/unlabeled.png", make_texture(9))
    original_paths = sorted(dataset_directory.rglob("*"))
    sheet_path = tmp_path / "sheet.png"

    exit_status, output = run_check_command(capsys, dataset_directory, "--json", "--sheet", sheet_path)

    result = json.loads(output)
    assert exit_status == 0
    assert result["problems"] == []
    assert result["label_kind"] == "classes"
    assert (result["images"], result["labeled"], result["unlabeled"]) == (3, 2, 1)
    assert [(row["id"], row["value"], row["pixels"]) for row in result["classes"]] == [
        (0, "0", 2 * BACKGROUND_PIXEL_COUNT),
        (1, "255", 2 * FOREGROUND_PIXEL_COUNT),
    ]
    assert result["object_sizes"]["d50"] == pytest.approx(2 * np.sqrt(FOREGROUND_PIXEL_COUNT / np.pi))
    sheet_pixels = np.asarray(Image.open(sheet_path)).astype(int)
    colored_pixel_count = (np.ptp(sheet_pixels, axis=2) > 30).sum()
    sheet_scale = 5
    assert colored_pixel_count == pytest.approx(2 * FOREGROUND_PIXEL_COUNT * sheet_scale**2, rel=0.05)
    assert sorted(dataset_directory.rglob("*")) == original_paths

    _, text_output = run_check_command(capsys, dataset_directory, "--sheet", sheet_path)
    assert "6.5%  mask value 255" in text_output


def test_every_issue_is_listed_with_its_files_and_fix(tmp_path, capsys):
    dataset_directory = write_image_mask_pairs(tmp_path / "data", [MASK] * 3 + [np.zeros_like(MASK)] * 3)
    save_image(dataset_directory / "masks/0.png", MASK[:-4])
    save_image(dataset_directory / "masks/orphan.png", MASK)
    (dataset_directory / "images/1.png").write_bytes(b"")
    (dataset_directory / "images/unlabeled.jpg").write_bytes(b"\xff\xd8")

    exit_status, output = run_check_command(capsys, dataset_directory, "--json", "--sheet", tmp_path / "sheet.png")

    issues = {issue["kind"]: issue for issue in json.loads(output)["problems"]}
    assert exit_status == 2
    assert {kind: (issue["level"], [Path(uri).name for uri in issue["files"]]) for kind, issue in issues.items()} == {
        "orphan-label": ("error", ["orphan.png"]),
        "unreadable": ("error", ["1.png"]),
        "size-mismatch": ("error", ["0.png"]),
        "blank-masks": ("error", ["3.png", "4.png", "5.png"]),
        "damaged-unlabeled": ("warning", ["unlabeled.jpg"]),
    }
    assert "data.crop_bottom=4" in issues["size-mismatch"]["message"]
    with pytest.raises(raypipe.InputError) as training_error:
        raypipe.train(dataset_directory, tmp_path / "run", local=True)
    assert all(issue["message"] in str(training_error.value) for issue in issues.values() if issue["level"] == "error")


def test_json_has_all_keys_without_masks_and_without_a_directory(tmp_path, capsys):
    save_image(tmp_path / "a.png", make_texture(0))
    exit_status, output = run_check_command(capsys, tmp_path, "--json")
    result = json.loads(output)
    assert exit_status == 0
    assert result["unlabeled"] == 1
    assert result["classes"] == []

    exit_status, output = run_check_command(capsys, tmp_path / "missing", "--json")
    assert exit_status == 2
    assert json.loads(output).keys() == result.keys()


def test_training_and_unlabeled_duplicates_of_validation_images_are_reported(tmp_path):
    dataset_directory = write_image_mask_pairs(tmp_path / "data", [MASK] * 4)
    save_image(dataset_directory / "images/3.png", make_texture(0) // 2)
    save_image(dataset_directory / "images/unlabeled.jpg", make_texture(2))
    (dataset_directory / "val.list").write_bytes(b"2\r\nimages/3.png\r\n")
    issues = raypipe.check(dataset_directory, sheet=tmp_path / "sheet.png")["problems"]
    assert [(issue["kind"], issue["files"]) for issue in issues] == [
        ("validation-leak", [f"{dataset_directory}/images/3.png"]),
        ("held-out-in-pool", [f"{dataset_directory}/images/unlabeled.jpg"]),
    ]


def test_inverted_masks_are_reported_and_fixed_by_the_background_setting(tmp_path):
    dataset_directory = write_image_mask_pairs(tmp_path / "data", [255 - MASK] * 2)
    (issue,) = raypipe.check(dataset_directory, sheet=tmp_path / "sheet.png")["problems"]
    assert "data.background=255" in issue["message"]

    result = raypipe.check(dataset_directory, sheet=tmp_path / "sheet.png", set=["data.background=255"])
    assert result["problems"] == []
    assert result["classes"][1]["value"] == "0"
    assert result["classes"][1]["pixels"] == 2 * FOREGROUND_PIXEL_COUNT
