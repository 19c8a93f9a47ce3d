"""Analyse neural representations, each number with the baseline that it needs."""

from . import datasets
from .exceptions import SkrepWarning
from .networks import RandomReLUFeatures, extract_layers, random_twin
from .probing import (
    ControlTaskProbe,
    ControlTaskResult,
    RidgeProbe,
    RidgeProbeClassifier,
    RidgeProbeClassifierCV,
    RidgeProbeCV,
    selectivity_scorer,
)
from .report import ProbeReport, probe_layers

__version__ = "0.1.0"

__all__ = [
    "ControlTaskProbe",
    "ControlTaskResult",
    "ProbeReport",
    "RandomReLUFeatures",
    "RidgeProbe",
    "RidgeProbeCV",
    "RidgeProbeClassifier",
    "RidgeProbeClassifierCV",
    "SkrepWarning",
    "datasets",
    "extract_layers",
    "probe_layers",
    "random_twin",
    "selectivity_scorer",
]
