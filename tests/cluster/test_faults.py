"""One case of each type of fault. benchmarks/survival.py injects many, at random times."""

import json
import shlex
import sys

import pytest
from support import TINY_OPTIONS, run_command
from support.faults import BackgroundCommand, start_multi_node_cluster, wait_until
from support.servers import S3_CREDENTIALS

import raypipe
from raypipe.storage import filesystem
from raypipe.training.checkpoints import get_checkpoint_etag, read_checkpoint


@pytest.fixture(scope="module")
def cluster(s3_server):
    with start_multi_node_cluster(2) as running_cluster:
        yield running_cluster


def test_a_sweep_recovers_from_a_killed_trial_and_resumes_after_sigint(cluster, tmp_path):
    options = "--out", "s3://lab/interrupted-sweep", "--trials", 4, "--steps", 20, *TINY_OPTIONS
    command = BackgroundCommand(["tune", "s3://lab/data", *options], cluster.env, tmp_path / "log").start()
    assert command.wait_for_output("Trial 1 ("), command.output
    cluster.list_actor_processes("ray::TrialTrainable")[0].kill()
    assert command.wait_for_output("Trial 3 ("), command.output
    assert command.send_sigint() == 1 and "Traceback" not in command.output
    wait_until(lambda: not cluster.list_actor_processes(), 30)
    command.start("--parallel", 1).wait_for_success()

    assert "2 at a time" in command.output and command.output.count("The shared stages:") == 1
    summary = json.loads(filesystem.read_bytes("s3://lab/interrupted-sweep/summary.json"))
    assert [row["status"] for row in summary["trials"]] == ["finished"] * 4


def test_a_batch_that_kills_its_actor_is_not_retried_without_limit(cluster):
    script = """if True:
        import os
        from raypipe.distributed import actor_pool
        actor_pool.MAX_ATTEMPTS = 1
        actor_pool.run_on_actors(lambda: lambda batch: os._exit(1), [["a.png"]], "testing", os.__file__, 1, print)
    """
    result = run_command(sys.executable, "-c", script, env=cluster.env)
    assert "Failure: Workers died repeatedly on one batch" in result.stderr


def test_training_recovers_from_driver_worker_and_node_failures_and_an_s3_outage(
    cluster, s3_server, grain_test_dataset, tmp_path
):
    def wait_for_next_checkpoint():
        previous_etag = get_checkpoint_etag("s3://lab/faulty/checkpoints")
        assert command.wait_until(lambda: get_checkpoint_etag("s3://lab/faulty/checkpoints") != previous_etag), (
            command.output
        )

    arguments = "train", "s3://lab/data", "--out", "s3://lab/faulty", "--steps", 100, *TINY_OPTIONS
    command = BackgroundCommand(arguments, cluster.env, tmp_path / "log").start("--local")
    wait_for_next_checkpoint()
    command.kill()

    command.start("--workers", 2)
    wait_for_next_checkpoint()
    cluster.list_actor_processes("ray::RayTrainWorker")[0].kill()
    assert command.wait_for_output("Resuming at step"), command.output
    with s3_server.simulate_outage():
        pass
    assert command.wait_until(lambda: filesystem.list_files("s3://lab/faulty/checkpoints/pseudo-labels-1")), (
        command.output
    )
    teacher_result, *_ = wait_until(lambda: read_checkpoint("s3://lab/faulty/checkpoints")[0].finished)
    cluster.kill_node()
    command.wait_for_success()

    metrics = json.loads(filesystem.read_bytes("s3://lab/faulty/metrics.json"))
    assert "on 2 cpu workers" in command.output and (metrics["workers"], metrics["steps"]) == (1, 100)
    assert [stage["name"] for stage in metrics["stages"]] == ["teacher", "pseudo-labels-1", "student-1", "refit"]
    assert metrics["stages"][0]["ended"] == teacher_result.ended
    assert raypipe.load("s3://lab/faulty").metadata.provenance["steps"] == 100
    assert raypipe.evaluate("s3://lab/faulty", grain_test_dataset)["jaccard"] > 0.6
    assert S3_CREDENTIALS["AWS_SECRET_ACCESS_KEY"] not in command.output
    wait_until(lambda: not cluster.list_actor_processes(), 30)


def test_a_full_disk_is_reported_and_the_run_resumes_once_space_is_free(grain_dataset, tmp_path):
    unshare_command = "unshare", "--map-root-user", "--mount", "sh", "-c"
    if sys.platform != "linux" or run_command(*unshare_command, f"mount -t tmpfs none {tmp_path}").returncode:
        pytest.skip("a small disk cannot be mounted here")
    train_command = shlex.join(
        ["raypipe", "train", str(grain_dataset), "--out", f"{tmp_path}/run", "--steps", "8", "--local", *TINY_OPTIONS]
    )
    script = f"""
        mount -t tmpfs -o size=120m none {tmp_path}
        {train_command}; echo "$? $(ls {tmp_path}/run | xargs)"
        mount -o remount,size=1g {tmp_path}
        {train_command}; echo "$? $(ls -A {tmp_path}/run | xargs)"
    """
    result = run_command(*unshare_command, script)
    failed_output, resumed_output = (line.split() for line in result.stdout.splitlines())
    assert failed_output[0] == "1" and not {"model", "metrics.json"} & {*failed_output}, result.stderr
    assert resumed_output[0] == "0" and "metrics.json" in resumed_output and "checkpoints" not in resumed_output
    assert "No space left" in result.stderr and "Resuming" in result.stderr and "Traceback" not in result.stderr
