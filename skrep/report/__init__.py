"""Many layers and all their baselines at once."""

from ._probe_layers import probe_layers
from ._probe_report import ProbeReport

__all__ = ["ProbeReport", "probe_layers"]
