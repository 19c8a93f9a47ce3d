"""What shape does a representation have?"""

from ._clustering import CodingLengthClustering
from ._collapse import NeuralCollapse, neural_collapse
from ._contrast import info_nce, plot_cosines
from ._describe_layers import LayerDescription, describe_layers
from ._embedding import MCR2Embedding
from ._loss import rate_reduction_loss
from ._nearest_subspace import NearestSubspaceClassifier, subspace_angles
from ._points import MovedPoints, RateHistory, maximize_rate_reduction
from ._rates import (
    coding_length,
    coding_rate,
    rate_reduction,
    rate_reduction_bound,
    rate_reduction_scorer,
)

__all__ = [
    "CodingLengthClustering",
    "LayerDescription",
    "MCR2Embedding",
    "MovedPoints",
    "NearestSubspaceClassifier",
    "NeuralCollapse",
    "RateHistory",
    "coding_length",
    "coding_rate",
    "describe_layers",
    "info_nce",
    "maximize_rate_reduction",
    "neural_collapse",
    "plot_cosines",
    "rate_reduction",
    "rate_reduction_bound",
    "rate_reduction_loss",
    "rate_reduction_scorer",
    "subspace_angles",
]
