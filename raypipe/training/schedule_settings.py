"""Estimate the step time, and resolve the `auto` settings of the schedule: rounds, EMA decay, refit, label weight."""

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from raypipe.data.datasets.manifest import Manifest
from raypipe.errors import InputError
from raypipe.models.spec import Network
from raypipe.training.config_resolver import ConfigResolver
from raypipe.training.plan import WorkerResources
from raypipe.utils.device import DeviceContext
from raypipe.utils.formatting import format_count

# Approximate sustained throughput. It only sizes the plan: under a time budget, the elapsed time ends each stage.
CPU_CORE_FLOPS = {"bf16": 2.4e11, "float32": 6e10}
GPU_FLOPS = 4e13
MIN_STEP_SECONDS = 0.03
PROFILING_INPUT_SIZE = 64

# Supervised training has approximately converged after both this many steps and this many epochs.
SUPERVISED_CONVERGENCE_STEPS = 700
SUPERVISED_CONVERGENCE_EPOCHS = 30
# The rounds' minimum fraction of the budget, by the ratio of the steps to convergence to the budget's steps.
# It decreases, because a teacher that is far from convergence generates poor pseudo-labels.
MIN_ROUNDS_FRACTION_BY_STEP_RATIO = {2: 0.35, 4: 0.15}
MAX_ROUNDS_FRACTION = 0.8
MAX_ROUND_COUNT = 5
# Lengths of a round, in supervised steps.
TARGET_ROUND_STEPS = 750
MIN_ROUND_STEPS = 150
REINITIALIZED_ROUND_STEPS = 10_000
# With more labelled images, a validation score of the final weights matters more than a few more training images.
MAX_IMAGES_FOR_REFIT = 200
# Within this range of weights, the ground-truth labels get as many crops as all weak labels together.
GROUND_TRUTH_WEIGHT_RANGE = (3, 30)


def estimate_step_seconds(network: Network, resolver: ConfigResolver, resources: WorkerResources) -> float:
    """Estimate the duration of a supervised step from the FLOP count of a forward pass."""
    with FlopCounterMode(display=False) as flop_counter, torch.no_grad():
        try:
            network.eval()(torch.zeros(1, network.spec.channels, PROFILING_INPUT_SIZE, PROFILING_INPUT_SIZE))
        except (AssertionError, RuntimeError) as error:
            raise InputError(
                f"The encoder {resolver.get_value('model.encoder')} does not take images of any size ({error}). "
                "Choose another, such as --set model.encoder=convnext_tiny"
            ) from None
    # A step's cost in forward passes. A frozen encoder needs no backward pass.
    forward_pass_count = 3 if resolver.get_value("train.encoder_rate") else 1.3
    area_ratio = (resolver.get_value("train.crop") / PROFILING_INPUT_SIZE) ** 2
    step_flops = forward_pass_count * flop_counter.get_total_flops() * area_ratio * resolver.get_value("train.batch")
    # CPU workers are assumed to have the driver's type of CPU, which they usually do.
    precision = DeviceContext.create(torch.device("cpu"), resolver.get_value("train.precision")).precision
    worker_throughput = GPU_FLOPS if resources.device == "gpu" else CPU_CORE_FLOPS[precision] * resources.cores
    return max(MIN_STEP_SECONDS, step_flops / worker_throughput / resources.workers)


