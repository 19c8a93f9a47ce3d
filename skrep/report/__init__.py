"""Many layers and all their baselines at once."""

from ._audit import Audit, audit
from ._audit_model import audit_model
from ._compare_reports import compare_reports
from ._differences import ScoreDifferences
from ._probe_layers import probe_layers
from ._probe_report import ClassReport, ProbeReport
from ._probe_transfer import TransferReport, probe_transfer

__all__ = [
    "Audit",
    "ClassReport",
    "ProbeReport",
    "ScoreDifferences",
    "TransferReport",
    "audit",
    "audit_model",
    "compare_reports",
    "probe_layers",
    "probe_transfer",
]
