"""How workers are sized for a cluster. Nothing here starts Ray."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from support import REPOSITORY_ROOT

from raypipe import InputError
from raypipe.distributed.autoscaler import HEAD_RESOURCE, expand_node_types
from raypipe.distributed.resources import select_worker_resources
from raypipe.distributed.torch_backend import find_network_interface
from raypipe.training.plan import WorkerResources

HEAD = {HEAD_RESOURCE: 1}
GPU_NODE = {"CPU": 16, "GPU": 1}


def test_cluster_yaml_gives_gpu_workers_before_any_node_is_up():
    config = yaml.safe_load((REPOSITORY_ROOT / "cluster.yaml").read_text())
    launchable_nodes = expand_node_types(config, [HEAD])
    assert launchable_nodes == [GPU_NODE] * 8
    assert expand_node_types(config, [HEAD, GPU_NODE, GPU_NODE]) == [GPU_NODE] * 6
    assert select_worker_resources([HEAD], launchable_nodes, 2, None) == WorkerResources(
        device="gpu", workers=2, cores=16
    )
    assert select_worker_resources([HEAD], launchable_nodes, None, None).workers == 1
    with pytest.raises(InputError, match="needs 9 GPUs, and the cluster can give 8"):
        select_worker_resources([HEAD], launchable_nodes, 9, None)


def test_a_kuberay_cluster_gives_the_nodes_of_its_worker_groups():
    spec = yaml.safe_load((REPOSITORY_ROOT / "deploy/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": spec})
    assert [(node["CPU"], node["GPU"]) for node in expand_node_types(config, [HEAD])] == [(14, 1)] * 4


def test_a_fixed_cluster_has_no_launchable_nodes_and_undeclared_resources_are_unknown():
    assert expand_node_types({}, [HEAD, GPU_NODE]) == []
    assert expand_node_types({"available_node_types": {"worker": {"max_workers": 1}}}, [HEAD]) is None


@pytest.mark.parametrize(
    ("live_cores", "launchable_cores", "worker_count", "max_cores", "expected"),
    [
        ([8], [], None, None, (1, 8)),
        ([8], [], 3, None, (3, 2)),
        ([8, 6], [], None, 4, (4, 3)),
        ([], [16] * 4, 2, None, (2, 16)),
        ([], [16] * 4, 8, 4, (8, 4)),
        ([], [16] * 4, None, 4, (4, 4)),
        ([2], [16], 2, None, (2, 1)),
    ],
)
def test_cpu_workers_use_running_nodes_first(live_cores, launchable_cores, worker_count, max_cores, expected):
    live_nodes = [HEAD, *({"CPU": count} for count in live_cores)]
    worker_resources = select_worker_resources(
        live_nodes, [{"CPU": count} for count in launchable_cores], worker_count, max_cores
    )
    assert (worker_resources.workers, worker_resources.cores) == expected


@given(st.lists(st.integers(1, 32), max_size=4), st.lists(st.integers(1, 32), min_size=1, max_size=4), st.data())
def test_the_selected_workers_always_fit_the_nodes(live_cores, launchable_cores, data):
    worker_count = data.draw(st.integers(1, sum(live_cores + launchable_cores)))
    live_nodes, launchable_nodes = ([{"CPU": count} for count in counts] for counts in (live_cores, launchable_cores))
    worker_resources = select_worker_resources(
        live_nodes, launchable_nodes, worker_count, data.draw(st.sampled_from([None, 4]))
    )
    assert (
        sum(count // worker_resources.cores for count in live_cores + launchable_cores)
        >= worker_resources.workers
        == worker_count
    )


def test_an_interface_is_found_by_its_address():
    assert find_network_interface("127.0.0.1").lower().startswith("lo")
    assert find_network_interface("203.0.113.7") is None
