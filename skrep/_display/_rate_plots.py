"""Plots of coding rates."""

from typing import Any

from ._style import BLUE, GREEN, GREY, ORANGE, finish, subplots


def plot_rates(rate: Any, class_rate: Any, bound: float, ax: Any) -> Any:
    """Draw R, R_c and their difference by step, under the bound."""
    ax = subplots(size=(6, 3.6))[0] if ax is None else ax
    ax.plot(rate, "--", color=GREEN, label="R, all rows")
    ax.plot(class_rate, "-.", color=ORANGE, label="$R_c$, within classes")
    ax.plot(rate - class_rate, color=BLUE, label="ΔR")
    ax.axhline(bound, ls=":", color=GREY, label="bound on ΔR")
    finish(ax, "step", "bits")
    ax.legend(fontsize="small")
    return ax
