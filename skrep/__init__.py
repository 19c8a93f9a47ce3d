"""Analyse neural representations, each number with the baseline that it needs."""

from . import datasets
from .exceptions import SkrepWarning
from .neighbors import (
    NNErrorResult,
    NNErrorScorer,
    ProjectionCheck,
    check_projection,
    nn_error,
)
from .networks import RandomReLUFeatures, extract_layers, random_twin
from .probing import (
    ControlTaskProbe,
    ControlTaskResult,
    PCACurve,
    RidgeProbe,
    RidgeProbeClassifier,
    RidgeProbeClassifierCV,
    RidgeProbeCV,
    pca_probe_curve,
    selectivity_scorer,
)
from .report import ProbeReport, probe_layers
from .similarity import (
    CKAMatrix,
    LinearCKA,
    PermutationResult,
    cka_matrix,
    cka_permutation_test,
    cka_scorer,
    linear_cka,
    mean_cca,
    mutual_knn,
    procrustes_distance,
    pwcca,
    rbf_cka,
    rsa,
    svcca,
)

__version__ = "0.1.0"

__all__ = [
    "CKAMatrix",
    "ControlTaskProbe",
    "ControlTaskResult",
    "LinearCKA",
    "NNErrorResult",
    "NNErrorScorer",
    "PCACurve",
    "PermutationResult",
    "ProbeReport",
    "ProjectionCheck",
    "RandomReLUFeatures",
    "RidgeProbe",
    "RidgeProbeCV",
    "RidgeProbeClassifier",
    "RidgeProbeClassifierCV",
    "SkrepWarning",
    "check_projection",
    "cka_matrix",
    "cka_permutation_test",
    "cka_scorer",
    "datasets",
    "extract_layers",
    "linear_cka",
    "mean_cca",
    "mutual_knn",
    "nn_error",
    "pca_probe_curve",
    "probe_layers",
    "procrustes_distance",
    "pwcca",
    "random_twin",
    "rbf_cka",
    "rsa",
    "selectivity_scorer",
    "svcca",
]
