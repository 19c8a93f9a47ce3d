"""The names by which pickles find the parts inside estimators and results.

These classes are not for direct use. They are listed here so that a stored object does
not depend on where in the package its parts are defined.
"""

from ._compat import create, publish
from ._evaluation._class_metrics import RecallAtFPR
from ._evaluation._evidence import Evidence, Sample
from ._inputs._targets import Target
from ._math._cpu._neighbors import NeighborIndex
from ._math._moments import Moments
from .probing._second_opinion import SecondOpinion
from .probing._selectivity import SelectivityScorer
from .similarity._cka_estimator import CKAStream

PARTS = (
    CKAStream,
    Evidence,
    Moments,
    NeighborIndex,
    RecallAtFPR,
    Sample,
    SecondOpinion,
    SelectivityScorer,
    Target,
    create,
)

publish(__name__, {part.__name__: part for part in PARTS})
