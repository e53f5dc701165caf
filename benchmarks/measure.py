"""Run `raypipe train` as a user would, and measure its wall time and memory from the parent process."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

MEMORY_SAMPLING_INTERVAL_SECONDS = 10  # reading the memory maps of every Ray process takes a noticeable part of a core


def time_training(data_directory, output_directory, *options):
    """Return the run's metrics, with its wall time and the peak sum of its processes' proportional set sizes."""
    command = [sys.executable, "-m", "raypipe", "train", data_directory, "--out", output_directory, *options]
    start_time = time.perf_counter()
    peak_bytes = 0
    with Path(f"{output_directory}.log").open("w") as log_file:
        process = psutil.Popen([str(argument) for argument in command], stderr=log_file)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(
                    peak_bytes,
                    sum(
                        descendant.memory_full_info().pss for descendant in [process, *process.children(recursive=True)]
                    ),
                )
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(MEMORY_SAMPLING_INTERVAL_SECONDS)
    wall_seconds = time.perf_counter() - start_time
    if not Path(output_directory, "metrics.json").exists():
        raise SystemExit(Path(f"{output_directory}.log").read_text())
    metrics = json.loads(Path(output_directory, "metrics.json").read_text())
    stages = metrics["stages"]
    return metrics | {
        "wall_seconds": wall_seconds,
        "peak_gb": peak_bytes / 1e9,
        "first_step_seconds": stages[0]["started"],
        "longest_gap_seconds": max(
            (stage["started"] - previous_stage["ended"] for previous_stage, stage in pairwise(stages)), default=0
        ),
    }


def print_row(**values):
    print(
        json.dumps({name: round(value, 4) if isinstance(value, float) else value for name, value in values.items()}),
        flush=True,
    )


def time_command(*arguments, env=None):
    """Return the wall time in seconds of a raypipe command, and its parsed JSON output."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "raypipe", *map(str, arguments), "--json"]
    stdout = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=env).stdout
    return time.perf_counter() - start_time, json.loads(stdout)


def configure_server_environment():
    """Set the environment variables that the servers of `support.servers` need."""
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))  # a cluster gets a HOME of its own
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
