"""The files that start clusters, checked offline against Ray's, EC2's and Kubernetes' own schemas."""

import re
import shlex
import tomllib

import botocore.session
import kubernetes_validate
import pytest
import typer
import yaml
from botocore.validate import validate_parameters
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from support import REPOSITORY_ROOT

from raypipe.cli import app

PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
PINNED_VERSIONS = dict(
    line.split("==") for line in (REPOSITORY_ROOT / "requirements.lock").read_text().splitlines() if "==" in line
)
PINNED_VERSIONS = {canonicalize_name(name): version for name, version in PINNED_VERSIONS.items()}


def read_yaml(name):
    return yaml.safe_load((REPOSITORY_ROOT / name).read_text())


def parse_command_line(command, arguments):
    return typer.main.get_command(app).commands[command].make_context(command, list(arguments)).params


def validate_in_kubernetes(resource):
    kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


def test_the_aws_cluster_is_valid_and_private_after_merging_rays_defaults():
    config = prepare_config(read_yaml("cluster.yaml"))
    validate_config(config)
    request_schema = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    head_node, gpu_node = (config["available_node_types"][name] for name in ("head", "gpu"))
    for node in (head_node, gpu_node):
        validate_parameters({**node["node_config"], "MinCount": 1, "MaxCount": 1}, request_schema)
        assert node["node_config"]["InstanceType"] in request_schema.members["InstanceType"].enum
        assert node["node_config"]["IamInstanceProfile"]
    assert (
        gpu_node["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot" and "GPU" not in head_node["resources"]
    )
    assert (gpu_node["min_workers"], config["auth_mode"]) == (0, "token")
    commands = " ".join(command for key in config if key.endswith("_commands") for command in config[key])
    assert "--dashboard-host=127.0.0.1" in commands and "0.0.0.0" not in commands and "ray-wheels" not in commands
    assert all((REPOSITORY_ROOT / source).exists() for source in config["file_mounts"].values())


def test_the_rayjob_is_valid_and_has_a_gpu_for_each_worker():
    job = read_yaml("deploy/rayjob.yaml")["spec"]
    cluster = job["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        validate_in_kubernetes({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]})
    autoscaling_config = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "a", "namespace": "b"}, "spec": cluster}
    )
    gpu_count = sum(
        node["resources"].get("GPU", 0) * node["max_workers"]
        for node in autoscaling_config["available_node_types"].values()
    )
    _, script, *arguments = shlex.split(job["entrypoint"])
    assert (REPOSITORY_ROOT / script.removeprefix("/opt/raypipe/")).exists()
    assert (parse_command_line("train", arguments)["workers"], cluster["rayVersion"]) == (
        gpu_count,
        PINNED_VERSIONS["ray"],
    )


def test_the_schedules_run_a_valid_command():
    validate_in_kubernetes(cron_job := read_yaml("deploy/retrain-cronjob.yaml"))
    (container,) = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    line = shlex.split((REPOSITORY_ROOT / "deploy/retrain.cron").read_text().splitlines()[-1].partition(">>")[0])
    for _, command, *arguments in (container["command"], line[5:]):
        assert parse_command_line(command, arguments)["registry"].endswith("lab/registry")


def test_the_docker_context_includes_every_copied_file():
    copied_paths = [
        name
        for line in re.findall(r"^COPY (.*) \S+$", (REPOSITORY_ROOT / "Dockerfile").read_text(), re.M)
        for name in line.split()
    ]
    included_paths = re.findall(r"^!(.*)$", (REPOSITORY_ROOT / ".dockerignore").read_text(), re.M)
    assert sorted(copied_paths) == sorted(included_paths) and all(
        (REPOSITORY_ROOT / name).exists() for name in copied_paths
    )


@pytest.mark.parametrize("group", ["dependencies", "monai", "onnx", "yolo"])
def test_the_lock_file_pins_every_dependency_within_its_range(group):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, (project["optional-dependencies"] | project)[group]):
        assert PINNED_VERSIONS[canonicalize_name(requirement.name)] in requirement.specifier


def test_every_environment_uses_the_python_version_of_the_project():
    assert re.fullmatch(r"3\.\d+", PYTHON_VERSION)
    supported_versions = SpecifierSet(
        tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    )
    assert list(supported_versions.filter(f"3.{minor}" for minor in range(30))) == [PYTHON_VERSION]
    for name in ("Dockerfile", "cluster.yaml", "README.md"):
        assert set(re.findall(r"python[: ]?(3\.\d+)", (REPOSITORY_ROOT / name).read_text())) == {PYTHON_VERSION}


def test_the_aws_cluster_uses_one_availability_zone_of_its_region():
    provider = prepare_config(read_yaml("cluster.yaml"))["provider"]
    assert re.fullmatch(f"{provider['region']}[a-z]", provider["availability_zone"])


def test_the_image_searches_the_driver_directory_of_gke():
    assert re.search(
        r"^ENV .*LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", (REPOSITORY_ROOT / "Dockerfile").read_text(), re.M
    )
