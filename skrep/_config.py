"""Settings: the device for linear algebra, the limit on memory, and quiet cautions."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from numbers import Real
from typing import Any, NamedTuple, TypeVar

from ._optional import require

T = TypeVar("T")

DEVICE_VARIABLE = "SKREP_DEVICE"
LIMIT_VARIABLE = "SKREP_MEMORY_GIB"
DEFAULT_LIMIT_GIB = 8

# The names by which users ask for each array's own device, and for NumPy alone.
AUTO = "auto"
NO_DEVICE = "numpy"


class Settings(NamedTuple):
    """What a user has set. None leaves a setting to its environment variable."""

    device: str | None = None
    memory_gib: float | None = None
    silence: tuple[str, ...] = ()


_settings = ContextVar("settings", default=Settings())  # noqa: B039


def get_config() -> dict[str, Any]:
    """Return the settings that are in force.

    Returns
    -------
    dict
        ``device``, ``memory_gib`` and ``silence``, as `set_config` takes them.

    See Also
    --------
    config_context : Change the settings for one block of code.

    Examples
    --------
    >>> from skrep import get_config
    >>> sorted(get_config())
    ['device', 'memory_gib', 'silence']
    """
    silence = _settings.get().silence
    return {"device": device_name(), "memory_gib": memory_gib(), "silence": silence}


def set_config(
    *,
    device: Any = None,
    memory_gib: float | None = None,
    silence: str | Iterable[str] | None = None,
) -> None:
    """Change the settings, for this thread and for the workers of skrep's ``n_jobs``.

    Workers that scikit-learn or Dask start do not get them. Those read the environment
    variables SKREP_DEVICE and SKREP_MEMORY_GIB, which also give the defaults.

    Parameters
    ----------
    device : str or torch.device, default=None
        Where layers are worked on. At first it is "auto": a tensor stays on its device,
        and anything else is left to NumPy. A torch device such as "cuda" moves every
        layer there, and "numpy" brings every layer to the host. Results are always
        NumPy arrays. None keeps the present setting.
    memory_gib : float, default=None
        The most working memory that one job may take, at first 8 GiB. None keeps the
        present setting.
    silence : str or list of str, default=None
        The codes of the cautions that are not to be issued as warnings, or "all".
        Results keep them all the same. None keeps the present setting.

    See Also
    --------
    config_context : Change the settings for one block of code.

    Examples
    --------
    >>> from skrep import config_context, get_config, set_config
    >>> with config_context():
    ...     set_config(memory_gib=32)
    ...     get_config()["memory_gib"]
    32.0
    """
    settings = _settings.get()
    if device is not None:
        if str(device) not in (AUTO, NO_DEVICE):
            open_device(str(device))
        settings = settings._replace(device=str(device))
    if memory_gib is not None:
        is_number = isinstance(memory_gib, Real) and not isinstance(memory_gib, bool)
        if not (is_number and memory_gib > 0):
            raise ValueError(
                f"memory_gib must be a positive number, got {memory_gib!r}."
            )
        settings = settings._replace(memory_gib=float(memory_gib))
    if silence is not None:
        codes = (silence,) if isinstance(silence, str) else tuple(silence)
        settings = settings._replace(silence=codes)
    _settings.set(settings)


@contextmanager
def config_context(
    *,
    device: Any = None,
    memory_gib: float | None = None,
    silence: str | Iterable[str] | None = None,
) -> Iterator[None]:
    """Change the settings inside a ``with`` block.

    Parameters
    ----------
    device : str or torch.device, default=None
        As in `set_config`. A device that is missing is an error at once.
    memory_gib : float, default=None
        As in `set_config`.
    silence : str or list of str, default=None
        As in `set_config`.

    See Also
    --------
    get_config : The settings that are in force.

    Examples
    --------
    >>> from skrep import config_context, linear_cka
    >>> with config_context(device="cpu", memory_gib=2):
    ...     round(linear_cka([1, 2, 4], [2, 4, 8]), 6)
    1.0
    """
    before = _settings.get()
    try:
        set_config(device=device, memory_gib=memory_gib, silence=silence)
        yield
    finally:
        _settings.set(before)


def call_with_config(
    config: dict[str, Any], function: Callable[..., T], *args: Any
) -> T:
    """Call a function in a worker, under the settings of whoever sent it."""
    with config_context(**config):
        return function(*args)


def is_silenced(code: str) -> bool:
    """Tell whether the cautions of this code are kept from being warnings."""
    return not {code, "all"}.isdisjoint(_settings.get().silence)


def device_name() -> str:
    """Return the name of the device that is in force."""
    return _settings.get().device or os.environ.get(DEVICE_VARIABLE) or AUTO


def memory_gib() -> float:
    """Return the limit on one job's working memory."""
    if (limit := _settings.get().memory_gib) is not None:
        return limit
    text = os.environ.get(LIMIT_VARIABLE, str(DEFAULT_LIMIT_GIB))
    try:
        return float(text)
    except ValueError:
        raise ValueError(
            f"{LIMIT_VARIABLE} must be a number of GiB, got {text!r}."
        ) from None


@cache
def open_device(name: str) -> Any:
    """Return a torch device, once it has shown that it works."""
    torch = require("torch", "torch")
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except Exception as error:  # each backend has its own kind
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(
            f"The device {name!r} is not available: {reason}. "
            f"Use another, or device={NO_DEVICE!r}."
        ) from error
    return device
