"""Many layers and all their baselines at once."""

from ._audit import Audit, audit
from ._probe_layers import probe_layers
from ._probe_report import ProbeReport

__all__ = ["Audit", "ProbeReport", "audit", "probe_layers"]
