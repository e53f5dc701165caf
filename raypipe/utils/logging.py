"""Send the records of raypipe's loggers to standard error."""

import logging
import sys


class _StandardErrorHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Print messages of level INFO and above, without a prefix. This is idempotent."""
    logger = logging.getLogger("raypipe")
    if not any(isinstance(handler, _StandardErrorHandler) for handler in logger.handlers):
        logger.addHandler(_StandardErrorHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
