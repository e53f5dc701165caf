"""Two hosts in two network namespaces. Each host's name maps to 127.0.1.1, as on Debian and Ubuntu."""

import json
import shlex
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from support import TINY_OPTIONS, build_subprocess_environment, install_startup_hook, run_command

from raypipe.data.datasets.synthetic import write_dataset
from raypipe.model_store.locator import load_training_fingerprints

# The namespaces have no route to any other host, and all of their processes end with the first.
UNSHARE = ["unshare", "--map-root-user", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
START_CLUSTER = """
set -e
printf '127.0.0.1 localhost\\n127.0.1.1 first second\\n' > "$HOME/hosts"
mount --bind "$HOME/hosts" /etc/hosts
echo '{}' > "$HOME/ray_bootstrap_config.yaml"
unshare --net --uts sh -c 'hostname second; touch "$HOME/ready"; exec sleep infinity' &
second="nsenter --target $! --net --uts"
until [ -e "$HOME/ready" ]; do sleep 0.1; done
ip link add veth0 type veth peer name veth1 netns $!
hostname first
ip link set lo up; ip address add 192.0.2.1/24 dev veth0; ip link set veth0 up
$second sh -c 'ip link set lo up; ip address add 192.0.2.2/24 dev veth1; ip link set veth1 up'
options="--num-cpus=1 --object-store-memory=500000000 --disable-usage-stats --include-log-monitor=false"
ray start --head --node-ip-address=192.0.2.1 --include-dashboard=false --temp-dir="$HOME" $options
$second ray start --address=192.0.2.1:6379 --node-ip-address=192.0.2.2 $options
export RAY_ADDRESS=192.0.2.1:6379
"""
# Loaded by every Python process. It records which host, and which rank if any, opens each image.
RECORD_READS = """
import os, socket, sys

def record(event, arguments):
    if event == "open" and "/images/" in str(arguments[0]) and str(arguments[0]).endswith(".png"):
        with open(os.environ["READ_LOG"], "a") as log:
            print(socket.gethostname(), os.environ.get("RANK"), os.path.basename(arguments[0]), file=log)

sys.addaudithook(record)
"""
LABELED_COUNT = 76  # enough for two shards, after the validation split
UNLABELED_COUNT = 7


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """It holds a run on two workers and a run on one, each with the log of its image reads."""
    if sys.platform != "linux" or not shutil.which("ip") or run_command(*UNSHARE, "true").returncode:
        pytest.skip("network namespaces cannot be created here")
    directory = tmp_path_factory.mktemp("hosts")
    write_dataset(f"{directory}/data", labeled_count=LABELED_COUNT, unlabeled_count=UNLABELED_COUNT, image_size=64)
    python_path = install_startup_hook(directory, RECORD_READS)
    script = START_CLUSTER
    for name, options in {"two": ["--workers", 2, "--steps", 60], "one": ["--workers", 1, "--steps", 2]}.items():
        arguments = ["raypipe", "train", directory / "data", "--out", directory / name, *options, *TINY_OPTIONS]
        script += f'{shlex.join(map(str, arguments))}; mv "$READ_LOG" {directory}/{name}.reads\n'
    with TemporaryDirectory(dir="/tmp") as home:  # short, because Ray keeps Unix sockets in it
        env = build_subprocess_environment(
            HOME=home, PYTHONPATH=python_path, READ_LOG=str(directory / "reads"), RAY_AUTH_TOKEN="0" * 64
        )
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}
        env.pop("GLOO_SOCKET_IFNAME", None)
        result = run_command(*UNSHARE, "sh", "-c", script, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return directory


def read_log(path):
    """Image indices by (host, rank). The generated images are numbered with the labelled ones first."""
    indices = defaultdict(set)
    for host, rank, name in map(str.split, path.read_text().splitlines()):
        indices[host, rank].add(int(Path(name).stem))
    return indices


def test_two_ranks_on_two_hosts_read_disjoint_shards_that_cover_the_unlabeled_images(directory):
    reads = {key: indices for key, indices in read_log(directory / "two.reads").items() if key[1] != "None"}
    assert sorted(host for host, _ in reads) == ["first", "second"]
    shards = [{index for index in indices if index >= LABELED_COUNT} for indices in reads.values()]
    assert sorted(map(len, shards)) == [3, 4]
    assert shards[0] | shards[1] == set(range(LABELED_COUNT, LABELED_COUNT + UNLABELED_COUNT))
    metrics = json.loads((directory / "two/metrics.json").read_text())
    assert next(stage["steps"] for stage in metrics["stages"] if stage["method"] == "label-pool") == UNLABELED_COUNT


def test_a_large_labeled_set_is_sharded_and_still_counted_and_fingerprinted_whole(directory):
    first, second = (indices for (_, rank), indices in read_log(directory / "two.reads").items() if rank != "None")
    counts = json.loads((directory / "two/metrics.json").read_text())["images"]
    assert (counts["train"] + counts["held_out"], counts["unlabeled"]) == (LABELED_COUNT, UNLABELED_COUNT)
    assert counts["train"] >= 64 and len(first & second) <= counts["held_out"]
    # The last stage also trains on the validation split.
    assert len(load_training_fingerprints(directory / "two")) == LABELED_COUNT


def test_a_worker_has_its_images_decoded_on_a_node_with_free_cores(directory):
    reads = read_log(directory / "one.reads")
    (worker_host,) = (host for host, rank in reads if rank == "0")
    other_host = "second" if worker_host == "first" else "first"
    unlabeled_readers = {key for key, indices in reads.items() if max(indices) >= LABELED_COUNT}
    assert reads[other_host, "None"] and unlabeled_readers <= {(other_host, "None")}
