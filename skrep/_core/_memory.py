"""The limit on the working memory of one job."""

from typing import Any

from .._config import LIMIT_VARIABLE, memory_gib
from ._device import free_memory


def float64_bytes(n_values: float, n_copies: float = 1) -> float:
    """Return the bytes that some float64 arrays of equal size take."""
    return 8.0 * n_copies * n_values


def memory_limit(device: Any = None) -> float:
    """Return the number of bytes that the matrices of one job may take."""
    return min(memory_gib() * 2**30, free_memory(device))


def check_memory(
    n_bytes: float,
    job: str,
    way_out: str = "Pool the columns or use fewer rows",
    *,
    device: Any = None,
) -> None:
    """Refuse `job` if it needs more than the limit, or than its `device` has."""
    needs = f"{job} needs about {n_bytes / 2**30:,.2f} GiB of working memory"
    if n_bytes > memory_gib() * 2**30:
        raise MemoryError(
            f"{needs}, over the limit of {memory_gib():g} GiB. {way_out}, or raise the "
            "limit with skrep.set_config(memory_gib=...) or the environment variable "
            f"{LIMIT_VARIABLE}."
        )
    if n_bytes > (free := free_memory(device)):
        raise MemoryError(
            f"{needs}, and the device '{device}' has {free / 2**30:,.2f} GiB "
            f"free. {way_out}, or run it with device='numpy'."
        )
