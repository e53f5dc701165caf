"""Connect to a Ray cluster, or start a private one on this machine."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import ray
from ray._private import ray_constants

from raypipe.distributed.process_state import set_environment_variables
from raypipe.errors import InputError
from raypipe.utils.device import count_nvidia_gpus

# Without these, Ray asks a public DNS address for the node's IP and reports usage, and NCCL listens on the network.
OFFLINE_ENV_VARS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "NCCL_SOCKET_IFNAME": "lo",
}
LOCAL_CLUSTER_ENV_VARS = {
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # one for the process, because Ray keeps the first that it reads
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # nothing drains this node
}
LOCAL_SYSTEM_CONFIG = {
    "worker_niceness": 0,  # at Ray's default of 15, any other busy program almost stops training
    # There is no dashboard to show these, and collecting them interrupts a CPU worker's threads.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
}


@contextmanager
def connect_to_cluster() -> Iterator[None]:
    """Use the caller's own connection, else the cluster at RAY_ADDRESS (as in a job), else a new local cluster."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")
    if address and address.startswith(("http://", "https://", "ray://")):
        raise InputError(
            f"RAY_ADDRESS is {address}, which takes jobs. To train there, run this in a checkout of raypipe: "
            "`ray job submit --working-dir . -- jobs/self_train.py ...`; or unset RAY_ADDRESS to train on this machine."
        )
    # Ray reports dead workers on standard output, which is reserved for results.
    with redirect_stdout(sys.stderr), _join_cluster(address) if address else _start_local_cluster():
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError:
        raise InputError(f"No Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset the variable.") from None
    yield


@contextmanager
def _start_local_cluster() -> Iterator[None]:
    # Ray reads RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER into this constant at import, which the caller may have done already.
    was_multi_node_enabled = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    user_home = str(Path.home())
    with TemporaryDirectory() as ray_home, set_environment_variables(**OFFLINE_ENV_VARS, **LOCAL_CLUSTER_ENV_VARS):
        # Ray probes cloud metadata addresses unless it finds this file in its home directory.
        Path(ray_home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with set_environment_variables(HOME=ray_home):
                ray.init(
                    "local",
                    num_gpus=count_nvidia_gpus(),
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    runtime_env={"env_vars": {"HOME": user_home}},
                    _system_config=LOCAL_SYSTEM_CONFIG,
                )
            yield
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = was_multi_node_enabled
