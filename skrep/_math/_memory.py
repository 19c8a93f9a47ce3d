"""The limit on the working memory of one job."""

import os

LIMIT_VARIABLE = "SKREP_MEMORY_GIB"
DEFAULT_LIMIT_GIB = 8


def memory_limit() -> float:
    """Return the number of bytes that the matrices of one job may take."""
    text = os.environ.get(LIMIT_VARIABLE, str(DEFAULT_LIMIT_GIB))
    try:
        return float(text) * 2**30
    except ValueError:
        raise ValueError(
            f"{LIMIT_VARIABLE} must be a number of GiB, got {text!r}."
        ) from None


def check_memory(
    n_bytes: float, job: str, way_out: str = "Pool the columns or use fewer rows"
) -> None:
    """Refuse `job` if it needs more than the limit."""
    if n_bytes > (limit := memory_limit()):
        raise MemoryError(
            f"{job} needs about {n_bytes / 2**30:,.2f} GiB of working memory, over the "
            f"limit of {limit / 2**30:g} GiB. {way_out}, or raise the limit with the "
            f"environment variable {LIMIT_VARIABLE}."
        )
