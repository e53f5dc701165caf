"""Inject faults at seeded random times, on a Ray cluster of three nodes on this machine, with SeaweedFS as S3.

python benchmarks/survival.py OUT --runs 5 --kills 4

Each row ends in `whole`: whether the result passed every check.
"""

import argparse
import json
import os
import random
import time
from contextlib import suppress
from pathlib import Path

from measure import configure_server_environment, print_row
from support import TINY_OPTIONS, write_video
from support.faults import BackgroundCommand, start_multi_node_cluster, wait_until
from support.froth import generate_bubbles, render_froth
from support.servers import S3_CREDENTIALS, start_seaweedfs

import raypipe
from raypipe.data.datasets.synthetic import write_dataset
from raypipe.storage import filesystem
from raypipe.training.checkpoints import get_checkpoint_etag, read_checkpoint

FAULT_TYPES = "worker", "node", "driver", "ctrl-c"
FAULT_TRIGGERS = "any", "checkpoint", "labelling", "final write"
OUTAGE_SECONDS = 30
DATA_URI = "s3://lab/data"


def contains_secret(command, directory):
    secret = S3_CREDENTIALS["AWS_SECRET_ACCESS_KEY"]
    return secret in command.output or any(
        secret.encode() in filesystem.read_bytes(file.uri) for file in filesystem.list_files(directory)
    )


def make_file_counter(directory):
    return lambda: len(filesystem.list_files(f"s3://lab/{directory}"))


def read_summary(name):
    return json.loads(filesystem.read_bytes(f"s3://lab/{name}/summary.json"))


