"""Commands on a cluster that has no worker node until Ray's real autoscaler starts one."""

import json
import sys
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import psutil
import pytest
import torch
from support import TINY_OPTIONS, run_command
from support.faults import BackgroundCommand, wait_until
from support.servers import kill_process_tree, start_autoscaling_head

from raypipe.distributed.spot_monitor import wait_for_interruption
from raypipe.storage import filesystem
from raypipe.training.checkpoints import read_checkpoint

DRAIN_NODE = """
import sys
from datetime import UTC, datetime, timedelta
from raypipe.distributed.spot_monitor import drain_node
drain_node(*sys.argv[1:], datetime.now(UTC) + timedelta(minutes=2))
"""


def list_worker_raylets(gcs_address):
    """The raylet processes of this test's worker nodes, by node ID."""
    raylets = {}
    for process in psutil.Process().children(recursive=True):
        arguments = process.as_dict(["cmdline"])["cmdline"] or [""]
        if (
            arguments[0].endswith("/raylet")
            and f"--gcs-address={gcs_address}" in arguments
            and "--head" not in arguments
        ):
            raylets[next(item for item in arguments if item.startswith("--node_id=")).partition("=")[2]] = process
    return raylets


def test_training_starts_its_nodes_checkpoints_on_preemption_and_returns_to_full_size(s3_server, tmp_path):
    with start_autoscaling_head({"CPU": 1}, max_workers=2) as env:
        address = env["RAY_ADDRESS"]
        env["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "1"  # Ray's default, which conftest.py overrides
        arguments = ["train", "s3://lab/data", "--out", "s3://lab/scaled", *TINY_OPTIONS]
        rejected = run_command("raypipe", *arguments, "--workers", 3, env=env)
        assert (rejected.returncode, list_worker_raylets(address)) == (2, {})
        assert "needs 3 CPUs, and the cluster can give 2" in rejected.stderr

        # With 10**6 steps, no periodic checkpoint is due during the test.
        command = BackgroundCommand([*arguments, "--workers", 2, "--steps", 10**6], env, tmp_path / "log").start()
        try:
            assert command.wait_for_output("teacher: step"), command.output
            assert "Waiting up to 900 s for 2 workers" in command.output and "on 2 cpu workers" in command.output
            node_id, raylet = list_worker_raylets(address).popitem()
            assert run_command(sys.executable, "-c", DRAIN_NODE, address, node_id, env=env).returncode == 0
            wait_until(lambda: filesystem.is_file("s3://lab/scaled/checkpoints/checkpoint.safetensors"), 60)
            kill_process_tree(raylet)
            step_count = read_checkpoint("s3://lab/scaled/checkpoints")[0].steps
            assert command.wait_until(lambda: command.output.count("on 2 cpu workers") == 2), command.output
            assert command.wait_until(lambda: "Resuming" in command.output), command.output
        finally:
            kill_process_tree(command.process)
        assert f"Saving a checkpoint at step {step_count:,}" in command.output
        assert f"Resuming at step {step_count:,}" in command.output
        assert len(list_worker_raylets(address).keys() - {node_id}) == 2


def test_prediction_starts_its_nodes_under_the_first_version_of_the_autoscaler(trained_run, grain_dataset, tmp_path):
    with start_autoscaling_head({"CPU": 1}, max_workers=1, autoscaler_version=1) as env:
        arguments = ["predict", trained_run, grain_dataset / "images", "--out", tmp_path, "--workers", 1, "--json"]
        result = run_command("raypipe", *arguments, env=env)
    assert result.returncode == 0, result.stderr
    assert "on 1 cpu worker" in result.stderr and json.loads(result.stdout)["images"] == 14


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU resource that torch cannot use")
def test_a_gpu_node_that_torch_cannot_use_stops_training_with_the_cause(grain_dataset, tmp_path):
    with start_autoscaling_head({"CPU": 1, "GPU": 1}, max_workers=1) as env:
        arguments = ["train", grain_dataset, "--out", tmp_path, "--steps", 2, *TINY_OPTIONS]
        result = run_command("raypipe", *arguments, env=env)
    assert result.returncode == 2, result.stderr
    assert "1 worker with 1 GPU" in result.stderr and "cannot use the GPU" in result.stderr
    assert "Training on" not in result.stderr and "Traceback" not in result.stderr


def test_the_spot_monitor_polls_with_a_token_until_an_interruption_is_announced(monkeypatch):
    deadline = datetime.now(UTC).replace(microsecond=0) + timedelta(minutes=2)
    statuses = [404, 404, 200]

    class MetadataService(BaseHTTPRequestHandler):
        def respond(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def do_PUT(self):
            self.respond(200 if self.headers["X-aws-ec2-metadata-token-ttl-seconds"] else 400, "token")

        def do_GET(self):
            assert self.path == "/latest/meta-data/spot/instance-action"
            status = statuses.pop(0) if self.headers["X-aws-ec2-metadata-token"] == "token" else 401
            self.respond(status, json.dumps({"action": "terminate", "time": f"{deadline:%Y-%m-%dT%H:%M:%SZ}"}))

    monkeypatch.setattr("raypipe.distributed.spot_monitor.POLL_INTERVAL_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), MetadataService) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        assert wait_for_interruption(f"http://127.0.0.1:{server.server_port}") == deadline
        server.shutdown()
    assert statuses == []
