"""A real S3 server and a real Ray head, on loopback, with telemetry disabled."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import boto3
import psutil
import pytest
import requests
import yaml
from botocore.config import Config
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)
from ray.autoscaler._private.util import prepare_config

from raypipe.distributed.cluster import OFFLINE_ENV_VARS
from support import REPOSITORY_ROOT, build_subprocess_environment

S3_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret-0123456789"}


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def run_server(command, directory, is_ready, env=None):
    log_path = Path(directory, "server.log")
    with log_path.open("w") as log_file:
        process = psutil.Popen(command, env=env, cwd=REPOSITORY_ROOT, stdout=log_file, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 90
        while True:
            with suppress(Exception):
                if is_ready():
                    break
            assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()[-3000:]
            time.sleep(0.3)
        yield
    finally:
        kill_process_tree(process)


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for descendant in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
    process.wait()


@contextmanager
def start_seaweedfs(s3_server):
    """Yield the `env_vars` that select the server, and `simulate_outage`, a context in which it is stopped."""
    executable = shutil.which("weed") or shutil.which("weed", path=REPOSITORY_ROOT / ".tools/bin")
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS is not installed; `make test` installs it")
    port_options = [f"{name}.port{suffix}" for name in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]
    ports = dict(zip(port_options, find_free_ports(len(port_options)), strict=True))
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    access_key, secret_key = S3_CREDENTIALS.values()
    no_retry_config = Config(retries={"total_max_attempts": 1})
    client = boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=access_key,
        aws_secret_access_key=secret_key,
        config=no_retry_config,
    )

    def is_ready():
        with suppress(client.exceptions.BucketAlreadyOwnedByYou, client.exceptions.BucketAlreadyExists):
            client.create_bucket(Bucket=s3_server)
        return client.put_object(Bucket=s3_server, Key="ready", Body=b"yes")

    with tempfile.TemporaryDirectory() as directory:
        identity = {
            "name": "test",
            "credentials": [{"accessKey": access_key, "secretKey": secret_key}],
            "actions": ["Admin"],
        }
        Path(directory, "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            **ports,
            "dir": directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.electionTimeout": "1s",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "filer.localSocket": f"{directory}/f.sock",
            "s3": "true",
            "s3.config": f"{directory}/s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": f"{directory}/s.sock",
        }
        command = [executable, "server", *(f"-{name}={value}" for name, value in options.items())]

        @contextmanager
        def simulate_outage():
            server_stack.close()
            yield
            server_stack.enter_context(run_server(command, directory, is_ready))

        with ExitStack() as server_stack:
            server_stack.enter_context(run_server(command, directory, is_ready))
            yield SimpleNamespace(
                env_vars={**S3_CREDENTIALS, "AWS_ENDPOINT_URL": endpoint}, simulate_outage=simulate_outage
            )


@contextmanager
def start_ray_head(*options, include_dashboard=False, autoscaling_config=None, **env_vars):
    """Yield the environment in which a driver joins the head.

    With `include_dashboard`, which starts nine more processes, RAY_API_SERVER_ADDRESS is set for `ray job submit`.
    """
    port, dashboard_port, agent_port, client_port = find_free_ports(4)
    with tempfile.TemporaryDirectory(dir="/tmp") as home_directory:  # short, because Ray keeps Unix sockets in it
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        env = build_subprocess_environment(**OFFLINE_ENV_VARS, **env_vars, HOME=home_directory, RAY_AUTH_TOKEN="0" * 64)
        command = [
            *("ray", "start", "--head", "--block", "--disable-usage-stats", "--node-ip-address=127.0.0.1"),
            "--include-log-monitor=false",
            *(f"--temp-dir={home_directory}", f"--port={port}", f"--dashboard-port={dashboard_port}"),
            *(f"--dashboard-agent-listen-port={agent_port}", f"--ray-client-server-port={client_port}"),
            *("--min-worker-port=0", "--max-worker-port=0", f"--include-dashboard={include_dashboard}", *options),
        ]
        if autoscaling_config:
            autoscaling_config["provider"]["gcs_address"] = f"127.0.0.1:{port}"
            Path(home_directory, "autoscaler.yaml").write_text(yaml.safe_dump(autoscaling_config))
            command.append(f"--autoscaling-config={home_directory}/autoscaler.yaml")

        def is_ready():
            return requests.get(f"http://127.0.0.1:{agent_port}/api/local_raylet_healthz", timeout=2).ok

        driver_env = {**env, "RAY_ADDRESS": f"127.0.0.1:{port}"}
        if include_dashboard:
            driver_env["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{dashboard_port}"
        with run_server(command, home_directory, is_ready, env):
            yield driver_env


def start_autoscaling_head(node_resources, max_workers, autoscaler_version=2, idle_timeout_minutes=5):
    """Start a head without CPUs, as in cluster.yaml. Ray's autoscaler starts the worker nodes on this machine."""
    node_resources = {**node_resources, "object_store_memory": 2**29}
    config = {
        "cluster_name": "test",
        "max_workers": max_workers,
        "idle_timeout_minutes": idle_timeout_minutes,
        "provider": {
            "type": "external",  # the type fake_multinode needs a defaults file that Ray's wheel omits
            "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
        },
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": node_resources, "node_config": {}, "min_workers": 0, "max_workers": max_workers},
        },
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in ("initialization", "setup", "head_setup", "worker_setup")},
        **{f"{name}_start_ray_commands": [] for name in ("head", "worker")},
    }
    return start_ray_head(
        "--num-cpus=0",
        autoscaling_config=prepare_config(config),
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2=str(int(autoscaler_version == 2)),
        RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
        RAY_NODE_TYPE_NAME=FAKE_HEAD_NODE_TYPE,
        AUTOSCALER_UPDATE_INTERVAL_S="1",
    )
