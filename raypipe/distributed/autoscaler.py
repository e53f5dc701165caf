"""Read which nodes the cluster's autoscaler may add.

Ray has no API for this: no autoscaler writes the config that `get_cluster_config()` reads. The head node has it, as the
file that its monitor process was started with or, under KubeRay, as the RayCluster resource.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

Resources = dict[str, float]

HEAD_RESOURCE = "node:__internal_head__"
MAX_NODE_COUNT = 1024  # KubeRay's default limit is 2**31 - 1


def list_live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def list_launchable_nodes() -> list[Resources] | None:
    """The resources of each node that may still be added. None if the autoscaler's config cannot be read."""
    context = ray.get_runtime_context()
    gcs_port = context.gcs_address.rpartition(":")[2]
    if any(node["NodeID"] == context.get_node_id() and HEAD_RESOURCE in node["Resources"] for node in ray.nodes()):
        config = read_autoscaling_config(gcs_port)
    else:
        task = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(read_autoscaling_config)
        config = ray.get(task.remote(gcs_port))
    return None if config is None else expand_node_types(config, list_live_nodes())


def read_autoscaling_config(gcs_port: str) -> dict[str, Any] | None:
    """Runs on the head node. The config is empty for a cluster of fixed size, and None if it cannot be read."""
    with suppress(OSError):  # another user's file, or a Kubernetes API that denies the request
        for process in psutil.process_iter(["cmdline"]):
            arguments = process.info["cmdline"] or []
            if any(Path(argument).name == "monitor.py" for argument in arguments):
                options = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
                if options.get("--gcs-address", "").endswith(f":{gcs_port}"):
                    path = options.get("--autoscaling-config")
                    return yaml.safe_load(Path(path).expanduser().read_bytes()) if path else {}
        if cluster_name := os.environ.get("RAY_CLUSTER_NAME"):  # KubeRay runs the autoscaler in another container
            from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

            namespace = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text()
            return AutoscalingConfigProducer(cluster_name, namespace)()
    return None


def expand_node_types(config: dict[str, Any], live_nodes: list[Resources]) -> list[Resources] | None:
    """One entry for each node that `config` allows beyond `live_nodes`, largest first.

    None if a node type does not declare its resources.
    """
    worker_nodes = [node for node in live_nodes if HEAD_RESOURCE not in node]
    max_node_count = min(config.get("max_workers", MAX_NODE_COUNT), MAX_NODE_COUNT)
    nodes: list[Resources] = []
    unmatched_sizes = [_get_node_size(node) for node in worker_nodes]
    for name, node_type in config.get("available_node_types", {}).items():
        default_count = 0 if name == config.get("head_node_type") else max_node_count
        for _ in range(min(node_type.get("max_workers", default_count), max_node_count)):
            if not (resources := node_type.get("resources")):
                return None
            if _get_node_size(resources) in unmatched_sizes:
                unmatched_sizes.remove(_get_node_size(resources))
            else:
                nodes.append(resources)
    return sorted(nodes, key=_get_node_size, reverse=True)[: max(0, max_node_count - len(worker_nodes))]


def _get_node_size(node: Resources) -> tuple[float, float]:
    return node.get("GPU", 0), node.get("CPU", 0)
