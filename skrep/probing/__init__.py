"""Can a target be read out of a layer?"""

from .._study.metrics._class_metrics import recall_at_fpr
from ._control_task import ControlTaskProbe, ControlTaskResult
from ._eraser import ConceptEraser
from ._mass_mean import MassMeanProbe
from ._mdl import MDLProbe
from ._selectivity import selectivity_scorer
from .logistic._logistic import LogisticProbe, LogisticProbeCV
from .ridge._ridge import RidgeProbe, RidgeProbeClassifier
from .ridge._ridge_cv import RidgeProbeClassifierCV, RidgeProbeCV
from .sequences._sequence_probe import SequenceProbe
from .studies._compare_reports import RunComparison, compare_reports, compare_runs
from .studies._differences import ScoreDifferences
from .studies._pca_curve import PCACurve, pca_probe_curve
from .studies._probe_curve import ProbeCurve, probe_curve
from .studies._probe_layers import probe_layers
from .studies._probe_report import ClassReport, ProbeReport
from .studies._probe_transfer import TransferReport, probe_transfer
from .studies._selected import SelectedLayers

__all__ = [
    "ClassReport",
    "ConceptEraser",
    "ControlTaskProbe",
    "ControlTaskResult",
    "LogisticProbe",
    "LogisticProbeCV",
    "MDLProbe",
    "MassMeanProbe",
    "PCACurve",
    "ProbeCurve",
    "ProbeReport",
    "RidgeProbe",
    "RidgeProbeCV",
    "RidgeProbeClassifier",
    "RidgeProbeClassifierCV",
    "RunComparison",
    "ScoreDifferences",
    "SelectedLayers",
    "SequenceProbe",
    "TransferReport",
    "compare_reports",
    "compare_runs",
    "pca_probe_curve",
    "probe_curve",
    "probe_layers",
    "probe_transfer",
    "recall_at_fpr",
    "selectivity_scorer",
]
