"""Training through Ray on one machine."""

import json
import sys
import textwrap

import psutil
from support import TINY_OPTIONS, build_subprocess_environment, install_startup_hook, run_command

from raypipe.distributed.worker_setup import get_usable_core_count

# Loaded by every Python process of the cluster. It records and blocks any connection to a host other than loopback.
NETWORK_AUDIT_HOOK = """
    import os, socket, sys

    def audit_socket(event, arguments):
        if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = arguments[0]
        else:
            return
        if host not in (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname()):
            with open(os.environ["CONNECTION_LOG"], "a") as log:
                print(host, sys.argv, file=log)
            raise OSError("blocked")

    sys.addaudithook(audit_socket)
    with open(os.environ["CONNECTION_LOG"] + ".pids", "a") as log:
        print(os.getpid(), file=log)
"""
SIGINT_CHECK_SCRIPT = """
import signal, raypipe.cli
original_handler = signal.getsignal(signal.SIGINT)
try: raypipe.cli.main()
finally: assert signal.getsignal(signal.SIGINT) is original_handler
"""


def test_the_local_cluster_uses_only_loopback_and_matches_training_without_ray(grain_dataset, tmp_path):
    python_path = install_startup_hook(tmp_path, textwrap.dedent(NETWORK_AUDIT_HOOK))
    env = build_subprocess_environment(PYTHONPATH=python_path, CONNECTION_LOG=str(tmp_path / "connections"))
    options = (grain_dataset, "--steps", 20, "--json", *TINY_OPTIONS)
    ray_process = run_command(
        sys.executable, "-c", SIGINT_CHECK_SCRIPT, "train", *options, "--out", tmp_path / "ray", env=env
    )
    assert ray_process.returncode == 0, ray_process.stderr

    audited_pids = [int(pid) for pid in (tmp_path / "connections.pids").read_text().split()]
    assert len(audited_pids) > 8
    assert not (tmp_path / "connections").exists(), (tmp_path / "connections").read_text()
    local_env = build_subprocess_environment(OMP_NUM_THREADS=str(get_usable_core_count()))
    local_process = run_command("raypipe", "train", *options, "--out", tmp_path / "local", "--local", env=local_env)
    assert json.loads(ray_process.stdout)["held_out"] == json.loads(local_process.stdout)["held_out"]
    assert [pid for pid in audited_pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"] == []
