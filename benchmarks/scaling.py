"""Measure how training scales with the worker count and the unlabelled image count, and the loader's throughput.

python benchmarks/scaling.py OUT
"""

import argparse
import itertools
import os
import time
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import psutil
from measure import configure_server_environment, print_row, time_command, time_training
from support import TINY_OPTIONS
from support.faults import BackgroundCommand, find_processes
from support.servers import kill_process_tree, start_ray_head

from raypipe.config import AugmentConfig
from raypipe.data.datasets.synthetic import write_dataset
from raypipe.data.images.near_duplicates import stack_fingerprints
from raypipe.data.images.preprocessing import PreprocessingConfig
from raypipe.data.loading.crops import CropExtractor, CropSource
from raypipe.data.loading.sampler import IMAGES_PER_TASK, MAX_READERS_PER_TASK, CropBatchSampler
from raypipe.storage import filesystem
from raypipe.utils.prefetch import map_with_prefetch

BATCH_SIZE_AND_STEPS_BY_RECIPE = {"rucs": (2, 10), "supervised": (4, 80)}  # batch size per worker, and step count


def benchmark_worker_scaling(output_directory):
    """The cluster declares as many CPUs as there are workers, so each has one thread."""
    rates = {}
    for worker_count in (1, 2):
        with start_ray_head(f"--num-cpus={worker_count}") as env:
            for recipe, (crop_count, step_count) in BATCH_SIZE_AND_STEPS_BY_RECIPE.items():
                settings = [
                    f"train.batch={crop_count * worker_count}",
                    f"train.unlabeled_batch={crop_count * worker_count}",
                    "data.held_out=0",
                ]
                settings += ["model.boundary_enhancement=false", "train.frozen_encoder=0"]
                options = ["--recipe", recipe, "--steps", step_count, "--workers", worker_count]
                options += [f"--set={setting}" for setting in settings]
                command = "train", output_directory / "data", "--out", output_directory / f"{recipe}-{worker_count}"
                run_metrics = time_command(*command, *options, env=env)[1]
                rates[recipe, worker_count] = rate = (
                    crop_count * worker_count / run_metrics["stages"][0]["seconds_per_step"]
                )
                print_row(
                    recipe=recipe, workers=worker_count, labeled_crops_a_second=rate, speed=rate / rates[recipe, 1]
                )


def benchmark_unlabeled_scaling(output_directory, image_counts):
    """The unlabelled files are hard links to 64 images, to save disk space. Nothing caches them by content."""
    source_paths = sorted((output_directory / "data/images").iterdir())[8:]
    for image_count in image_counts:
        (unlabeled_directory := output_directory / f"pool-{image_count}").mkdir()
        for index in range(image_count):
            os.link(source_paths[index % len(source_paths)], unlabeled_directory / f"{index}.png")
        options = "--unlabeled", unlabeled_directory, "--recipe", "unimatch", "--steps", 50, "--set", "data.held_out=0"
        run_metrics = time_training(output_directory / "data", output_directory / f"run-{image_count}", *options)
        cost_metrics = {key: run_metrics[key] for key in ("first_step_seconds", "peak_gb")}
        print_row(pool=image_count, seconds_per_step=run_metrics["stages"][-1]["seconds_per_step"], **cost_metrics)


def measure_manifest_memory(output_directory, image_count):
    """Each rank's private memory once it trains, less that of a run with 64 unlabelled images."""
    source_paths = sorted((output_directory / "data/images").iterdir())[8:]
    (unlabeled_directory := output_directory / "unlabeled").mkdir()
    for index in range(image_count):
        os.link(source_paths[index % len(source_paths)], unlabeled_directory / f"{index}.png")
    with start_ray_head("--num-cpus=4") as env:

        def measure_megabytes(worker_count, *options):
            name = output_directory / f"memory-{worker_count}-{len(options)}"
            arguments = [
                "train",
                output_directory / "data",
                "--out",
                name,
                "--workers",
                worker_count,
                *options,
                *TINY_OPTIONS,
            ]
            command = BackgroundCommand(arguments, env, f"{name}.log").start()
            assert command.wait_for_output("Training on"), command.output
            rank_processes = find_processes(psutil.Process(), "ray::RayTrainWorker")
            megabytes = max(process.memory_full_info().uss for process in rank_processes) / 1e6
            kill_process_tree(command.process)
            psutil.wait_procs(rank_processes)
            return megabytes

        baseline = measure_megabytes(2)
        for worker_count in (1, 2, 4):
            megabytes = measure_megabytes(worker_count, "--unlabeled", unlabeled_directory) - baseline
            print_row(images=image_count, workers=worker_count, manifest_megabytes_per_rank=megabytes)


def benchmark_loading(output_directory):
    """Time one loader's 384-pixel crops from colour PNGs of one megapixel. A sleep simulates S3's latency."""
    cv2.setNumThreads(0)
    write_dataset(f"{output_directory}/large", labeled_count=0, unlabeled_count=IMAGES_PER_TASK, image_size=1024)
    paths = sorted((output_directory / "large/images").iterdir())
    for path in paths:
        gray_image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        cv2.imwrite(str(path), np.dstack([gray_image, gray_image[::-1], gray_image.T]))
    sources = [CropSource(str(path), "") for path in paths]
    read_bytes = filesystem.read_bytes
    for latency_seconds, reader_count in itertools.product([0, 0.05], [1, MAX_READERS_PER_TASK]):
        extractor = CropExtractor(
            PreprocessingConfig(channels=3, scale=1),
            None,
            AugmentConfig(),
            384,
            0,
            stack_fingerprints([]),
            reader_count,
        )
        with mock.patch.object(
            filesystem,
            "read_bytes",
            lambda uri, latency_seconds=latency_seconds: time.sleep(latency_seconds) or read_bytes(uri),
        ):
            start_time = time.perf_counter()
            start_cpu_time = time.process_time()
            batches = CropBatchSampler(map_with_prefetch).iter_batches(extractor, sources, [], 8, [0])
            crop_count = sum(len(batch["image"]) for batch in itertools.islice(batches, 20))
        rates = {"a_second": time.perf_counter() - start_time, "a_core_second": time.process_time() - start_cpu_time}
        rates = {f"crops_{name}": crop_count / seconds for name, seconds in rates.items()}
        print_row(delay=latency_seconds, readers=reader_count, **rates, megabytes=paths[0].stat().st_size / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new directory")
    parser.add_argument("--pools", nargs="+", type=int, default=[640, 6_400, 64_000])
    parser.add_argument("--only", choices=["workers", "pools", "memory", "loading"])
    arguments = parser.parse_args()
    output_directory = arguments.out.resolve()
    configure_server_environment()
    output_directory.mkdir(parents=True)
    write_dataset(f"{output_directory}/data", labeled_count=8, unlabeled_count=64, image_size=512)
    if arguments.only in (None, "workers"):
        benchmark_worker_scaling(output_directory)
    if arguments.only in (None, "pools"):
        benchmark_unlabeled_scaling(output_directory, arguments.pools)
    if arguments.only in (None, "memory"):
        measure_manifest_memory(output_directory, 1_000_000)
    if arguments.only in (None, "loading"):
        benchmark_loading(output_directory)


if __name__ == "__main__":
    main()
