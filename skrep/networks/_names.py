"""Choose layers by name or by pattern."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any


def as_patterns(layers: Any) -> list[str]:
    """Return a ``layers`` argument as a list; None stands for all."""
    single = isinstance(layers, str) or not isinstance(layers, Iterable)
    patterns = ["*" if layers is None else layers] if single else list(layers)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(
            f"layers must be a name, a pattern or a list of them, got {layers!r}."
        )
    return patterns


def select_layers(layers: Any, known: Sequence[str]) -> list[str]:
    """Return the known names that `layers` asks for, in the order asked."""
    chosen = []
    for pattern in as_patterns(layers):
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
    """Match part by part, so that a star never crosses a dot or takes the root."""
    parts, wanted = name.split("."), pattern.split(".")
    return (
        bool(name)
        and len(parts) == len(wanted)
        and all(map(fnmatchcase, parts, wanted))
    )
