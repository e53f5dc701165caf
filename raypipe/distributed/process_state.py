"""Scoped changes to this process's global state, which Ray reads or modifies."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def set_environment_variables(**variables: str) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def restore_sigint_handler() -> Iterator[None]:
    """Ray Train and Ray Tune leave their own handlers installed.

    Tune's would swallow the caller's next Ctrl-C, and Train's would start a new Ray instance to reach its controller.
    """
    previous_handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is not previous_handler:
            signal.signal(signal.SIGINT, previous_handler)