def resolve_rounds(resolver: ConfigResolver, manifest: Manifest, budget_steps: float, scale: float) -> None:
    """Resolve the number of self-training rounds, and their fraction of the budget."""
    if not resolver.config.round:
        resolver.config = resolver.config.with_overrides({"pseudo_labels.rounds": 0})
    elif resolver.get_value("pseudo_labels.rounds") and not manifest.filter_by_split("unlabeled"):
        resolver.override_value("pseudo_labels.rounds", 0, "there are no unlabelled images")
    if not resolver.get_value("pseudo_labels.rounds"):
        resolver.set_default("pseudo_labels.share", 0.5)
        return

    supervised_steps = _estimate_convergence_steps(resolver, manifest, scale)
    step_ratio = supervised_steps / budget_steps
    step_ratios = list(MIN_ROUNDS_FRACTION_BY_STEP_RATIO)
    min_fractions = list(MIN_ROUNDS_FRACTION_BY_STEP_RATIO.values())
    shortest_round_fraction = min(max(min_fractions), MIN_ROUND_STEPS / budget_steps)
    min_fraction = max(float(np.interp(step_ratio, step_ratios, min_fractions)), shortest_round_fraction)
    default_fraction = round(float(np.clip(1 - step_ratio, min_fraction, MAX_ROUNDS_FRACTION)), 2)
    reason = (
        f"supervised training needs about {_format_approximate_count(supervised_steps)} steps; "
        f"the budget allows {_format_approximate_count(budget_steps)}"
    )
    rounds_fraction = resolver.resolve_auto("pseudo_labels.share", default_fraction, reason)

    if any(stage.start == "fresh" for stage in resolver.config.round):
        round_steps = REINITIALIZED_ROUND_STEPS
        reason = "a reinitialised student needs a long round"
    else:
        round_steps = TARGET_ROUND_STEPS
        reason = "several short rounds score higher than one long round"
    round_count = int(np.clip(round(rounds_fraction * budget_steps / round_steps), 1, MAX_ROUND_COUNT))
    resolver.resolve_auto("pseudo_labels.rounds", round_count, reason)


def resolve_ema_decay(resolver: ConfigResolver, budget_steps: float) -> None:
    stage_steps = budget_steps / (1 + 2 * resolver.get_value("pseudo_labels.rounds"))
    averaged_steps = float(np.clip(stage_steps / 20, 2, 500))
    decay = round(1 - 1 / averaged_steps, 3)
    resolver.resolve_auto("teacher.ema", decay, "averages the weights over about the last 5% of a stage")
    resolver.set_default("train.ema", decay)


def resolve_refit(resolver: ConfigResolver, manifest: Manifest) -> None:
    key = "train.refit"
    validation_count = len(manifest.filter_by_split("held-out"))
    labeled_count = len(manifest.filter_by_split("train", "held-out"))
    if resolver.get_value("train.folds") > 1:
        if resolver.get_value(key):
            resolver.override_value(key, False, "the folds together train on all labels")
    elif not validation_count:
        if resolver.get_value(key):
            resolver.override_value(key, False, "no validation images were split from the training set")
    elif labeled_count <= MAX_IMAGES_FOR_REFIT:
        validation_text = format_count(validation_count, "validation image")
        resolver.resolve_auto(key, True, f"there are few labels, so the last stage also trains on {validation_text}")
    else:
        resolver.resolve_auto(key, False, f"there are more than {MAX_IMAGES_FOR_REFIT} labelled images")


def resolve_ground_truth_weight(resolver: ConfigResolver, manifest: Manifest) -> None:
    """Resolve the sampling weight of images with ground truth, relative to images with weak labels."""
    training_samples = manifest.filter_by_split("train")
    weak_count = sum(sample.weak for sample in training_samples)
    ground_truth_count = len(training_samples) - weak_count
    if weak_count and ground_truth_count:
        weight = int(np.clip(round(weak_count / ground_truth_count), *GROUND_TRUTH_WEIGHT_RANGE))
        reason = (
            f"{format_count(ground_truth_count, 'ground-truth label')} and {format_count(weak_count, 'weak label')}"
        )
        resolver.resolve_auto("train.true_weight", weight, reason)
    resolver.set_default("train.true_weight", 1)


def _estimate_convergence_steps(resolver: ConfigResolver, manifest: Manifest, scale: float) -> float:
    training_samples = manifest.filter_by_split("train")
    pixels_per_epoch = sum(sample.height * sample.width for sample in training_samples) * scale**2
    pixels_per_step = resolver.get_value("train.batch") * resolver.get_value("train.crop") ** 2
    steps: float = max(SUPERVISED_CONVERGENCE_STEPS, SUPERVISED_CONVERGENCE_EPOCHS * pixels_per_epoch / pixels_per_step)
    if any(sample.new for sample in manifest.samples):  # the initial model was already trained on the other labels
        steps *= float(np.mean([sample.new for sample in training_samples]))
    return steps


def _format_approximate_count(count: float) -> str:
    """Format `count` with two significant digits."""
    rounded_count = float(f"{count:.2g}")
    return f"{rounded_count:,.0f}"
