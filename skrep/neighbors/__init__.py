"""Are nearby rows alike?"""

from ._error import NNErrorResult, nn_error
from ._projection import ProjectionCheck, check_projection
from ._scorer import NNErrorScorer

__all__ = [
    "NNErrorResult",
    "NNErrorScorer",
    "ProjectionCheck",
    "check_projection",
    "nn_error",
]
