"""Parsing of the `retrain --every` interval."""

import pytest

from raypipe import InputError
from raypipe.retraining.schedule import parse_interval


@pytest.mark.parametrize(
    ("text", "expected_seconds"), [("6h", 21600), ("90 min", 5400), ("1d12h", 129600), ("1.5H", 5400)]
)
def test_an_interval_is_converted_to_seconds(text, expected_seconds):
    assert parse_interval(text) == expected_seconds


@pytest.mark.parametrize("text", ["6", "h", "0s", "-1h", "6 hours", "1,5h", ""])
def test_an_invalid_interval_is_rejected(text):
    with pytest.raises(InputError, match="not an interval"):
        parse_interval(text)
