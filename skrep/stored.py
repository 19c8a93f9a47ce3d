"""The names by which pickles find the parts inside estimators and results.

These classes are not for direct use. They are listed here so that a stored object does
not depend on where in the package its parts are defined.
"""

from ._compat import create, publish
from ._core._moments import Moments
from ._core.search._index import NeighborIndex
from ._core.search._sparse_index import SparseIndex
from ._inputs._targets import Target
from ._study.inference._evidence import Evidence, Sample
from ._study.metrics._class_metrics import RecallAtFPR
from .neighbors._metric_index import MetricIndex
from .probing._selectivity import SelectivityScorer
from .probing.studies._given import with_splines
from .probing.studies._second_opinion import SecondOpinion
from .similarity._measure import FunctionMeasure
from .similarity.cka._cka_estimator import CKAStream

PARTS = (
    CKAStream,
    Evidence,
    FunctionMeasure,
    MetricIndex,
    Moments,
    NeighborIndex,
    RecallAtFPR,
    Sample,
    SecondOpinion,
    SelectivityScorer,
    SparseIndex,
    Target,
    create,
    with_splines,
)

publish(__name__, {part.__name__: part for part in PARTS})
