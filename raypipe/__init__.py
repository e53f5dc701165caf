"""Segmentation models from a few labelled images and many unlabelled ones."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from raypipe.errors import Failure, InputError
from raypipe.utils.logging import configure_logging

if TYPE_CHECKING:
    from raypipe.commands.check import check
    from raypipe.commands.demo import demo
    from raypipe.commands.evaluate import evaluate
    from raypipe.commands.export import export
    from raypipe.commands.measure import measure
    from raypipe.commands.predict import predict
    from raypipe.commands.registry import registry
    from raypipe.commands.retrain import retrain
    from raypipe.commands.stability import stability
    from raypipe.commands.suggest import suggest
    from raypipe.commands.train import train
    from raypipe.commands.tune import tune
    from raypipe.commands.weak_label import weak_label
    from raypipe.inference.segmenter import load

__version__ = "0.1.0.dev0"
__all__ = [
    "Failure",
    "InputError",
    "check",
    "demo",
    "evaluate",
    "export",
    "load",
    "measure",
    "predict",
    "registry",
    "retrain",
    "stability",
    "suggest",
    "train",
    "tune",
    "weak_label",
]


def __getattr__(name: str) -> Any:
    """Import a public function on first use: torch takes seconds to load, and `raypipe --help` needs none of it."""
    if name not in __all__:
        raise AttributeError(f"module 'raypipe' has no attribute {name!r}")
    if not logging.getLogger(__name__).hasHandlers():  # a script or notebook that has not configured logging itself
        configure_logging()
    module_name = "raypipe.inference.segmenter" if name == "load" else f"raypipe.commands.{name}"
    return getattr(import_module(module_name), name)
