"""All the checks at once."""

from collections.abc import Iterator, Mapping
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._config import config_context
from .._inputs._labels import check_groups
from .._inputs._layers import name_layers
from .._inputs._options import as_seed, check_int, draw_seed
from .._math._relu_network import stand_in_layers
from .._math._shuffle import subsample
from .._math._types import Seed
from ..exceptions import warn_of
from ..probing._plan import read_targets
from ._audit_result import Audit
from ._findings import findings
from ._methods import describe_methods, describe_settings
from ._probe_layers import probe_layers
from ._subsample import Subsample
from ._survey import Survey


def audit(
    layers: Any,
    y: Any,
    *,
    inputs: Any = None,
    random_layers: Any = None,
    probe: Any = None,
    cv: Any = 5,
    groups: Any = None,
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
    max_samples: int = 2000,
    n_jobs: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> Audit:
    """Run the probes, CKA, neighbours, PCA curves and coding rates, with baselines.

    Parameters
    ----------
    layers, y, inputs, random_layers, probe, cv, groups, types : as in `probe_layers`
        The network's layers, its targets, and the baselines and folds of the probes.
    scoring, task, missing, baselines, given, keep : as in `probe_layers`
        How targets are read and scored, and further baselines. The last three concern
        only the probes.
    n_controls, n_random, confidence : as in `probe_layers`
        The numbers of controls and stand-ins, and the level of the intervals.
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
    layers = name_layers(layers)
    readings = read_targets(y, probe=probe, scoring=scoring, task=task, missing=missing)
    seed = as_seed(random_state)
    rng = np.random.default_rng(seed + 1)
    cv = list(cv) if isinstance(cv, Iterator) else cv
    n_rows = len(readings.targets[0].values)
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
    }
    with TemporaryDirectory(prefix="skrep-") as folder:
        sample = Subsample(rows, n_rows, folder)
        own = {name: sample.take(X, f"Layer {name!r}") for name, X in layers.items()}
        if random_layers is not None:
            random_layers = sample.watch_twins(random_layers, list(layers))

        # The probes use all rows.
        probes = probe_layers(
            layers,
            y,
            inputs=inputs,
            random_layers=random_layers,
            groups=groups,
            types=types,
            baselines=baselines,
            given=given,
            keep=keep,
            n_jobs=n_jobs,
            random_state=seed,
            verbose=verbose,
            **options,
        )

        # All other parts use the subsample. Their cautions go on the page.
        inputs = None if inputs is None else sample.take(inputs, "inputs")
        widths = [X.shape[1] for X in own.values()]
        for _ in range(probes.n_twins if probes.stand_ins else 0):
            made = stand_in_layers(inputs, widths, draw_seed(rng))
            sample.add_twin(zip(own, made, strict=True))
        survey = Survey(
            own, sample, readings.targets, check_groups(groups, n_rows), cv, seed
        )
        with config_context(silence="all"):
            similarities = survey.compare_layers()
            neighbors = survey.neighbor_table(inputs, readings.names)
            geometry = survey.geometry_table(verbose)
            pca = survey.pca_curves(probes.table, readings.metrics)
    warn_of(own for own in survey.cautions if own.code == "undefined_cka")

    return Audit(
        findings=list(findings(probes, similarities.debiased_twin)),
        cautions=[*probes._gaps(), *probes.cautions, *survey.cautions],
        probes=probes,
        cka=similarities.plain,
        cka_twin=similarities.plain_twin,
        neighbors=neighbors,
        pca=pca,
        geometry=geometry,
        settings=describe_settings(probes, own, options, given, max_samples, seed),
        similarity=similarities.debiased,
        similarity_twin=similarities.debiased_twin,
        pictures=survey.pictures,
        methods=describe_methods(probes, probe, n_controls, len(rows)),
    )
