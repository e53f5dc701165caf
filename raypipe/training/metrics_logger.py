"""Write a run's events to the console and to TensorBoard event files."""

import logging
import struct
import time

from tensorboardX.proto.event_pb2 import Event as TensorBoardEvent
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import scalar

from raypipe.errors import Failure, InputError
from raypipe.storage import filesystem
from raypipe.training.events import Event, LogMessage
from raypipe.utils.progress import ProgressBar

logger = logging.getLogger(__name__)

FLUSH_INTERVAL_SECONDS = 60


class MetricsLogger:
    """An `EventCallback`. Each flush writes a new file: S3 cannot append, and a full disk hangs a `SummaryWriter`."""

    def __init__(self, log_directory: str) -> None:
        self._log_directory = log_directory
        self._progress_bar = ProgressBar()
        self._last_flush_time = time.monotonic()
        self._pending_events: list[TensorBoardEvent] = []

    def __call__(self, event: Event) -> None:
        if isinstance(event, LogMessage):
            logger.log(event.level, "%s", event.text)
            return
        for name, value in event.metrics.items():
            summary = scalar(name, value)
            self._pending_events.append(TensorBoardEvent(wall_time=time.time(), step=event.step, summary=summary))
        status_text = f"step {event.step:,}"
        if losses := [value for name, value in event.metrics.items() if name.startswith("loss/")]:
            status_text += f", loss {sum(losses):.3f}"
        self._progress_bar.update(event.stage, event.completed_fraction, event.remaining_seconds, status_text)
        if time.monotonic() - self._last_flush_time > FLUSH_INTERVAL_SECONDS:
            self._flush_events()

    def close(self) -> None:
        self._progress_bar.close()
        self._flush_events()

    def _flush_events(self) -> None:
        self._last_flush_time = time.monotonic()
        if not self._pending_events:
            return
        content = b"".join(_encode_tfrecord(event) for event in self._pending_events)
        try:
            filesystem.write_bytes(f"{self._log_directory}/events.out.tfevents.{time.time():.3f}", content)
        except (Failure, InputError) as error:  # a logging failure must not end the run; the next flush retries
            logger.warning("The TensorBoard events were not written: %s", error)
        else:
            self._pending_events = []


def _encode_tfrecord(event: TensorBoardEvent) -> bytes:
    """Return the length and then the payload, each followed by its checksum."""
    payload = event.SerializeToString()
    length = struct.pack("<Q", len(payload))
    return b"".join(field + struct.pack("<I", masked_crc32c(field)) for field in (length, payload))
