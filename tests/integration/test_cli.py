import json
import sys

import pytest
from support import build_subprocess_environment, run_command

import raypipe
from raypipe.cli import main


def test_the_cli_imports_neither_torch_nor_ray():
    script = "import sys, raypipe.cli; print(sorted({'torch', 'ray', 'numpy'} & set(sys.modules)))"
    assert run_command(sys.executable, "-c", script).stdout.strip() == "[]"


def test_evaluate_prints_only_json_and_does_not_import_ray(trained_run, grain_test_dataset):
    result = run_command(
        sys.executable, "-X", "importtime", "-m", "raypipe", "evaluate", trained_run, grain_test_dataset, "--json"
    )
    assert json.loads(result.stdout) == raypipe.evaluate(trained_run, grain_test_dataset)
    assert " ray\n" not in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "train.crops=64"], "Did you mean train.crop"),
        (["--minutes", "1", "--steps", "1"], "not both"),
        (["--minutes", "0"], "train.minutes is 0"),
        (["--workers", "0"], "--workers must be"),
        (["--local", "--set", "model.architecture=beunet"], "Did you mean be-unet"),
        (["--local", "--init", "nowhere"], "There is no model"),
    ],
)
def test_invalid_settings_exit_2_and_create_no_output_directory(grain_dataset, tmp_path, capsys, options, message):
    with pytest.raises(SystemExit) as exit_info:
        main(["train", str(grain_dataset), "--out", str(tmp_path / "run"), *options])
    assert exit_info.value.code == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_the_missing_weights_error_gives_the_download_command_and_the_alternative(grain_dataset, tmp_path):
    env = build_subprocess_environment(HF_HOME=str(tmp_path / "empty"))
    result = run_command("raypipe", "train", grain_dataset, "--out", tmp_path / "run", "--local", env=env)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "hf download timm/vit_small_patch14_dinov2.lvd142m" in result.stderr
    assert "model.pretrained=false" in result.stderr


def test_the_demo_trains_predicts_and_scores(tmp_path):
    scores = raypipe.demo(tmp_path, steps=40, local=True)
    assert scores["held_out"] and scores["jaccard"] > 0.6
    assert len(list((tmp_path / "predictions/masks").iterdir())) == 8
