import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from raypipe.config import load_config
from raypipe.methods import METHODS
from raypipe.methods.base import Batch
from raypipe.models import build_network
from raypipe.models.serialization import deserialize_state_dict, serialize_state_dict
from raypipe.models.spec import NetworkSpec
from raypipe.training.distributed_context import DistributedContext
from raypipe.training.trainer import TeacherStudentTrainer
from raypipe.utils.device import DeviceContext


def create_trainer(method="supervised", freeze_fraction=0, **settings):
    torch.manual_seed(0)
    network = build_network(NetworkSpec(architecture="light", encoder="resnet10t", channels=1, classes=2, cues=2))
    config = load_config(
        "auto",
        {
            "teacher.ema": 0.6,
            "train.ema": 0.6,
            "train.learning_rate": 2e-3,
            "train.encoder_rate": 1e-3,
            "train.warmup": 0,
            **settings,
        },
    )
    trainer = TeacherStudentTrainer(
        network, config, DeviceContext(torch.device("cpu"), bf16=False), DistributedContext(torch.device("cpu"))
    )
    trainer.begin_stage(method, freeze_fraction=freeze_fraction)
    return trainer


def run_train_step(trainer, step, fill_value=None):
    torch.manual_seed(step)
    images = torch.randn(2, 1, 64, 64) if fill_value is None else torch.full((2, 1, 64, 64), fill_value)
    batch = Batch(images, (images[:, 0] > 0).byte(), instance_targets=images.sigmoid().repeat(1, 2, 1, 1))
    return trainer.train_step(batch, batch, step, 0.1 * step)


def test_the_ema_decay_of_the_teacher_increases_to_its_configured_value():
    trainer = create_trainer()
    student_weights = []
    for step in range(4):
        run_train_step(trainer, step)
        student_weights.append(trainer.student.head.weight.detach().clone())
    expected = student_weights[0]
    for decay, weight in zip([1 / 2, 0.6, 0.6], student_weights[1:], strict=True):
        expected = decay * expected + (1 - decay) * weight
    torch.testing.assert_close(trainer.teacher.head.weight, expected)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("method", ["rucs", "unimatch"])
def test_a_non_finite_step_leaves_the_state_unchanged(optimizer, method):
    trainer_with_nan, reference_trainer = (create_trainer(method, **{"train.optimizer": optimizer}) for _ in range(2))
    assert run_train_step(trainer_with_nan, 0, fill_value=float("nan"))["skipped"] == 1
    for trainer in (trainer_with_nan, reference_trainer):
        assert run_train_step(trainer, 0)["skipped"] == 0
    torch.testing.assert_close(trainer_with_nan.state_dict(), reference_trainer.state_dict())


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_restored_trainer_continues_identically(optimizer):
    original_trainer, restored_trainer = (
        create_trainer("mean-teacher", **{"train.optimizer": optimizer}) for _ in range(2)
    )
    for step in range(2):
        run_train_step(original_trainer, step)
    restored_trainer.load_state_dict(deserialize_state_dict(serialize_state_dict(original_trainer.state_dict())))
    for trainer in (original_trainer, restored_trainer):
        run_train_step(trainer, 2)
    torch.testing.assert_close(restored_trainer.state_dict(), original_trainer.state_dict(), atol=0, rtol=0)


def test_the_encoder_is_frozen_while_the_decoder_trains():
    trainer = create_trainer(freeze_fraction=0.05)
    initial_parameters = {name: parameter.clone() for name, parameter in trainer.student.named_parameters()}
    run_train_step(trainer, 0)
    for name, parameter in trainer.student.named_parameters():
        assert torch.equal(parameter, initial_parameters[name]) == name.startswith("encoder."), name
    run_train_step(trainer, 1)
    assert not torch.equal(
        trainer.student.encoder.body.conv1[0].weight, initial_parameters["encoder.body.conv1.0.weight"]
    )


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operator_names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operator_names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", METHODS)
def test_a_step_calls_no_operator_that_synchronizes_with_the_gpu(method):
    trainer = create_trainer(method)
    with OperatorRecorder() as recorder:
        run_train_step(trainer, 0)
    assert {"_fused_adamw_", "_foreach_lerp_"} <= recorder.operator_names
    assert not recorder.operator_names & {
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "bincount",
        "_unique2",
        "equal",
    }
