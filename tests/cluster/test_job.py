"""The scripts in jobs/, submitted to a Ray head with their data on S3."""

import json

import pytest
from support import TINY_OPTIONS, run_command, write_video
from support.froth import compute_bounding_boxes, generate_bubbles, render_froth, write_coco
from support.servers import S3_CREDENTIALS, start_ray_head

import raypipe
from raypipe.storage import filesystem


@pytest.fixture(scope="module")
def head_env(s3_server):
    # The workers use every CPU, so a data loader that reserved one would never be scheduled.
    job_env_vars = {
        "RAYPIPE_DATA": "s3://lab/data",
        "RAYPIPE_OUT": "s3://lab/bare",
        "RAYPIPE_OPTIONS": " ".join(["--steps", "1", "--local", *TINY_OPTIONS]),
    }
    with start_ray_head("--num-cpus=2", include_dashboard=True, **job_env_vars) as env:
        yield env


def submit_job(head_env, *arguments):
    result = run_command("ray", "job", "submit", *arguments, env=head_env)
    return result.returncode, result.stdout + result.stderr


def test_a_job_on_two_workers_trains_from_the_bucket_into_the_bucket(head_env):
    job_arguments = "jobs/self_train.py", "s3://lab/data", "--out", "s3://lab/run"
    options = "--workers", 2, "--set", "train.frozen_encoder=0.1", "--steps", 60, *TINY_OPTIONS
    exit_code, output = submit_job(head_env, "--working-dir", ".", "--", *job_arguments, *options)
    assert exit_code == 0, output

    files = {file.path: file.uri for file in filesystem.list_files("s3://lab/run")}
    assert {"model/model.json", "model/weights.safetensors", "config.yaml", "metrics.json"} <= files.keys()
    assert any(path.startswith("tensorboard/") for path in files)
    assert not any(path.startswith("checkpoints/") for path in files)
    metrics = json.loads(filesystem.read_bytes(files["metrics.json"]))
    assert (metrics["workers"], metrics["steps"], metrics["held_out"]["images"]) == (2, 60, 1)
    assert next(stage for stage in metrics["stages"] if stage["method"] == "label-pool")["steps"] == 6
    assert raypipe.load("s3://lab/run").metadata.provenance["steps"] == 60
    secret = S3_CREDENTIALS["AWS_SECRET_ACCESS_KEY"]
    assert secret not in output and not any(secret.encode() in filesystem.read_bytes(uri) for uri in files.values())


def test_a_job_predicts_on_two_actors_what_one_process_does(head_env, trained_run, tmp_path):
    for path in (trained_run / "model").iterdir():
        filesystem.write_bytes(f"s3://lab/model/{path.name}", path.read_bytes())
    for file in filesystem.list_files("s3://lab/data/images"):
        filesystem.write_bytes(f"s3://lab/new/{file.path}", filesystem.read_bytes(file.uri))
    filesystem.write_bytes("s3://lab/new/broken.png", b"truncated")
    uri_arguments = "s3://lab/model", "s3://lab/new", "--out", "s3://lab/predicted"
    exit_code, output = submit_job(
        head_env, "--working-dir", ".", "--", "jobs/predict.py", *uri_arguments, "--workers", 2
    )
    assert exit_code == 0, output
    assert "Predicting on 2 cpu workers" in output and "broken.png cannot be read" in output
    assert len(filesystem.list_files("s3://lab/predicted/masks")) == 14

    local_result = raypipe.predict(trained_run, "s3://lab/new", tmp_path)
    s3_result = raypipe.predict(trained_run, "s3://lab/new", "s3://lab/predicted")
    assert (s3_result["predicted"], s3_result["images"]) == (0, 14)
    assert (s3_result["objects"], s3_result["sizes"][0]["d50"]) == pytest.approx(
        (local_result["objects"], local_result["sizes"][0]["d50"]), rel=0.03
    )
    assert raypipe.measure("s3://lab/predicted", "s3://lab/measured")["sizes"] == s3_result["sizes"]


