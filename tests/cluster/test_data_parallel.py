"""Two ranks over Gloo, compared with a single process."""

import json
import os
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from support import TINY_SETTINGS

from raypipe.config import load_config
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.data.datasets.splits import build_manifest
from raypipe.data.datasets.synthetic import write_dataset
from raypipe.data.labels.schema import IGNORE_INDEX
from raypipe.distributed.torch_backend import find_network_interface
from raypipe.methods.base import Batch
from raypipe.models import build_network
from raypipe.models.serialization import serialize_state_dict
from raypipe.models.spec import NetworkSpec
from raypipe.training.distributed_context import DistributedContext
from raypipe.training.plan import WorkerResources
from raypipe.training.planner import create_plan
from raypipe.training.run_directory import RunDirectory
from raypipe.training.runner import TrainingJob, run_stages
from raypipe.training.trainer import TeacherStudentTrainer
from raypipe.utils.device import DeviceContext
from raypipe.utils.prefetch import map_with_prefetch

CPU = torch.device("cpu")
METHODS = ["supervised", "mean-teacher", "rucs", "pseudo-labels"]


def compute_gradients(method, distributed):
    """Return the gradient from this rank's slice of one global batch, whose halves differ in classes and labels."""
    torch.manual_seed(0)
    network = build_network(NetworkSpec(architecture="be-unet", channels=1, classes=3, boundary_enhancement=True))
    images = torch.randn(2, 4, 1, 32, 32)
    weight = torch.rand(4, 32, 32)
    target = torch.randint(2, (2, 4, 32, 32), dtype=torch.uint8)
    target[:, 0, :20] = IGNORE_INDEX
    target[:, 3, :, :9] = 2
    config = load_config("rucs", {"teacher.noise": 0, "train.encoder_rate": 0})
    trainer = TeacherStudentTrainer(network, config, DeviceContext(CPU, bf16=False), distributed)
    trainer.student.eval()  # frozen normalisation
    for parameter in trainer.teacher.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    trainer.begin_stage(method)
    local_slice = slice(
        distributed.rank * 4 // distributed.world_size, (distributed.rank + 1) * 4 // distributed.world_size
    )
    trainer.train_step(
        Batch(images[0, local_slice], target[0, local_slice]),
        Batch(images[1, local_slice], target[1, local_slice], weight[local_slice]),
        0,
        0,
    )
    return torch.cat([parameter.grad.ravel() for parameter in trainer.student.parameters()])


def compute_linear_gradient(distributed):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 64)
    inputs = torch.randn(8, 64)
    parallel_layer = distributed.wrap_data_parallel(layer, bf16=True)
    parallel_layer(inputs[distributed.rank :: distributed.world_size]).square().mean().backward()
    return layer.weight.grad


def train_by_epochs(distributed, directory):
    """Run a plan for one worker on all ranks, with one labelled and one unlabelled image. Rank 1's shard is empty."""
    plan, manifest, weights = torch.load(directory / "job.pt", weights_only=False)
    manifest = replace(
        manifest, samples=[sample for sample in manifest.samples if sample.mask_uri or distributed.is_main_process]
    )
    run_stages(
        TrainingJob(plan, manifest, RunDirectory(f"{directory}/run"), weights, [], time.time(), 0),
        distributed,
        map_with_prefetch,
        print,
    )


def run_rank(rank, job_directory):
    os.environ["GLOO_SOCKET_IFNAME"] = find_network_interface("127.0.0.1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{job_directory}/rendezvous", rank=rank, world_size=2)
    distributed = DistributedContext.from_process_group(CPU)
    results = {method: compute_gradients(method, distributed) for method in METHODS}
    results["precision"] = distributed.agree_on_precision(DeviceContext(CPU, bf16=rank == 0)).precision
    results["split_counts"] = [distributed.split_count(count, [3, 9][rank]) for count in (0, 1, 8, 100)]
    train_by_epochs(distributed, job_directory)
    if dist.is_nccl_available():
        results["bf16_gradient"] = compute_linear_gradient(
            replace(distributed, gpu_group=dist.new_group())
        )  # Gloo substitutes for NCCL
    torch.save(results, job_directory / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    write_dataset(f"{directory}/data", labeled_count=1, unlabeled_count=1, image_size=64)
    stages = [
        {"name": "teacher", "method": "supervised", "epochs": 16},
        {"name": "labels", "method": "label-pool"},
        {"name": "student", "method": "pseudo-labels", "epochs": 4},
        {"name": "rucs", "method": "rucs", "epochs": 4},
        {"name": "fine-tune", "method": "supervised", "epochs": 8},
    ]
    batch_settings = {"train.batch": 1, "train.unlabeled_batch": 1}
    config = load_config(
        "supervised", {**TINY_SETTINGS, **batch_settings, "stages": stages, "round": [], "data.scale": 1}
    )
    config = config.with_overrides({"train.minutes": None})
    scan = scan_and_validate_dataset(DatasetUris.from_paths(directory / "data"), config.data)
    manifest = build_manifest(scan, "auto")
    plan, network = create_plan(config, scan, manifest, WorkerResources(device="cpu", workers=1, cores=1))
    assert [stage.steps for stage in plan.stages if stage.name != "labels"] == [16, 4, 4, 8]
    torch.save((plan, manifest, serialize_state_dict(network.state_dict())), directory / "job.pt")
    return directory


@pytest.fixture(scope="module")
def rank_results(job_directory):
    torch.multiprocessing.spawn(run_rank, (job_directory,), nprocs=2)
    return [torch.load(job_directory / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("method", METHODS)
def test_two_workers_give_the_gradients_of_one(rank_results, method):
    expected_gradient = compute_gradients(method, DistributedContext(CPU))
    assert expected_gradient.norm() > 0
    for results in rank_results:
        assert (results[method] - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


def test_more_workers_than_crops_or_images_train_the_planned_epochs(rank_results, job_directory):
    metrics = json.loads((job_directory / "run/metrics.json").read_text())
    # The untrained teacher takes two crops on each rank, for BatchNorm. The other stages take one of each kind.
    expected = {"teacher": 16 // 4, "labels": 1, "student": 4 // 2, "rucs": 4 // 2, "fine-tune": 8 // 2}
    assert {stage["name"]: stage["steps"] for stage in metrics["stages"]} == expected
    assert (metrics["images"]["train"], metrics["images"]["unlabeled"]) == (1, 1)


def test_all_ranks_use_float32_if_one_lacks_bf16(rank_results):
    assert [results["precision"] for results in rank_results] == ["float32", "float32"]


def test_a_count_is_split_in_proportion_to_the_ranks_capacities(rank_results):
    assert [results["split_counts"] for results in rank_results] == [[0, 0, 2, 3], [0, 1, 6, 9]]


@pytest.mark.skipif(not dist.is_nccl_available(), reason="torch sends bf16 gradients only in its builds for GPUs")
def test_gradients_are_all_reduced_between_gpus_in_bf16(rank_results):
    first_gradient, second_gradient = (results["bf16_gradient"] for results in rank_results)
    expected_gradient = compute_linear_gradient(DistributedContext(CPU))
    assert torch.equal(first_gradient, second_gradient) and torch.equal(
        first_gradient, first_gradient.bfloat16().float()
    )
    assert (first_gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()
