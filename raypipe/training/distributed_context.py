"""A process's rank and its collective operations. A world size of 1 needs no process group."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from raypipe.utils.device import DeviceContext


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    gpu_group: dist.ProcessGroup | None = None  # the NCCL group, for CUDA tensors

    @classmethod
    def from_process_group(cls, device: torch.device) -> "DistributedContext":
        """Use the default process group. It must be Gloo, so that control messages never wait for a GPU."""
        world_size = dist.get_world_size()
        gpu_group: Any = dist.new_group(backend="nccl") if device.type == "cuda" and world_size > 1 else None
        return cls(device, dist.get_rank(), world_size, gpu_group)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def agree_on_precision(self, device_context: DeviceContext) -> DeviceContext:
        """Use bf16 only if every rank supports it. Otherwise the ranks' gradient buffers would differ in size."""
        return replace(device_context, bf16=all(self.all_gather_objects([device_context.bf16])))

    def split_count(self, count: int, local_capacity: int) -> int:
        """Return this rank's part of `count` items: proportional to `local_capacity`, and at most that."""
        capacities = self.all_gather_objects([local_capacity])
        total_capacity = max(1, sum(capacities))
        count = max(0, min(count, total_capacity))
        offset = sum(capacities[: self.rank])
        return count * (offset + local_capacity) // total_capacity - count * offset // total_capacity

    def broadcast_values(self, *values: float) -> list[float]:
        """Return rank 0's values on every rank."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.broadcast(tensor, 0)
        return tensor.tolist()

    def all_gather_objects[Item](self, items: list[Item]) -> list[Item]:
        """Return the items of all ranks, concatenated in rank order."""
        if self.world_size == 1:
            return items
        items_by_rank: list[list[Item]] = [[] for _ in range(self.world_size)]
        dist.all_gather_object(items_by_rank, items)
        return [item for rank_items in items_by_rank for item in rank_items]

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Return the sum over ranks. Its gradient is multiplied by `world_size`, because DDP averages gradients."""
        if self.world_size == 1:
            return values
        total = values.detach().clone()
        dist.all_reduce(total, group=self.gpu_group)
        return total + self.world_size * (values - values.detach())

    def wrap_data_parallel(self, network: nn.Module, bf16: bool) -> nn.Module:
        if self.world_size == 1:
            return network
        # Every rank starts from the same weights, and `average_buffers` synchronises the buffers when needed.
        # torch 2.11 has only `broadcast_buffers`, which later releases deprecate.
        has_new_option = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        buffer_options: dict[str, Any] = {"forward_sync_buffers" if has_new_option else "broadcast_buffers": False}
        ddp_network = DistributedDataParallel(
            network,
            process_group=self.gpu_group,
            init_sync=False,
            gradient_as_bucket_view=True,
            **buffer_options,
        )
        if bf16 and self.gpu_group is not None:
            # A float32 all-reduce is limited by a cloud network's bandwidth, and the gradients were computed in bf16.
            ddp_network.register_comm_hook(self.gpu_group, bf16_compress_hook)
        return ddp_network

    def average_buffers(self, network: nn.Module) -> None:
        """Average the BatchNorm running statistics, the only tensors of a network that differ between ranks."""
        if self.world_size > 1:
            for buffer in network.buffers():
                if buffer.is_floating_point():
                    dist.all_reduce(buffer, group=self.gpu_group)
                    buffer /= self.world_size
