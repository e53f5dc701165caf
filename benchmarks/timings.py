"""Time every command through the command line, from Python and as a job, on a small and a large generated input.

python benchmarks/timings.py OUT

Python's times are of calls in one process, which has done its imports and has its own Ray running. A job's are from
`ray job submit` to its end, on a head that is already up.
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from measure import configure_server_environment, print_row
from support import REPOSITORY_ROOT, write_video
from support.froth import generate_bubbles, render_froth
from support.servers import start_ray_head

import raypipe
from raypipe.data.datasets.synthetic import write_dataset
from raypipe.distributed.cluster import connect_to_cluster

# The labelled image count, the unlabelled image count, the image size and the video's frame count.
INPUT_SIZES = {"small": (8, 8, 256, 2), "large": (40, 160, 1024, 8)}
JOB_SCRIPTS = {
    "train": "self_train",
    "predict": "predict",
    "weak-label": "weak_label",
    "tune": "tune",
    "retrain": "retrain",
}


def iter_commands(input_directory, output_directory):
    """Yield the name, arguments and options of each command, in dependency order."""
    data_directory = input_directory / "data"
    run_directory = output_directory / "run"
    yield "check", [data_directory], {}
    yield "train", [data_directory], {"out": run_directory, "steps": 10}
    yield "evaluate", [run_directory, data_directory], {}
    yield "predict", [run_directory, data_directory / "images"], {"out": output_directory / "predicted"}
    yield "measure", [data_directory / "masks"], {"out": output_directory / "measured"}
    yield "suggest", [run_directory, data_directory], {}
    yield "export", [run_directory], {"out": output_directory / "model.onnx"}
    yield "weak-label", [input_directory / "cell.avi"], {"out": output_directory / "weak"}
    yield "stability", [input_directory / "cell.avi", output_directory / "weak"], {}
    yield "tune", [data_directory], {"out": output_directory / "sweep", "trials": 2, "steps": 6}
    yield "registry", ["add", output_directory / "registry", run_directory], {}
    yield "retrain", [data_directory], {"registry": output_directory / "registry"}  # the dataset is unchanged


def format_arguments(arguments, options):
    return [
        str(argument)
        for argument in (*arguments, *(argument for key, value in options.items() for argument in (f"--{key}", value)))
    ]


def call_cli(name, arguments, options):
    subprocess.run(["raypipe", name, *format_arguments(arguments, options)], check=True, capture_output=True)


def call_python_api(name, arguments, options):
    getattr(raypipe, name.replace("-", "_"))(*arguments, **options)


def submit_job(head_env, name, arguments, options):
    submit_command = ["ray", "job", "submit", "--working-dir", ".", "--", f"jobs/{JOB_SCRIPTS[name]}.py"]
    subprocess.run(
        [*submit_command, *format_arguments(arguments, options)],
        check=True,
        capture_output=True,
        env=head_env,
        cwd=REPOSITORY_ROOT,
    )


def time_all_commands(root_directory, interface, invoke):
    for size in INPUT_SIZES:
        seconds = {}
        for name, arguments, options in iter_commands(root_directory / size, root_directory / size / interface):
            start_time = time.perf_counter()
            if interface != "job" or name in JOB_SCRIPTS:
                invoke(name, arguments, options)
                seconds[name] = round(time.perf_counter() - start_time, 1)
            elif name == "registry":
                call_python_api(name, arguments, options)
        print_row(interface=interface, size=size, **seconds)


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    root_directory = Path(sys.argv[1]).resolve()
    configure_server_environment()
    root_directory.mkdir(parents=True)
    for size, (labeled_count, unlabeled_count, image_size, frame_count) in INPUT_SIZES.items():
        write_dataset(f"{root_directory}/{size}/data", labeled_count, unlabeled_count, image_size, seed=7)
        write_video(
            root_directory / size / "cell.avi", [render_froth(generate_bubbles(seed)) for seed in range(frame_count)]
        )
    time_all_commands(root_directory, "cli", call_cli)
    with start_ray_head(f"--num-cpus={os.cpu_count()}", include_dashboard=True) as head_env:
        time_all_commands(root_directory, "job", partial(submit_job, head_env))
    for name in raypipe.__all__:
        getattr(raypipe, name)
    with connect_to_cluster():
        time_all_commands(root_directory, "python", call_python_api)


if __name__ == "__main__":
    main()
