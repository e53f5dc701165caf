"""Ray Train's torch backend, with Gloo bound to the address by which Ray reaches each node."""

import os
from typing import Any

import psutil
import ray
from ray.train.torch import TorchConfig
from ray.train.torch.config import _TorchBackend


def find_network_interface(address: str) -> str | None:
    """The name of the interface that has this IP address: for loopback, `lo` on Linux and `lo0` on macOS."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def _set_gloo_interface() -> None:
    """By default Gloo advertises the address of the hostname, which Debian and Ubuntu map to 127.0.1.1."""
    if interface := find_network_interface(ray.util.get_node_ip_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


class _GlooBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_set_gloo_interface)
        super().on_start(worker_group, backend_config)


class GlooConfig(TorchConfig):
    """The default process group is Gloo on any device. The workers add an NCCL group for tensors on GPUs."""

    def __init__(self) -> None:
        super().__init__(backend="gloo")

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _GlooBackend
