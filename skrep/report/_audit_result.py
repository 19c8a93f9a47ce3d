"""The result of an audit."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from .._display._plots import MAX_PANELS
from .._display._results import Table
from .._evaluation._report import Report
from .._math._types import Array
from ..causal import InterventionReport
from ..exceptions import Caution, abridged
from ..probing import PCACurve
from ..similarity import CKAMatrix, SimilarityMatrix
from ._page import page_body, whole_page
from ._probe_report import ProbeReport


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Report):
    """The result of `audit` and `audit_model`. In a notebook it is a page.

    Attributes
    ----------
    findings : list of str
        What the numbers say, in sentences.
    cautions : list of Caution
        What limits them.
    probes : ProbeReport
        The result of `probe_layers`, on all rows.
    cka : CKAMatrix
        CKA between the layers. This and all below are of the subsample.
    cka_twin : CKAMatrix or None
        CKA of the layers with those of the twins, on average, if there are any.
    neighbors : dict of str to ndarray of shape (n_layers * n_targets,)
        Leave-one-out neighbour errors: ``layer``, ``target``, ``error``,
        ``input_error``, ``random_error`` (the twins' mean) and ``chance_error``.
    pca : dict of (str, str) to PCACurve
        For each target and its best layer, the PCA curve.
    geometry : dict of str to ndarray of shape (n_layers * n_class_targets,)
        ΔR of centred unit rows at eps 0.5: ``layer``, ``target``, ``rate_reduction``,
        ``random`` (the twins' mean), ``shuffled`` (labels), ``bound``, and
        ``random_shuffled`` (the twins with shuffled labels).
    settings : dict of str to str
        What it takes to repeat the audit.
    similarity : SimilarityMatrix or None
        Debiased CKA between the layers, which the page shows. None for an audit that
        was stored without it.
    similarity_twin : SimilarityMatrix or None
        The same with the layers of the twins.
    pictures : dict of (str, str) to tuple of two ndarrays
        For each target that a 2-D PCA picture of its best layer hides, some rows of
        that picture, and their values or class codes.
    uses : dict of str to InterventionReport
        For each class target, where the model uses it; only from `audit_model`.
    methods : str
        A paragraph for a paper.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import audit
    >>> X, y = load_iris(return_X_y=True)
    >>> audit({"petal": X[:, 2:]}, y, random_state=0).cautions[0]
    "No input baseline: pass the network's inputs as inputs=."
    """

    findings: list[str]
    cautions: list[Caution]
    probes: ProbeReport
    cka: CKAMatrix
    cka_twin: CKAMatrix | None
    neighbors: dict[str, Array]
    pca: dict[tuple[str, str], PCACurve]
    geometry: dict[str, Array]
    settings: dict[str, str]
    _: KW_ONLY
    similarity: SimilarityMatrix | None = None
    similarity_twin: SimilarityMatrix | None = None
    pictures: dict[tuple[str, str], tuple[Array, Array]] = field(default_factory=dict)
    uses: dict[str, InterventionReport] = field(default_factory=dict)
    methods: str = ""

    @property
    def table(self) -> dict[str, Array]:
        """The table of the probes."""
        return self.probes.table

    def to_html(self, path: Any, *, title: str = "Audit of a network's layers") -> None:
        """Write one self-contained page; needs the plot extra.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        title : str, default="Audit of a network's layers"
            The page's heading.
        """
        Path(path).write_text(whole_page(self, title), "utf-8", "backslashreplace")

    def _repr_html_(self) -> str:
        return page_body(self)

    def _printed(self) -> tuple[list[Table], list[str]]:
        findings = self.findings
        if len(findings) > MAX_PANELS:
            findings = [*findings[:3], f"{len(findings) - 3:,} more are in .findings."]
        cautions = [f"Caution: {caution}" for caution in abridged(self.cautions)]
        return self.probes._printed()[0], [*findings, *cautions]

    def _draw(self, ax: Any) -> Any:
        return self.probes.plot(ax)
