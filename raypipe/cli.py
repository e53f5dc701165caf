"""The command line. Each command is a thin call of the function of the same name in `raypipe`."""

import io
import json
import os
import shlex
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

import raypipe
from raypipe.distributed.job_directory import use_stable_working_directory
from raypipe.errors import Failure, InputError
from raypipe.report import text
from raypipe.utils.logging import configure_logging

_START_TIME = time.time()  # before torch is imported, because --minutes covers the whole command
RESUMABLE_COMMANDS = ("predict", "retrain", "train", "tune", "weak_label")

app = typer.Typer(
    description="Segmentation models from a few labelled images and many unlabelled ones. Paths may be S3 URIs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
registry_app = typer.Typer(
    description="List, add and restore versions of a model.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(registry_app, name="registry")

Run = Annotated[str, Argument(metavar="RUN", description="The --out of `train`, a model directory, or a registry.")]
DataArgument = Annotated[str | None, Argument(metavar="DATA", description="A directory with images/ and masks/.")]
OutputOption = Annotated[str, Option(description="The directory to write to.")]
Images = Annotated[str | None, Option(description="The images, if not DATA/images.")]
Masks = Annotated[str | None, Option(description="A directory of masks or annotations, or one annotation file.")]
Unlabeled = Annotated[str | None, Option(description="More unlabelled images, if not DATA/unlabeled.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", description="Change a setting; repeatable.")
]
Local = Annotated[bool, Option("--local", description="Work in this process, without Ray.")]
ImageInput = Annotated[str, Argument(metavar="IMAGES", description="An image, a video or a directory.")]
PixelSize = Annotated[str | None, Option(description="Like 0.5um, in place of the files' own tags.")]
Tta = Annotated[bool, Option("--tta", description="Average flips, rotations and scales: eight times the work.")]
FrameStride = Annotated[int, Option(metavar="N", description="Take frames 0, N, 2N, ... of a video.")]
ActorCount = Annotated[int | None, Option(description="Ray actors; by default one for each GPU, or each four cores.")]
Recipe = Annotated[
    str,
    Option(description="auto, supervised, self-training, mean-teacher, rucs, unimatch, wheat, froth, or a YAML file."),
]
Minutes = Annotated[float | None, Option(description="Wall time of the whole command; 10 for the default recipe.")]
Steps = Annotated[int | None, Option(description="Steps over all stages, in place of --minutes.")]
WorkerCount = Annotated[int | None, Option(description="By default one for each GPU, or one on all cores.")]
FoldCount = Annotated[int | None, Option(metavar="K", description="Cross-validate, and save an ensemble.")]
RegistryUri = Annotated[str, Argument(metavar="URI", description="The registry: a directory, or an s3:// URI.")]
Json = Annotated[bool, Option("--json", description="Print the result as JSON.")]


@app.command()
def check(
    context: Context,
    data: DataArgument = None,
    images: Images = None,
    masks: Masks = None,
    unlabeled: Unlabeled = None,
    sheet: Annotated[
        str | None, Option(description="A PNG file for the contact sheet; by default a temporary one.")
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Describe a dataset, and list all that would stop or degrade training."""
    result = _run_command(context, text.format_check_result)
    errors = [issue["message"] for issue in result["problems"] if issue["level"] == "error"]
    if errors:
        raise InputError("\n\n".join(errors) if as_json else "\nTraining would stop on the errors above.")


@app.command()
def train(
    context: Context,
    out: OutputOption,
    data: DataArgument = None,
    recipe: Recipe = "auto",
    minutes: Minutes = None,
    steps: Steps = None,
    workers: WorkerCount = None,
    seed: int | None = None,
    init: Annotated[str | None, Option(metavar="RUN", description="Start from this model.")] = None,
    folds: FoldCount = None,
    local: Local = False,
    images: Images = None,
    masks: Masks = None,
    unlabeled: Unlabeled = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Train a model. Repeating the command resumes it."""
    _run_command(context, started=_START_TIME)


@app.command()
def predict(
    context: Context,
    run: Run,
    images: ImageInput,
    out: OutputOption,
    pixel_size: PixelSize = None,
    every: FrameStride = 1,
    tta: Tta = False,
    csv: Annotated[
        bool, Option("--csv", description="Also write each mask as a headerless grid of class ids.")
    ] = False,
    workers: ActorCount = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Write masks, measured objects and a report. Repeating the command skips finished images."""
    _run_command(context)


@app.command()
def measure(
    context: Context,
    masks: Annotated[
        str, Argument(metavar="MASKS", description="A mask, a directory of them, DATA, or the --out of `predict`.")
    ],
    out: OutputOption,
    pixel_size: PixelSize = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Measure the objects in masks, and write tables and a report."""
    _run_command(context)


@app.command()
def suggest(
    context: Context,
    run: Run,
    images: ImageInput,
    n: Annotated[int, Option("-n", description="How many images to choose.")] = 10,
    out: Annotated[str | None, Option(description="A new directory, for copies of the images with pre-labels.")] = None,
    format: Annotated[str, Option(description="Of the pre-labels: labelme or cvat.")] = "labelme",
    candidates: Annotated[int, Option(description="Number of candidate images, sampled evenly.")] = 500,
    pixel_size: PixelSize = None,
    as_json: Json = False,
) -> None:
    """List the images most worth labelling next: uncertain, and unlike each other."""
    _run_command(context, lambda suggestions: "\n".join(suggestion["source"] for suggestion in suggestions))


@app.command()
def weak_label(
    context: Context,
    images: ImageInput,
    out: Annotated[str, Option(metavar="DATA", description="The dataset to write.")],
    boxes: Annotated[
        str | None, Option(description="Rough boxes for some frames: an annotation file, or a directory.")
    ] = None,
    detector: Annotated[
        str | None,
        Option(description="For the other frames: fcos (the default) or yolov8n to train, or a trained file."),
    ] = None,
    every: FrameStride = 1,
    pixel_size: PixelSize = None,
    workers: ActorCount = None,
    local: Local = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Make labels to train on from a few rough boxes, or from none. Repeating the command skips finished frames."""
    _run_command(context)


@app.command()
def stability(
    context: Context,
    video: Annotated[str, Argument(metavar="VIDEO", description="A video, or a directory of videos or frames.")],
    masks: Annotated[
        str, Argument(metavar="MASKS", description="The --out of `predict` or `weak-label`, or a directory of masks.")
    ],
    raft: Annotated[
        str | None, Option(metavar="FILE", description="Weights of RAFT, to use it for optical flow.")
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Score how temporally consistent and complete the masks of a video are, without labels."""
    _run_command(context, text.format_stability_scores)


@app.command()
def export(
    context: Context, run: Run, out: Annotated[str, Option(metavar="FILE.onnx", description="The file to write.")]
) -> None:
    """Write the network as ONNX, with how to prepare its input and read its output."""
    _run_command(context)


@app.command()
def evaluate(
    context: Context,
    run: Run,
    data: DataArgument = None,
    images: Images = None,
    masks: Masks = None,
    tta: Tta = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Score a model against ground-truth masks."""
    _run_command(context, text.format_scores)


@app.command()
def tune(
    context: Context,
    out: OutputOption,
    data: DataArgument = None,
    space: Annotated[
        str, Option(metavar="FILE", description="A YAML file, or joint, pseudo_labels or rucs.")
    ] = "joint",
    trials: Annotated[int, Option(description="How many settings to try; the defaults are the first.")] = 12,
    minutes: Annotated[
        float | None, Option(description="Wall time of the whole sweep, which the trials are fitted to.")
    ] = None,
    steps: Annotated[
        int | None, Option(description="The length of one full-length trial; by default the recipe's.")
    ] = None,
    workers: Annotated[int, Option(description="For each trial.")] = 1,
    parallel: Annotated[
        int | None, Option(description="Trials at a time; by default as many as its running nodes hold.")
    ] = None,
    seed: int | None = None,
    images: Images = None,
    masks: Masks = None,
    unlabeled: Unlabeled = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Search for better settings, and write them as a recipe. Repeating the command resumes it."""
    _run_command(context, started=_START_TIME)


@app.command()
def retrain(
    context: Context,
    registry: Annotated[
        str, Option(metavar="URI", description="A directory or s3:// URI for the versions of the model.")
    ],
    data: DataArgument = None,
    every: Annotated[
        str | None, Option(metavar="6h", description="Keep running, and poll for new data at this interval.")
    ] = None,
    min_new: Annotated[int, Option(metavar="N", description="New images or changed labels that start a run.")] = 1,
    force: Annotated[bool, Option("--force", description="Train once even if nothing is new.")] = False,
    cold: Annotated[bool, Option("--cold", description="Start from scratch, as for another network.")] = False,
    renew_held_out: Annotated[bool, Option("--renew-held-out", description="Choose the evaluation set again.")] = False,
    recipe: Recipe = "auto",
    minutes: Minutes = None,
    steps: Steps = None,
    workers: WorkerCount = None,
    seed: int | None = None,
    init: Annotated[str | None, Option(metavar="RUN", description="Start the first version from this model.")] = None,
    folds: FoldCount = None,
    local: Local = False,
    images: Images = None,
    masks: Masks = None,
    unlabeled: Unlabeled = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Train on what is new since the registry's current model, and replace it if the result is no worse."""

    def print_result(result: Any) -> None:
        if as_json:
            print(json.dumps(result, indent=None if every else 2), flush=True)

    _call_function(context, started=_START_TIME, on_result=print_result)


@registry_app.command("list")
def list_versions(context: Context, uri: RegistryUri, as_json: Json = False) -> None:
    """Show every version, with its score and why it was accepted or rejected."""
    _run_command(context, text.format_versions, action="list")


@registry_app.command("add")
def add_version(context: Context, uri: RegistryUri, run: Run, as_json: Json = False) -> None:
    """Add a trained model. It becomes current if it is the first, or no worse than the current one."""
    _run_command(context, action="add")


@registry_app.command()
def rollback(
    context: Context,
    uri: RegistryUri,
    to: Annotated[int | None, Option(metavar="VERSION", description="Any version; by default the one before.")] = None,
    as_json: Json = False,
) -> None:
    """Make an earlier version current again."""
    _run_command(context, action="rollback")


@app.command()
def demo(context: Context, out: OutputOption, local: Local = False) -> None:
    """Generate images, then train, predict and score. Needs no downloads."""
    _run_command(context, text.format_scores)


def _run_command(context: Context, format_result: Callable[[Any], str] | None = None, **arguments: Any) -> Any:
    """Call the command's function, and print its result: as JSON with `--json`, else through `format_result`."""
    result = _call_function(context, **arguments)
    if context.params.get("as_json"):
        print(json.dumps(result, indent=2))
    elif format_result:
        print(format_result(result))
    return result


def _call_function(context: Context, **arguments: Any) -> Any:
    """Call the function of `raypipe` that has the command's name, with the parsed options and `arguments`."""
    function_name = str(context.find_root().invoked_subcommand).replace("-", "_")
    arguments |= context.params
    arguments.pop("as_json", None)
    if "overrides" in arguments:
        arguments["set"] = arguments.pop("overrides") or ()
    try:
        return getattr(raypipe, function_name)(**arguments)
    except KeyboardInterrupt:
        if function_name not in RESUMABLE_COMMANDS:
            raise
        print("Interrupted. Repeat the command to resume it.", file=sys.stderr)
        raise typer.Exit(1) from None


def main(arguments: list[str] | None = None) -> None:
    """Run the command line on `arguments`, by default `sys.argv[1:]`, and exit."""
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names of classes and files may not fit the locale
    try:
        app(arguments, prog_name="raypipe")
    except (InputError, Failure) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def job(command: str, output: str = "--out") -> None:
    """Run a command as a Ray job: with the script's arguments, or else with those in the environment.

    Args:
        command: The name of a subcommand, such as "train".
        output: The option that receives `RAYPIPE_OUT`.
    """
    arguments = sys.argv[1:]
    if not arguments:
        data = os.environ.get("RAYPIPE_DATA")
        out = os.environ.get("RAYPIPE_OUT")
        if not (data and out):
            print(
                "Give the job its arguments, or set RAYPIPE_DATA and RAYPIPE_OUT in the cluster's or the job's "
                f"environment. For example:\n  ray job submit --working-dir . -- {sys.argv[0]} s3://lab/data {output} s3://lab/run",
                file=sys.stderr,
            )
            sys.exit(2)
        arguments = [data, output, out, *shlex.split(os.environ.get("RAYPIPE_OPTIONS", ""))]
    with use_stable_working_directory():
        main([command, *arguments])
