"""Can a target be read out of a layer?"""

from .._evaluation._class_metrics import recall_at_fpr
from ._control_task import ControlTaskProbe, ControlTaskResult
from ._eraser import ConceptEraser
from ._logistic import LogisticProbe, LogisticProbeCV
from ._mass_mean import MassMeanProbe
from ._mdl import MDLProbe
from ._pca_curve import PCACurve, pca_probe_curve
from ._ridge import RidgeProbe, RidgeProbeClassifier
from ._ridge_cv import RidgeProbeClassifierCV, RidgeProbeCV
from ._selectivity import selectivity_scorer

__all__ = [
    "ConceptEraser",
    "ControlTaskProbe",
    "ControlTaskResult",
    "LogisticProbe",
    "LogisticProbeCV",
    "MDLProbe",
    "MassMeanProbe",
    "PCACurve",
    "RidgeProbe",
    "RidgeProbeCV",
    "RidgeProbeClassifier",
    "RidgeProbeClassifierCV",
    "pca_probe_curve",
    "recall_at_fpr",
    "selectivity_scorer",
]
