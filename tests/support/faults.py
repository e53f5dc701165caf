"""Fault injection into a running command, for the tests and benchmarks/survival.py."""

import os
import signal
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from support import REPOSITORY_ROOT
from support.servers import kill_process_tree, start_ray_head

ACTOR_PROCESS_NAMES = (
    "ray::RayTrainWorker",
    "ray::TrainController",
    "ray::EventQueue",
    "ray::TrialTrainable",
    "ray::MapWorker",
)
# ENABLE_RAY_CLUSTER=0 keeps Ray on loopback, but also disables `ray start --address`. This re-enables only the latter.
JOIN_CLUSTER_SCRIPT = """
from types import SimpleNamespace
from ray.scripts import scripts
scripts.ray_constants = SimpleNamespace(**{**vars(scripts.ray_constants), "ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s."
        time.sleep(0.03)
    return value


class Cluster:
    """A head without CPUs, and nodes with one each. `env` is for a driver that joins it."""

    def __init__(self, env, node_options, temporary_directory):
        self.env = env
        self.nodes = []
        self._node_options = node_options
        self._temporary_directory = temporary_directory

    def add_node(self):
        command = [
            sys.executable,
            "-c",
            JOIN_CLUSTER_SCRIPT,
            "start",
            "--block",
            "--include-log-monitor=false",
            f"--address={self.env['RAY_ADDRESS']}",
            "--node-ip-address=127.0.0.1",
        ]
        port_options = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        resource_options = ["--num-cpus=1", f"--object-store-memory={2**29}", *self._node_options]
        log_path = Path(self._temporary_directory, "node.log")
        env = {**self.env, "TMPDIR": self._temporary_directory, "PYTHONUNBUFFERED": "1"}
        with log_path.open("w") as file:
            self.nodes.append(
                node := psutil.Popen(
                    [*command, *port_options, *resource_options], env=env, cwd=REPOSITORY_ROOT, stdout=file, stderr=file
                )
            )
        # Nodes that start concurrently would select the same socket names.
        wait_until(lambda: "Ray runtime started" in log_path.read_text() or node.poll() is not None)
        assert node.poll() is None, log_path.read_text()

    def list_actor_processes(self, *name_prefixes):
        """Return the actor processes on the nodes, by default those of `ACTOR_PROCESS_NAMES`."""
        return [
            process for node in self.nodes for process in find_processes(node, name_prefixes or ACTOR_PROCESS_NAMES)
        ]

    def kill_node(self, index=-1):
        kill_process_tree(self.nodes.pop(index))

    def is_uploading_weights(self):
        with suppress(FileNotFoundError):
            return any(path.stat().st_size > 2**20 for path in Path(self._temporary_directory).glob("tmp*/*"))
        return False


@contextmanager
def start_multi_node_cluster(node_count, *node_options, **env_vars):
    with ExitStack() as stack:
        env = stack.enter_context(start_ray_head("--num-cpus=0", **env_vars))
        cluster = Cluster(env, node_options, stack.enter_context(TemporaryDirectory()))
        stack.callback(lambda: [kill_process_tree(node) for node in cluster.nodes])
        for _ in range(node_count):
            cluster.add_node()
        yield cluster


class BackgroundCommand:
    """A raypipe command in a subprocess. Each restart appends to the same log."""

    def __init__(self, arguments, env, log_path):
        self.arguments = [str(argument) for argument in arguments]
        self._env = env
        self._log_path = Path(log_path)

    def start(self, *extra_arguments):
        with self._log_path.open("a") as log_file:
            self.process = psutil.Popen(
                ["raypipe", *self.arguments, *map(str, extra_arguments)],
                env=self._env,
                cwd=REPOSITORY_ROOT,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
                # A shell's background jobs inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            )
        return self

    @property
    def output(self):
        return self._log_path.read_text()

    def wait_until(self, condition):
        """Return False if the command exits before `condition` is true."""
        wait_until(lambda: self.process.poll() is not None or condition())
        return self.process.poll() is None

    def wait_for_output(self, text):
        initial_count = self.output.count(text)
        return self.wait_until(lambda: self.output.count(text) > initial_count)

    def kill(self):
        """Kill only the driver, as the kernel's OOM killer does."""
        self.process.kill()
        self.process.wait()

    def send_sigint(self):
        for process in [self.process, *self.process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getpgid(process.pid) == self.process.pid:
                    process.send_signal(signal.SIGINT)
        return self.process.wait(90)

    def wait_for_success(self):
        try:
            assert self.process.wait(600) == 0, self.output[-4000:]
        finally:
            kill_process_tree(self.process)


def find_processes(parent, name_prefixes):
    matching_processes = []
    for process in parent.children(recursive=True):
        with suppress(psutil.Error):
            if (process.cmdline() or [""])[0].rpartition("/")[2].startswith(name_prefixes):
                matching_processes.append(process)
    return matching_processes
