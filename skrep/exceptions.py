"""Cautions, and the warning that carries one."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Self

from ._compat import create
from ._config import is_silenced


class Caution(str):
    """A sentence about what limits a result, with a code that names its cause.

    Results keep theirs in ``cautions``. The wording may change between releases and the
    code does not, so filter by the code. ``config_context(silence=...)`` takes codes.

    Attributes
    ----------
    code : str
        The cause, such as "copies". It is "unknown" in a result that was stored by a
        release without codes.

    Examples
    --------
    >>> from skrep import Caution
    >>> caution = Caution("few_rows", "There are only 8 rows. Collect more.")
    >>> caution.code, caution.startswith("There")
    ('few_rows', True)
    """

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        caution = super().__new__(cls, text)
        caution.code = code
        return caution

    def __reduce__(self) -> tuple[Any, ...]:
        return create, ("Caution", self.code, str(self))


class SkrepWarning(UserWarning):
    """A caution about a result: it was computed, but may not mean what it seems to.

    Its first argument is a `Caution`.

    Examples
    --------
    Turn every caution into an error:

    >>> import warnings
    >>> from skrep import SkrepWarning
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", SkrepWarning)
    """


# Of the cautions that share a code, this many are shown and the rest are counted.
MAX_ALIKE = 3


def prefixed(start: str, caution: Caution) -> Caution:
    """Return a caution after some words that say where it applies."""
    first = caution[0].lower() if start.endswith(",") else caution[0]
    return Caution(caution.code, f"{start} {first}{caution[1:]}")


def abridged(cautions: Iterable[Caution]) -> Iterator[Caution]:
    """Yield the first few cautions of each code, and then a count of the others."""
    counts: Counter[str] = Counter()
    for caution in cautions:
        counts[caution.code] += 1
        if counts[caution.code] <= MAX_ALIKE or caution.code == "unknown":
            yield caution
    for code, count in counts.items():
        if count > MAX_ALIKE and code != "unknown":
            yield Caution(
                code,
                f"{count - MAX_ALIKE:,} more cautions have the code {code!r}. They are "
                "all in the result's cautions.",
            )


def warn_of(cautions: Iterable[Caution], stacklevel: int = 2) -> None:
    """Issue cautions as warnings; `stacklevel` counts from the caller."""
    for caution in abridged(cautions):
        if not is_silenced(caution.code):
            warnings.warn(caution, SkrepWarning, stacklevel=stacklevel + 1)
