import numpy as np
import pytest
from support import make_texture, write_image_mask_pairs

from raypipe.config import load_config
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.data.datasets.splits import build_manifest
from raypipe.methods import METHODS
from raypipe.models import build_network
from raypipe.training import planner
from raypipe.training.batch_sizes import BatchSizes, compute_batch_sizes
from raypipe.training.plan import WorkerResources

CPU_RESOURCES = WorkerResources(device="cpu", workers=1, cores=2)
GPU_RESOURCES = WorkerResources(device="gpu", workers=8, cores=8)


@pytest.fixture
def resolve_config(tmp_path, monkeypatch):
    # Avoids the download of pretrained weights.
    monkeypatch.setattr(planner, "create_initial_network", lambda spec, config: build_network(spec))

    def create_config(resources, minutes, stripe_width=10, recipe="auto", image_count=4):
        stripes = (np.arange(1200) % (4 * stripe_width) < stripe_width).astype(np.uint8)[:, None].repeat(800, 1)
        write_image_mask_pairs(tmp_path, [stripes] * image_count)
        (tmp_path / "masks/3.png").unlink()
        config = load_config(recipe, {"train.precision": "bf16"}, minutes=minutes)
        scan_result = scan_and_validate_dataset(DatasetUris.from_paths(tmp_path), config.data)
        return planner.create_plan(config, scan_result, build_manifest(scan_result, "auto"), resources)[0].config

    return create_config


@pytest.mark.parametrize(("stripe_width", "scale"), [(3, 1.5), (10, 0.5), (60, 0.25)])
def test_thin_classes_are_upscaled_and_wide_classes_are_downscaled(resolve_config, stripe_width, scale):
    assert resolve_config(CPU_RESOURCES, 3, stripe_width).data.scale == scale


def test_the_plan_grows_with_the_hardware_and_the_time(resolve_config):
    cpu_config = resolve_config(CPU_RESOURCES, 3)
    gpu_config = resolve_config(GPU_RESOURCES, 240)
    assert (cpu_config.model.encoder, cpu_config.train.crop, cpu_config.train.batch) == ("dinov2-small", 192, 4)
    assert (gpu_config.model.encoder, gpu_config.train.crop, gpu_config.train.batch) == ("dinov2-base", 384, 64)
    assert cpu_config.pseudo_labels.rounds == 1 < gpu_config.pseudo_labels.rounds
    assert cpu_config.teacher.ema < 0.99 < gpu_config.teacher.ema


def test_the_pseudo_label_fraction_is_lower_if_the_teacher_is_undertrained(resolve_config):
    assert [resolve_config(CPU_RESOURCES, minutes, 3, image_count=14).pseudo_labels.share for minutes in (3.5, 10)] == [
        0.15,
        0.35,
    ]


def test_a_recipes_batch_is_raised_to_what_the_workers_need(resolve_config):
    assert (
        resolve_config(CPU_RESOURCES, 3, recipe="rucs").train.batch,
        resolve_config(GPU_RESOURCES, 3, recipe="rucs").train.batch,
    ) == (2, 8)


def test_without_a_budget_the_wheat_recipe_has_the_papers_schedule(tmp_path):
    write_image_mask_pairs(tmp_path, [(make_texture(0, (512, 512)) > 128).astype(np.uint8)] * 12)
    for index in range(4, 12):
        (tmp_path / f"masks/{index}.png").unlink()
    config = load_config("wheat", {"model.encoder": "resnet10t", "model.pretrained": False}, folds=2)
    scan_result = scan_and_validate_dataset(DatasetUris.from_paths(tmp_path), config.data)
    plan = planner.create_plan(config, scan_result, build_manifest(scan_result, "auto", fold_count=2), CPU_RESOURCES)[0]
    steps = {stage.name: stage.steps for stage in plan.stages}
    # 40 epochs of 8 images in batches of 8, and 25 epochs of 2 images one at a time.
    assert (steps["student-2.fold-1"], steps["fine-tune-2.fold-2"]) == (40, 50)
    assert (
        plan.config.train.crop,
        plan.config.train.learning_rate,
        plan.get_stage_metadata("fine-tune-1.fold-1").tile,
    ) == (
        512,
        6e-5,
        1024,
    )


@pytest.mark.parametrize(
    ("stage_name", "world_size", "needs_two_crops", "expected"),
    [
        ("teacher", 1, False, BatchSizes(8, 0, 1)),
        ("teacher", 3, True, BatchSizes(3, 0, 9 / 8)),
        ("teacher", 8, True, BatchSizes(2, 0, 2)),
        ("student-1", 8, True, BatchSizes(0, 2, 2)),
        ("fine-tune-1", 8, False, BatchSizes(1, 0, 8)),
    ],
)
def test_the_wheat_recipes_batches_are_divided_among_the_workers(
    wheat_plan, stage_name, world_size, needs_two_crops, expected
):
    stage = next(stage for stage in wheat_plan.stages if stage.name == stage_name)
    assert compute_batch_sizes(wheat_plan, stage, METHODS[stage.method], world_size, needs_two_crops) == expected


@pytest.fixture(scope="module")
def wheat_plan(tmp_path_factory):
    directory = write_image_mask_pairs(tmp_path_factory.mktemp("wheat"), [(make_texture(0) > 128).astype(np.uint8)] * 4)
    (directory / "masks/3.png").unlink()
    config = load_config("wheat", {"model.encoder": "resnet10t", "model.pretrained": False})
    scan = scan_and_validate_dataset(DatasetUris.from_paths(directory), config.data)
    return planner.create_plan(config, scan, build_manifest(scan, "auto"), CPU_RESOURCES)[0]
