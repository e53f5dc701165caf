"""The events that rank 0 sends to the driver during a run."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class LogMessage:
    text: str
    level: int = logging.INFO


@dataclass(frozen=True)
class ProgressUpdate:
    stage: str
    step: int  # global step, over all stages
    completed_fraction: float  # of the whole run
    remaining_seconds: float
    metrics: dict[str, float] = field(default_factory=dict)


Event = LogMessage | ProgressUpdate
EventCallback = Callable[[Event], None]