def test_a_job_makes_weak_labels_on_two_actors_as_one_process_does(head_env, stub_sam_settings, tmp_path):
    frames = [generate_bubbles(seed) for seed in range(4)]
    video = write_video(tmp_path / "cell.avi", [render_froth(circles) for circles in frames])
    boxes = write_coco(
        tmp_path / "boxes.json", {f"cell_{index:06}.png": compute_bounding_boxes(frames[index]) for index in range(2)}
    )
    for name in ("cell.avi", "boxes.json"):
        filesystem.write_bytes(f"s3://lab/froth/{name}", (tmp_path / name).read_bytes())
    settings = stub_sam_settings | {"model.pretrained": False, "weak.detector_steps": 1}
    job_arguments = (
        "jobs/weak_label.py",
        "s3://lab/froth",
        "--boxes",
        "s3://lab/froth/boxes.json",
        "--out",
        "s3://lab/weak",
    )
    options = "--workers", 2, *(f"--set={key}={value}" for key, value in settings.items())
    exit_code, output = submit_job(head_env, "--working-dir", ".", "--", *job_arguments, *options)
    assert exit_code == 0 and "Labelling on 2 cpu workers" in output, output

    raypipe.weak_label(video, tmp_path / "weak", boxes=boxes, local=True, set=settings)
    assert (
        filesystem.read_bytes("s3://lab/weak/objects/cell_000001.tif")
        == (tmp_path / "weak/objects/cell_000001.tif").read_bytes()
    )
    assert raypipe.check("s3://lab/weak")["weak"] == 4
    assert raypipe.stability("s3://lab/froth/cell.avi", "s3://lab/weak")["pairs"] == 3


def test_a_job_sweeps_with_a_trial_on_two_workers(head_env):
    job_arguments = "jobs/tune.py", "s3://lab/data", "--space", "tune_spaces/rucs.yaml", "--out", "s3://lab/job-sweep"
    options = "--trials", 1, "--workers", 2, "--minutes", 0.1, "--set", "train.crop=32"
    exit_code, output = submit_job(head_env, "--working-dir", ".", "--", *job_arguments, *options)
    assert exit_code == 0, output
    (row,) = json.loads(filesystem.read_bytes("s3://lab/job-sweep/summary.json"))["trials"]
    assert (row["teacher.ema"], row["status"]) == (0.99, "finished") and row["steps"]


def test_a_job_run_through_python_retrains_with_rucs(head_env):
    job_arguments = (
        "jobs/retrain.py",
        "s3://lab/data",
        "--registry",
        "s3://lab/rucs",
        "--recipe",
        "rucs",
        "--steps",
        2,
    )
    exit_code, output = submit_job(
        head_env, "--working-dir", ".", "--", "python", *job_arguments, "--local", "--set", "train.crop=64"
    )
    assert exit_code == 0, output
    metadata = raypipe.load("s3://lab/rucs").metadata
    assert (metadata.network.architecture, metadata.provenance["steps"]) == ("be-unet", 2)


def test_a_job_without_arguments_reads_its_uris_from_the_environment(head_env):
    exit_code, output = submit_job(head_env, "jobs/self_train.py")
    assert exit_code == 0, output
    assert raypipe.load("s3://lab/bare").metadata.provenance["steps"] == 1


def test_a_job_without_arguments_or_variables_shows_an_example():
    result = run_command("jobs/self_train.py")
    assert result.returncode == 2
    assert "RAYPIPE_DATA" in result.stderr and "ray job submit" in result.stderr


def test_a_job_refuses_to_write_into_its_temporary_working_directory(head_env):
    exit_code, output = submit_job(
        head_env, "--working-dir", ".", "--", "jobs/self_train.py", "s3://lab/data", "--out", "run"
    )
    assert exit_code != 0
    assert "which Ray deletes" in output


def test_more_workers_than_cpus_are_rejected_before_any_output_is_written(head_env):
    result = run_command(
        "raypipe", "train", "s3://lab/data", "--out", "s3://lab/many", "--workers", 3, *TINY_OPTIONS, env=head_env
    )
    assert result.returncode == 2
    assert "--workers 3 needs 3 CPUs, and the cluster can give 2" in result.stderr
    assert filesystem.list_files("s3://lab/many") == []
