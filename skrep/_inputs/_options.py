"""Check the options of functions and estimators, and name them in errors."""

from collections.abc import Collection
from inspect import Parameter, isbuiltin, signature
from numbers import Integral, Real
from typing import Any

import numpy as np

from .._core._types import Seed


class Default(str):
    """An option's default, which can be told from the same word chosen by the user."""


def check_rng(random_state: Seed) -> np.random.Generator:
    """Return the generator that `random_state` stands for."""
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**32, size=4, dtype="u4"))
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError):
        raise ValueError(
            "random_state must be None, a non-negative int, a Generator or a "
            f"RandomState, got {random_state!r}."
        ) from None


def draw_seed(rng: np.random.Generator) -> int:
    """Draw a seed that scikit-learn and torch accept."""
    return int(rng.integers(2**31))


def check_int(value: Any, name: str, minimum: int = 1) -> int:
    """Return an integer option that is at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}, got {value!r}.")
    return int(value)


def check_real(
    value: Any, name: str, *, allow_zero: bool = False, below: float = np.inf
) -> float:
    """Return a finite, positive option that is less than `below`."""
    number = float(value) if isinstance(value, Real) else np.nan
    if not (0 < number < below or (allow_zero and number == 0)):
        interval = f"{'[' if allow_zero else '('}0, {below:g})"
        raise ValueError(f"{name} must be a number in {interval}, got {value!r}.")
    return number


def check_option(value: Any, name: str, options: Collection[Any]) -> Any:
    """Return an option that is one of `options`."""
    if not isinstance(value, str | bool | np.bool_ | None) or value not in options:
        listed = ", ".join(repr(option) for option in options)
        raise ValueError(f"{name} must be one of {listed}, got {value!r}.")
    return value


def check_flag(value: Any, name: str) -> bool:
    """Return an option that is True or False."""
    return bool(check_option(value, name, (True, False)))


def check_shrinkage(value: Any) -> float | str:
    """Return a ``shrinkage`` option: "auto", or a number from 0 to 1."""
    if isinstance(value, str) and value == "auto":
        return value
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) <= 1
    ):
        raise ValueError(f"shrinkage must be 'auto' or in [0, 1], got {value!r}.")
    return float(value)


def takes_second_argument(function: Any, name: str) -> bool:
    """Tell whether a user's function needs a second argument, or has one for `name`."""
    if isbuiltin(function):  # such as torch.tanh, which has no signature
        return False
    later = list(signature(function).parameters.values())[1:2]
    return any(
        p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        and (p.default is Parameter.empty or name in p.name)
        for p in later
    )


def as_seed(random_state: Seed) -> int:
    """Return an int as it is, or draw one, so that a result can state its seed."""
    rng = check_rng(random_state)
    return int(random_state) if isinstance(random_state, Integral) else draw_seed(rng)
