"""Device and precision selection, out-of-memory retries and allocator tuning."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from raypipe.errors import Failure, UnusableDeviceError

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
DEVICE_DIRECTORY = Path("/dev")


@dataclass(frozen=True)
class DeviceContext:
    """A device, and whether models run on it with bf16 autocast."""

    device: torch.device
    bf16: bool

    @classmethod
    def create(cls, device: torch.device | None = None, precision: str = "auto") -> "DeviceContext":
        """Create a context on `device`, by default the fastest. The precision "auto" is bf16 where that is native."""
        device = device or select_device()
        use_bf16 = supports_native_bf16(device) if precision == "auto" else precision == "bf16"
        return cls(device, use_bf16)

    @property
    def precision(self) -> str:
        return "bf16" if self.bf16 else "float32"

    def prepare_model[Module: nn.Module](self, network: Module) -> Module:
        """Move `network` to the device in place, in channels-last memory format."""
        if self.device.type == "cpu" and self.bf16:
            # In bf16 on a CPU, two matrix products are two to four times faster than torch's fused attention.
            for module in network.modules():
                if hasattr(module, "fused_attn"):
                    module.fused_attn = False  # type: ignore[assignment]
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def run_model(self, network: nn.Module, images: Tensor) -> dict[str, Tensor]:
        """Return the outputs in float32 and channels-first, because softmax over a few interleaved channels is slow."""
        # Unlike `contiguous`, this sets channels-last strides on single-channel images too, which layers propagate.
        images = torch.empty_like(images, memory_format=torch.channels_last).copy_(images)
        with self.autocast():
            outputs = network(images)
        return {name: output.contiguous().float() for name, output in outputs.items()}


def run_with_oom_retry[Result](
    run_batch: Callable[[list[int]], Result], items: list[int], batch_size: int
) -> Iterator[tuple[list[int], Result]]:
    """Yield consecutive batches of `items` with their results. An out-of-memory error halves the batch size."""
    start = 0
    while batch := items[start : start + batch_size]:
        try:
            result = run_batch(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise Failure(
                    "The GPU ran out of memory. Stop the other processes that use it, or set "
                    "CUDA_VISIBLE_DEVICES= to use the CPU."
                ) from None
            batch_size = len(batch) // 2
            continue
        yield batch, result
        start += len(batch)


def select_device() -> torch.device:
    """Return the first available of CUDA, MPS and the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def select_training_device() -> torch.device:
    """Like `select_device`, but raise for an unusable GPU, because a fallback to the CPU would take hours."""
    return require_cuda_device() if count_nvidia_gpus() else select_device()


def count_nvidia_gpus() -> int:
    """Count the GPUs that this process may use, including those that torch's build or the driver cannot run on."""
    if torch.cuda.device_count() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return torch.cuda.device_count()
    count = 0
    for path in DEVICE_DIRECTORY.glob("nvidia[0-9]*"):
        with suppress(OSError), path.open("rb"):  # a cgroup may list a GPU and deny access to it
            count += 1
    return count


def require_cuda_device() -> torch.device:
    """Return the current CUDA device, after verifying that a kernel runs on it.

    Raises:
        UnusableDeviceError: The torch build, the driver or the GPU's architecture is incompatible.
    """
    try:
        device = torch.device("cuda", torch.cuda.current_device())
        torch.ones(1, device=device).add(1).item()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises AssertionError
        cause = str(error).strip().partition("\n")[0]
        raise UnusableDeviceError(
            f"torch {torch.__version__} cannot use the GPU of {platform.node()}: {cause}\n"
            f"Install an NVIDIA driver for CUDA {torch.version.cuda or 'and a CUDA build of torch'}, or a build of "
            "torch for this driver and GPU. To use the CPU, set CUDA_VISIBLE_DEVICES= or start Ray with --num-gpus=0."
        ) from None
    return device


def supports_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def configure_malloc(retain_all_blocks: bool = True) -> None:
    """Make glibc retain large freed blocks. By default it unmaps each activation, which the next step faults in again.

    Without `retain_all_blocks`, it retains blocks of a tile's size, and releases the far larger ones of a whole image.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0 if retain_all_blocks else 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if retain_all_blocks else 2**28)
