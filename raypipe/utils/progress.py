"""Progress bars on standard error. Without a terminal, they log a line at intervals instead."""

import logging
import math
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 15


class ProgressBar:
    """A progress bar whose caller supplies the completed fraction and the remaining time."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._is_interactive = console.is_terminal or console.is_jupyter
        self._progress = Progress(
            TextColumn("{task.fields[label]}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._task_id = self._progress.add_task("", total=1, label="", detail="")
        self._last_log_time = -math.inf

    def update(self, label: str, completed_fraction: float, remaining_seconds: float | None, detail: str) -> None:
        if remaining_seconds is not None:
            detail = f"{detail}, {timedelta(seconds=round(remaining_seconds))} left"
        if self._is_interactive:
            self._progress.start()
            self._progress.update(self._task_id, completed=completed_fraction, label=label, detail=detail, refresh=True)
        elif time.monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            logger.info("%3.0f%% %s: %s", 100 * completed_fraction, label, detail)

    def close(self) -> None:
        if self._is_interactive:
            self._progress.stop()


class ItemProgressBar(ProgressBar):
    """A progress bar over `total` items, which estimates the remaining time from the mean time per item."""

    def __init__(self, label: str, total: int) -> None:
        super().__init__()
        self._label = label
        self._total_count = total
        self._completed_count = 0
        self._start_time = time.monotonic()

    def advance(self, count: int) -> None:
        self._completed_count += count
        remaining_count = self._total_count - self._completed_count
        if remaining_count > 0:
            seconds_per_item = (time.monotonic() - self._start_time) / self._completed_count
            completed_fraction = self._completed_count / self._total_count
            detail = f"{self._completed_count:,} of {self._total_count:,}"
            self.update(self._label, completed_fraction, seconds_per_item * remaining_count, detail)
