"""The warning that skrep raises."""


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
