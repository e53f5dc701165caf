"""The training step: a student, its EMA teacher and an optimiser. No step synchronises the host with CUDA."""

import copy
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from raypipe.config import Config
from raypipe.methods import METHODS
from raypipe.methods.base import Batch
from raypipe.models.spec import ModelOutputs, Network
from raypipe.training.distributed_context import DistributedContext
from raypipe.training.lr_schedule import compute_lr_factor
from raypipe.utils.device import DeviceContext

StateDict = dict[str, Tensor]

ENCODER_PREFIX = "encoder."  # of the names of the encoder's parameters
WARMUP_START_FACTOR = 0.05


class TeacherStudentTrainer:
    """Trains `network` as the student. The teacher is the student's exponential moving average (EMA)."""

    def __init__(
        self, network: Network, config: Config, device_context: DeviceContext, distributed: DistributedContext
    ) -> None:
        self.config = config
        self.device_context = device_context
        self.distributed = distributed
        self.student = device_context.prepare_model(network).train()
        self._encoder: nn.Module | None = getattr(network, "encoder", None)
        if self._encoder and not config.train.encoder_rate:
            self._encoder.requires_grad_(False).eval()
        self._batch_norm_layers = [
            module for module in network.modules() if isinstance(module, nn.BatchNorm2d) and module.training
        ]
        parameters = dict(self.student.named_parameters())
        self._trainable_parameters = {name: value for name, value in parameters.items() if value.requires_grad}
        frozen_parameters = {name: value for name, value in parameters.items() if not value.requires_grad}
        # Frozen parameters are shared with the teacher, and excluded from the EMA and from checkpoints.
        deepcopy_memo = {id(parameter): parameter for parameter in frozen_parameters.values()}
        self.teacher = copy.deepcopy(self.student, deepcopy_memo).eval().requires_grad_(False)

        def get_mutable_state(module: nn.Module) -> StateDict:
            return {
                name: tensor
                for name, tensor in module.state_dict().items()
                if name not in frozen_parameters and tensor.is_floating_point()
            }

        self._student_state = get_mutable_state(self.student)
        self._teacher_state = get_mutable_state(self.teacher)
        self._buffers = [
            tensor for name, tensor in self._student_state.items() if name not in self._trainable_parameters
        ]
        # A placeholder, so that a network without buffers is not a special case.
        self._buffers.append(torch.zeros(1, device=distributed.device))
        self._is_encoder_frozen: bool | None = None
        self._wrapped_student: nn.Module = self.student

    def begin_stage(self, method_name: str, lr_multiplier: float = 1, freeze_fraction: float = 0) -> None:
        """Create the method and a new optimiser for a stage.

        Args:
            method_name: A key of `METHODS`.
            lr_multiplier: The factor on the configured learning rates.
            freeze_fraction: The initial fraction of the stage during which the encoder is frozen.
        """
        train_config = self.config.train
        self._freeze_fraction = freeze_fraction
        method_class = METHODS[method_name]
        self.method = method_class(self._run_student, self.run_teacher, self.config, self.distributed.all_reduce_sum)
        self._ema_decay = float(train_config.ema if self.method.pool == "unused" else self.config.teacher.ema)
        parameter_groups = []
        for is_encoder, learning_rate in ((False, train_config.learning_rate), (True, train_config.encoder_rate)):
            parameters = [
                parameter
                for name, parameter in self._trainable_parameters.items()
                if name.startswith(ENCODER_PREFIX) == is_encoder
            ]
            if parameters:
                parameter_groups.append({"params": parameters, "base_lr": lr_multiplier * float(learning_rate)})
        weight_decay = train_config.weight_decay
        self.optimizer: torch.optim.Optimizer
        if train_config.optimizer == "adamw":
            self.optimizer = torch.optim.AdamW(
                parameter_groups, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True
            )
        else:
            self.optimizer = torch.optim.SGD(parameter_groups, momentum=0.9, weight_decay=weight_decay, fused=True)
            for parameter in self._trainable_parameters.values():
                # Fused SGD would keep an uninitialised momentum buffer if its first step were skipped.
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    @property
    def has_batch_norm(self) -> bool:
        """Whether any BatchNorm layer updates its running statistics in training."""
        return bool(self._batch_norm_layers)

    def freeze_batch_norm(self, frozen: bool) -> None:
        """Make BatchNorm use its running statistics if `frozen`, and otherwise the batch statistics."""
        for layer in self._batch_norm_layers:
            layer.train(not frozen)

    def train_step(self, labeled: Batch, unlabeled: Batch, step: int, progress: float) -> dict[str, Tensor]:
        """Update the student and the teacher. The optimiser step is skipped if a gradient is not finite.

        Args:
            labeled: The labelled batch.
            unlabeled: The unlabelled or pseudo-labelled batch.
            step: The number of completed steps of the stage.
            progress: The completed fraction of the stage.

        Returns:
            The losses by name, and under "skipped" 1 if the step was skipped and otherwise 0.
        """
        warmup_fraction = self.config.train.warmup
        warmup_progress = WARMUP_START_FACTOR + progress / warmup_fraction if warmup_fraction else 1
        lr_factor = compute_lr_factor(progress, warmup_progress)
        for group in self.optimizer.param_groups:
            group["lr"] = lr_factor * group["base_lr"]

        self._freeze_encoder(progress < self._freeze_fraction)
        losses = self._compute_gradients(labeled, unlabeled)
        if self.device_context.device.type != "mps":
            self.optimizer.found_inf = losses["skipped"]  # type: ignore[attr-defined]
            self.optimizer.step()
        elif not losses["skipped"]:  # fused SGD rejects `found_inf` on MPS, so the host synchronises there
            self.optimizer.step()
        self._update_ema(step)
        return losses

    def _update_ema(self, step: int) -> None:
        """Move the teacher towards the student. The first steps of a stage use the plain mean, as a warm-up."""
        decay = min(self._ema_decay, 1 - 1 / (step + 1))
        torch._foreach_lerp_(list(self._teacher_state.values()), list(self._student_state.values()), 1 - decay)

    def copy_teacher_weights(self) -> StateDict:
        """Copy the tensors that training changes in the teacher, which is the network that is validated and saved."""
        return _copy_to_cpu(self._teacher_state)

    def load_weights(self, weights: StateDict) -> None:
        """Load the result of `copy_teacher_weights` into both the student and the teacher."""
        for network_state in (self._student_state, self._teacher_state):
            for name, tensor in network_state.items():
                tensor.copy_(weights[name])

    def state_dict(self) -> StateDict:
        """Copy the teacher, the student and the optimiser's state, for resuming in the middle of a stage."""
        tensors = {f"student/{name}": tensor for name, tensor in self._student_state.items()}
        for name, parameter in self._trainable_parameters.items():
            tensors |= {f"optimizer/{name}/{key}": value for key, value in self.optimizer.state[parameter].items()}
        return self.copy_teacher_weights() | _copy_to_cpu(tensors)

    def load_state_dict(self, state_dict: StateDict) -> None:
        self.load_weights(state_dict)
        for path, tensor in state_dict.items():
            match path.split("/"):
                case ["student", name]:
                    self._student_state[name].copy_(tensor)
                case ["optimizer", name, key]:
                    # Fused optimisers iterate over memory in order, so their state needs the parameter's strides.
                    parameter = self._trainable_parameters[name]
                    value = torch.empty_like(parameter).copy_(tensor) if tensor.ndim else tensor.to(parameter.device)
                    self.optimizer.state[parameter][key] = value

    def _compute_gradients(self, labeled: Batch, unlabeled: Batch) -> dict[str, Tensor]:
        """Run the forward and backward passes. If a gradient is not finite, restore the student's buffers."""
        previous_buffers = self._flatten_buffers()
        losses = self.method.losses(labeled, unlabeled)
        self.optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        # The gradients are already averaged, so `is_finite` is equal on all ranks.
        gradients = [parameter.grad for parameter in self._trainable_parameters.values() if parameter.grad is not None]
        is_finite = nn.utils.get_total_norm(gradients).isfinite()
        flat_buffers = torch.where(is_finite, self._flatten_buffers(), previous_buffers)
        chunks = flat_buffers.split([buffer.numel() for buffer in self._buffers])
        buffer_values = [chunk.view_as(buffer) for chunk, buffer in zip(chunks, self._buffers, strict=True)]
        torch._foreach_copy_(self._buffers, buffer_values)
        detached_losses = {name: loss.detach() for name, loss in losses.items()}
        return {**detached_losses, "skipped": 1 - is_finite.float()}

    def _freeze_encoder(self, frozen: bool) -> None:
        if frozen == self._is_encoder_frozen:
            return
        self._is_encoder_frozen = frozen
        self._wrapped_student = self.student  # the previous DDP wrapper must release its hooks first
        self.student.zero_grad()
        for name, parameter in self._trainable_parameters.items():
            parameter.requires_grad_(not (frozen and name.startswith(ENCODER_PREFIX)))
        self._wrapped_student = self.distributed.wrap_data_parallel(self.student, self.device_context.bf16)

    def _flatten_buffers(self) -> Tensor:
        return torch.cat([buffer.ravel() for buffer in self._buffers])

    def _run_student(self, images: Tensor, perturb: Callable[[Tensor], Tensor] | None = None) -> ModelOutputs:
        with ExitStack() as exit_stack:
            if perturb and self._encoder:

                def perturb_features(_module: nn.Module, _inputs: object, features: dict[int, Tensor]) -> object:
                    return {stride: perturb(feature_map) for stride, feature_map in features.items()}

                hook_handle = self._encoder.register_forward_hook(perturb_features)
                exit_stack.callback(hook_handle.remove)
            return self.device_context.run_model(self._wrapped_student, images)

    @torch.no_grad()
    def run_teacher(self, images: Tensor) -> ModelOutputs:
        return self.device_context.run_model(self.teacher, images)


def _copy_to_cpu(tensors: StateDict) -> StateDict:
    # Made contiguous here: on the checkpoint thread, that would start a second OpenMP thread pool and slow the first.
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
