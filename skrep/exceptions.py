"""The warning that skrep raises."""

import warnings
from collections.abc import Iterable


class SkrepWarning(UserWarning):
    """A caution about a result: it was computed, but may not mean what it seems to.

    Examples
    --------
    Turn every caution into an error:

    >>> import warnings
    >>> from skrep import SkrepWarning
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", SkrepWarning)
    """


def warn_of(cautions: Iterable[str], stacklevel: int = 2) -> None:
    """Issue each caution as a warning; `stacklevel` counts from the caller."""
    for caution in cautions:
        warnings.warn(caution, SkrepWarning, stacklevel=stacklevel + 1)
