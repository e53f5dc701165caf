"""How a Ray Train worker learns that its group is about to restart, so that it saves a checkpoint."""

from threading import Event

from ray.train.v2._internal.execution.context import get_train_context

_resize_announced = Event()


def announce_resize() -> None:
    """The controller runs this in each worker's process."""
    _resize_announced.set()


def is_restart_pending() -> bool:
    # `ray.train.get_preemption_info` reads the same value behind a barrier, which pseudo-labelling ranks cannot share.
    return _resize_announced.is_set() or get_train_context().preemption_context.preemption_info is not None
