"""Iteration on a background thread."""

from contextlib import closing
from itertools import count

import pytest

from raypipe.utils.prefetch import PrefetchIterator


def test_prefetching_preserves_order_propagates_errors_and_stops_when_closed():
    iterator = PrefetchIterator((1 / number for number in (1, 2, 0)), buffer_size=1)
    assert [next(iterator), next(iterator)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    counter = count()
    with closing(PrefetchIterator(counter, buffer_size=2)) as iterator:
        assert next(iterator) == 0
    assert next(counter) < 8
