"""Deterministic subsampling of a sequence."""

from collections.abc import Sequence

import numpy as np


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` items, evenly spaced from the first to the last."""
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).astype(int)
    return [items[index] for index in indices]
