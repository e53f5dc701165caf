"""Run a task at a fixed interval, and continue after failures."""

import logging
import re
import time
import traceback
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NoReturn

from raypipe.errors import Failure, InputError

logger = logging.getLogger(__name__)

SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
MAX_INTERVAL_SECONDS = 366 * SECONDS_PER_UNIT["d"]
_DURATION_PATTERN = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(min|[smhdw])\s*")


def parse_interval(text: str) -> float:
    """Convert an interval such as `6h`, `90m` or `1d12h` to seconds."""
    durations = _DURATION_PATTERN.findall(text.lower())
    unparsed_text = _DURATION_PATTERN.sub("", text.lower())
    seconds = sum(float(number) * SECONDS_PER_UNIT[unit] for number, unit in durations)
    if unparsed_text or not 1 <= seconds <= MAX_INTERVAL_SECONDS:
        raise InputError(f"--every {text} is not an interval from a second to a year. Write it like 30m, 6h or 1d12h.")
    return seconds


def run_periodically(
    task: Callable[[], None], interval_seconds: float, on_error: Callable[[Exception], None]
) -> NoReturn:
    """Start `task` every `interval_seconds`. After an overrun it restarts at once, and missed runs are skipped."""
    while True:
        next_start_time = time.monotonic() + interval_seconds
        try:
            task()
        except Exception as error:
            logger.error("%s", str(error) if isinstance(error, InputError | Failure) else traceback.format_exc())
            on_error(error)
        delay_seconds = max(0, next_start_time - time.monotonic())
        next_check_time = datetime.now() + timedelta(seconds=delay_seconds)
        logger.info("The next check is at %s.", next_check_time.strftime("%Y-%m-%d %H:%M:%S"))
        time.sleep(delay_seconds)