class FaultInjectionBenchmark:
    def __init__(self, cluster, s3_server, output_directory, rng, step_count):
        self.cluster = cluster
        self.s3_server = s3_server
        self.output_directory = output_directory
        self.rng = rng
        self.step_count = step_count

    def inject_fault(self, command, fault_type, actor_name):
        """Kill a worker or a node, or else stop the driver and restart the command."""
        if fault_type in ("worker", "node"):
            if fault_type == "worker":
                with suppress(IndexError):
                    self.rng.choice(self.cluster.list_actor_processes(actor_name)).kill()
            else:
                self.cluster.kill_node(self.rng.randrange(len(self.cluster.nodes)))
                self.cluster.add_node()
            return
        if fault_type == "ctrl-c":
            command.send_sigint()
        else:
            command.kill()
        wait_until(lambda: not self.cluster.list_actor_processes(), 60)
        command.start(*(["--workers", self.rng.choice([1, 2])] if command.arguments[0] == "train" else []))

    def check_clean_exit(self, command, directory):
        command.wait_for_success()
        wait_until(lambda: not self.cluster.list_actor_processes(), 60)
        return not contains_secret(command, directory)

    def run_training(self, name, seed, faults=()):
        run_uri = f"s3://lab/{name}"
        stage_end_times = {}
        injected_faults = []
        start_time = time.monotonic()
        checkpoint_directory = f"{run_uri}/checkpoints"
        options = ("--steps", self.step_count, "--seed", seed, "--workers", 2, *TINY_OPTIONS)
        command = BackgroundCommand(
            ["train", DATA_URI, "--out", run_uri, *options], self.cluster.env, self.output_directory / f"{name}.log"
        ).start()
        for fault_type, trigger in faults:
            if not command.wait_for_output("Training on"):
                break
            previous_etag = get_checkpoint_etag(checkpoint_directory)
            is_triggered = {
                "any": lambda: get_checkpoint_etag(checkpoint_directory) != previous_etag,  # noqa: B023
                "checkpoint": self.cluster.is_uploading_weights,
                "labelling": lambda: filesystem.list_directory(f"{checkpoint_directory}/pseudo-labels-1")[0],
                "final write": lambda: filesystem.list_directory(f"{run_uri}/model")[0],
            }[trigger]
            if not command.wait_until(is_triggered):
                break
            time.sleep(self.rng.uniform(0, 2) * (trigger == "any"))
            if fault_type == "s3":
                with self.s3_server.simulate_outage():
                    time.sleep(OUTAGE_SECONDS)
            else:
                self.inject_fault(command, fault_type, "ray::RayTrainWorker")
            injected_faults.append(f"{fault_type} at {trigger}")
            with suppress(FileNotFoundError):
                stage_end_times = {
                    stage.name: stage.ended for stage in read_checkpoint(checkpoint_directory)[0].finished
                } | stage_end_times
        passed = self.check_clean_exit(command, run_uri)
        metrics = json.loads(filesystem.read_bytes(f"{run_uri}/metrics.json"))
        repeated_stages = [
            stage["name"]
            for stage in metrics["stages"]
            if stage_end_times.get(stage["name"], stage["ended"]) != stage["ended"]
        ]
        passed &= (
            metrics["steps"] == self.step_count
            and not repeated_stages
            and not filesystem.list_files(checkpoint_directory)
        )
        miou = raypipe.evaluate(run_uri, self.output_directory / "test")["miou"]
        print_row(
            run=name, seed=seed, faults=injected_faults, miou=miou, seconds=time.monotonic() - start_time, whole=passed
        )

    def run_command_with_faults(self, name, command_arguments, actor_name, get_progress, is_output_valid):
        command = BackgroundCommand(
            [name, *command_arguments], self.cluster.env, self.output_directory / f"{name}.log"
        ).start()
        injected_faults = []
        for fault_type in self.rng.sample(FAULT_TYPES[:2], 1) + self.rng.sample(FAULT_TYPES[2:], 1):
            previous_progress = get_progress()
            if command.wait_until(lambda: get_progress() != previous_progress):  # noqa: B023
                self.inject_fault(command, fault_type, actor_name)
                injected_faults.append(fault_type)
        print_row(
            run=name,
            faults=injected_faults,
            whole=self.check_clean_exit(command, f"s3://lab/{name}") and is_output_valid(),
        )

    def run_other_commands(self):
        write_dataset("s3://lab/many", labeled_count=0, unlabeled_count=200, seed=2)
        options = "s3://lab/reference", "s3://lab/many", "--out", "s3://lab/predict", "--workers", 2
        self.run_command_with_faults(
            "predict",
            options,
            "ray::MapWorker",
            make_file_counter("predict/masks"),
            lambda: read_summary("predict")["images"] == 200,
        )

        video = write_video(
            self.output_directory / "cell.avi", [render_froth(generate_bubbles(seed)) for seed in range(200)]
        )
        filesystem.write_bytes("s3://lab/cell.avi", Path(video).read_bytes())
        options = "s3://lab/cell.avi", "--out", "s3://lab/weak-label", "--workers", 2, "--set", "weak.sam=none"
        count_labels = make_file_counter("weak-label/objects")
        self.run_command_with_faults(
            "weak-label",
            options,
            "ray::MapWorker",
            count_labels,
            lambda: raypipe.check("s3://lab/weak-label")["weak"] == 200,
        )

        def count_finished_runs():
            with suppress(FileNotFoundError):
                return sum(
                    len(trial["outcomes"])
                    for trial in json.loads(filesystem.read_bytes("s3://lab/tune/sweep.json"))["trials"]
                )
            return 0

        options = DATA_URI, "--out", "s3://lab/tune", "--trials", 4, "--steps", 40, *TINY_OPTIONS
        self.run_command_with_faults(
            "tune",
            options,
            "ray::TrialTrainable",
            count_finished_runs,
            lambda: [trial["status"] for trial in read_summary("tune")["trials"]] == ["finished"] * 4,
        )

        def list_checkpoint_etags():
            return [
                file.etag
                for file in filesystem.list_files("s3://lab/retrain")
                if file.path.endswith("checkpoint.safetensors")
            ]

        options = DATA_URI, "--registry", "s3://lab/retrain", "--steps", 60, *TINY_OPTIONS
        self.run_command_with_faults(
            "retrain",
            options,
            "ray::RayTrainWorker",
            list_checkpoint_etags,
            lambda: len(raypipe.registry("list", "s3://lab/retrain")) == 1,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new directory, for the logs")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--kills", type=int, default=4, help="in each run")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    parser.add_argument("--only", choices=["train", "others"])
    arguments = parser.parse_args()
    output_directory = arguments.out.resolve()
    rng = random.Random(arguments.seed)
    configure_server_environment()
    output_directory.mkdir(parents=True)
    write_dataset(f"{output_directory}/test", labeled_count=16, unlabeled_count=0, image_size=128, seed=1)

    with start_seaweedfs("lab") as s3_server:
        os.environ |= s3_server.env_vars
        write_dataset(DATA_URI, labeled_count=10, unlabeled_count=200, image_size=128)
        with start_multi_node_cluster(2) as cluster:
            benchmark = FaultInjectionBenchmark(cluster, s3_server, output_directory, rng, arguments.steps)
            benchmark.run_training("reference", 0)
            if arguments.only != "others":
                benchmark.run_training("outage", 1, [("s3", "any")])
                fault_count = arguments.runs * arguments.kills
                fault_types = rng.sample((FAULT_TYPES * fault_count)[:fault_count], fault_count)
                for run_index in range(arguments.runs):
                    triggers = [
                        FAULT_TRIGGERS[index * len(FAULT_TRIGGERS) // arguments.kills]
                        for index in range(arguments.kills)
                    ]
                    benchmark.run_training(
                        f"faulty-{run_index}", 0, zip(fault_types[run_index :: arguments.runs], triggers, strict=True)
                    )
            if arguments.only != "train":
                benchmark.run_other_commands()


if __name__ == "__main__":
    main()
