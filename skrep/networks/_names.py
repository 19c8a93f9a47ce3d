"""Choose layers by name or by pattern."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any


def select_layers(layers: Any, known: Sequence[str]) -> list[str]:
    """Return the known names that `layers` asks for, in the order asked."""
    patterns = (
        list(layers)
        if isinstance(layers, Iterable) and not isinstance(layers, str)
        else [layers]
    )
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(
            f"layers must be a name, a pattern or a list of them, got {layers!r}. The "
            f"names begin {list(known[:8])}."
        )
    chosen = []
    for pattern in patterns:
        found = (
            [pattern] if pattern in known else [n for n in known if _fits(n, pattern)]
        )
        if not found:
            near = get_close_matches(pattern, known, n=5, cutoff=0)
            raise ValueError(
                f"No layer matches {pattern!r}. The nearest names are {near}."
            )
        chosen += found
    return list(dict.fromkeys(chosen))


def _fits(name: str, pattern: str) -> bool:
    """Match part by part, so that a star never crosses a dot."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
