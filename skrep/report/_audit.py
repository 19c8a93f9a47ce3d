"""All the checks at once."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._config import config_context
from .._core._progress import watched
from .._core._relu_network import stand_in_layers
from .._core._rows import subsample
from .._core._types import Array, Seed
from .._inputs._arrays import RowOrder
from .._inputs._options import as_seed, check_int, draw_seed
from .._inputs._texts import holds_texts
from .._results._plots import MAP, MAX_PANELS, ONE_NETWORK, plot_curves
from .._results._report import ChanceByRow
from .._results._tables import Table
from .._study.inference._corrections import check_standard
from ..causal import InterventionReport
from ..exceptions import Caution, abridged, warn_of
from ..probing import PCACurve
from ..probing.sequences._sequence_probe import takes_sequences
from ..probing.studies._probe_layers import run_probes
from ..probing.studies._probe_report import ProbeReport
from ..probing.studies._questions import read_layers, read_targets, study_of_layers
from ..similarity import CKAMatrix, SimilarityMatrix
from ._findings import findings
from ._methods import describe_methods, describe_settings, describe_texts
from ._page import page_body, whole_page
from ._survey import Subsample, Survey


@dataclass(frozen=True, repr=False, eq=False)
class Audit(ChanceByRow):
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

    @property
    def design(self) -> str:
        """What was assumed about the rows, and the folds of the probes."""
        return self.probes.design

    @property
    def cautious(self) -> ProbeReport | None:
        """The report of the probes' cautious reading, if the rows had two."""
        return self.probes.cautious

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
        return self.probes._printed()[0], [*findings, *self._design_note(), *cautions]

    def _draw(self, ax: Any) -> Any:
        drawing = MAP if "column" in self.table else ONE_NETWORK
        return plot_curves(self.probes._curves(), ax, drawing)


def audit(
    layers: Any,
    y: Any,
    *,
    inputs: Any = None,
    random_layers: Any = None,
    probe: Any = None,
    cv: Any = 5,
    groups: Any = None,
    order: Any = "auto",
    types: Any = None,
    scoring: Any = None,
    task: str | Mapping[Any, str] | None = None,
    missing: str = "raise",
    baselines: Mapping[Any, ArrayLike] | None = None,
    given: ArrayLike | None = None,
    keep: bool = False,
    n_controls: int = 5,
    n_random: int = 5,
    confidence: float = 0.95,
    correction: str = "fwer",
    max_samples: int = 2000,
    n_jobs: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> Audit:
    """Run the probes, CKA, neighbours, PCA curves and coding rates, with baselines.

    Parameters
    ----------
    layers, y, inputs, random_layers, probe : as in `probe_layers`
        The network's layers, its targets, and the probe with its baselines.
    cv, groups, order, types : as in `probe_layers`
        The folds, and how rows depend on each other. All parts follow one design.
    scoring, task, missing, baselines, given, keep : as in `probe_layers`
        How targets are read and scored, and further baselines. The last three concern
        only the probes.
    n_controls, n_random, confidence, correction : as in `probe_layers`
        The numbers of controls and stand-ins, and how sure the verdicts must be.
    max_samples : int, default=2000
        Probes use all rows. The other parts use a random subset of at most this many.
    n_jobs : int, default=None
        The number of layers to probe at once.
    random_state : int, Generator or RandomState, default=None
        The source of all randomness. The seed that was used is in the settings.
    verbose : bool, default=False
        Whether to show progress bars; needs the ``progress`` extra.

    Returns
    -------
    Audit
        The findings, the cautions and the numbers behind them.

    See Also
    --------
    audit_model : The same from a model, with the layers and twins made for you.

    Examples
    --------
    >>> from skrep import RandomReLUFeatures, audit
    >>> from skrep.datasets import make_damped_oscillations
    >>> X, y = make_damped_oscillations(1000, random_state=0)
    >>> H = RandomReLUFeatures(random_state=1).fit_transform(X)
    >>> result = audit({"H": H}, {"ω": y[:, 0]}, inputs=X, random_state=0)
    >>> result.findings[0]  # doctest: +ELLIPSIS
    'ω can be read from layer “H” (R² 0.9...), but a random ReLU net does as well ...'
    """
    questions = read_targets(
        y, probe=probe, scoring=scoring, task=task, missing=missing
    )
    layers, random_layers = read_layers(layers, random_layers, probe, questions)
    seed = as_seed(random_state)
    rng = np.random.default_rng(seed + 1)
    cv = list(cv) if isinstance(cv, Iterator) else cv
    n_rows = questions.n_rows
    rows = subsample(n_rows, check_int(max_samples, "max_samples", 20), rng)
    options: dict[str, Any] = {
        "probe": probe,
        "cv": cv,
        "scoring": scoring,
        "task": task,
        "missing": missing,
        "n_controls": n_controls,
        "n_random": n_random,
        "confidence": confidence,
        "correction": correction,
    }
    with TemporaryDirectory(prefix="skrep-") as folder:
        sample = Subsample(rows, n_rows, folder)
        sampled = {
            name: sample.take(X, f"Layer {name!r}") for name, X in layers.items()
        }
        if random_layers is not None:
            random_layers = sample.watch_twins(random_layers, list(layers))

        # The probes use all rows, and all parts follow one design.
        row_order = RowOrder(y=y, groups=groups, order=order, types=types)
        study = study_of_layers(
            layers,
            questions,
            check_standard(confidence, correction),
            seed,
            groups=groups,
            order=order,
            types=types,
            given=given,
        )
        design = study.design
        probes = run_probes(
            study,
            questions,
            layers,
            random_layers,
            row_order,
            inputs=inputs,
            probe=probe,
            cv=cv,
            types=types,
            baselines=baselines,
            given=given,
            keep=keep,
            n_controls=n_controls,
            n_random=n_random,
            n_jobs=n_jobs,
            verbose=verbose,
        )

        # All other parts use the subsample. Their cautions go on the page.
        has_texts = holds_texts(inputs)
        inputs = None if inputs is None or has_texts else sample.take(inputs, "inputs")
        widths = [X.shape[1] for X in sampled.values()]
        for _ in range(probes.n_twins if probes.stand_ins else 0):
            made = stand_in_layers(inputs, widths, draw_seed(rng))
            sample.add_twin(zip(sampled, made, strict=True))
        survey = Survey(sampled, sample, questions.targets, design, cv, seed)
        with config_context(silence="all"), watched(verbose):
            similarities = survey.compare_layers(verbose)
            neighbors = survey.neighbor_table(inputs, questions.names, verbose)
            geometry = survey.geometry_table(verbose)
            pca = survey.pca_curves(probes.table, questions.metrics)
    warn_of(caution for caution in survey.cautions if caution.code == "undefined_cka")

    return Audit(
        findings=list(findings(probes, similarities.debiased_twin)),
        cautions=[*probes._gaps(), *probes.cautions, *survey.cautions],
        probes=probes,
        cka=similarities.plain,
        cka_twin=similarities.plain_twin,
        neighbors=neighbors,
        pca=pca,
        geometry=geometry,
        settings=describe_settings(probes, sampled, options, given, max_samples, seed),
        similarity=similarities.debiased,
        similarity_twin=similarities.debiased_twin,
        pictures=survey.pictures,
        methods=describe_methods(
            probes, probe, n_controls, len(rows), design.series is not None
        )
        + describe_texts(has_texts, takes_sequences(probe)),
    )
