"""Turn the arguments of a probing study into a `Prober`."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier

from .._evaluation._design import make_design
from .._evaluation._metric import metric_for
from .._inputs._targets import Target, check_targets
from ._control_task import ControlTaskProbe
from ._fitter import check_probe
from ._prober import Prober
from ._ridge_base import USE_A_CLASSIFIER


def plan_probes(
    y: Any,
    *,
    probe: Any,
    scoring: Any,
    cv: Any,
    groups: ArrayLike | None,
    rng: np.random.Generator,
    types: ArrayLike | None = None,
    n_controls: int = 0,
) -> Prober:
    """Validate a study's arguments. Its cautions are left in the design, not issued."""
    targets = match_targets(check_targets(y), probe)
    metrics = [metric_for(target, scoring) for target in targets]
    design = make_design(
        targets,
        metrics,
        cv=cv,
        groups=groups,
        rng=rng,
        types=types,
        n_controls=n_controls,
    )
    cautions = [
        f"Target {target.name!r} is read as {target.n_classes} classes, for "
        f"{len(target.values)} rows. If it is a quantity, pass floats."
        for target in targets
        if target.n_classes
        > max(
            len(target.values)
            / (10 if np.asarray(target.classes).dtype.kind in "iu" else 2),
            20,
        )
    ]
    return Prober(replace(design, cautions=(*cautions, *design.cautions)), probe)


def match_targets(targets: list[Target], probe: Any) -> list[Target]:
    """Return the targets as a user's probe, if there is one, will see them."""
    if probe is None:
        return targets
    if isinstance(check_probe(probe), ControlTaskProbe):
        raise TypeError("Pass the inner probe: the controls are run for you.")
    return [_match(target, probe) for target in targets]


def _match(target: Target, probe: Any) -> Target:
    """Return the target as `probe` will see it, or say why the two do not fit."""
    if bool(target.n_classes) == is_classifier(probe):
        return target
    if target.n_classes:
        raise ValueError(
            f"Target {target.name!r} holds classes, but the probe is a regressor. "
            f"{USE_A_CLASSIFIER} For a quantity, pass floats."
        )
    if (target.values % 1).any():
        raise ValueError(
            f"Target {target.name!r} is a quantity, but the probe is a classifier. Use "
            "a regressor such as RidgeProbe."
        )
    return check_targets({target.name: target.values.astype(np.int64)})[0]
