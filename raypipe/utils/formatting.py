"""Text formatting for messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MAX_LISTED_ITEMS = 50


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural, such as "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_item_list(title: str, items: Sequence[str], hint: str = "") -> str:
    """Format `title`, an indented line for each of the first `MAX_LISTED_ITEMS` items, and a final `hint`."""
    lines = [f"{title}:"]
    lines += [f"  {item}" for item in items[:MAX_LISTED_ITEMS]]
    if len(items) > MAX_LISTED_ITEMS:
        lines.append(f"  and {len(items) - MAX_LISTED_ITEMS:,} more")
    lines.append(hint)
    return "\n".join(lines).rstrip()


def find_closest_match(name: str, candidates: Iterable[str]) -> str:
    """Return the candidate that is most similar to `name`. `candidates` must not be empty."""
    return get_close_matches(name, list(candidates), n=1, cutoff=0)[0]
