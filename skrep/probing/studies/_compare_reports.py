"""Compare two networks that were probed on the same rows and folds."""

from collections.abc import Mapping

from ..._inputs._layers import layer_name
from ..._study.reports._tables import columns_of
from ._differences import ScoreDifferences, difference_row
from ._probe_report import ProbeReport


def compare_reports(
    first: ProbeReport, second: ProbeReport, *, layers: Mapping[str, str] | None = None
) -> ScoreDifferences:
    """Find by how much one network's scores exceed another's, layer by layer.

    The differences are paired over held-out rows or groups, so they are sharper than
    the two reports' own intervals. Both studies need the same targets, groups and
    folds: give them the same ``cv`` and an int ``random_state``.

    Parameters
    ----------
    first, second : ProbeReport
        The results of `probe_layers`. The targets that both have are compared, at the
        confidence of the first.
    layers : mapping of str to str, default=None
        For layers of the first network, the layer of the second to compare each with.
        None pairs the layers that have the same name.

    Returns
    -------
    ScoreDifferences
        The first score less the second, for each layer and target.

    See Also
    --------
    ProbeReport.compare : The same for two layers of one network.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import compare_reports, probe_layers
    >>> y, noise = np.random.default_rng(0).normal(size=(2, 500))
    >>> sharp = probe_layers({"last": y + noise / 2}, y, random_state=0)
    >>> blurred = probe_layers({"last": y + noise}, y, random_state=0)
    >>> compare_reports(sharp, blurred).table["difference"].round(1)
    array([0.3])
    """
    for name, report in {"first": first, "second": second}.items():
        if not isinstance(report, ProbeReport):
            raise TypeError(
                f"{name} must be the result of probe_layers, or an audit's probes, got "
                f"{type(report).__name__}."
            )
    if not isinstance(layers, Mapping | None):
        raise TypeError(
            "layers must map each layer of the first report to one of the second, got "
            f"{layers!r}."
        )
    if layers is None:
        layers = {name: name for name in first._layers if name in second._layers}
    if not layers:
        raise ValueError(
            "The reports have no layer name in common. Say which to pair, as in "
            f"layers={{{first._layers[-1]!r}: {second._layers[-1]!r}}}."
        )
    targets = [target for target in first._metrics if target in second._metrics]
    if not targets:
        raise ValueError(
            f"The reports have no target in common: one has {list(first._metrics)} and "
            f"the other {list(second._metrics)}."
        )

    rows = []
    for layer, other_layer in layers.items():
        for target in targets:
            metric = first._metrics[target]
            if metric != second._metrics[target]:
                raise ValueError(
                    f"Target {target!r} was scored by {metric} in one report and by "
                    f"{second._metrics[target]} in the other."
                )
            own = first._evidence_of(layer, target)
            other = second._evidence_of(other_layer, target)
            if own and other and own.sample.fingerprint != other.sample.fingerprint:
                raise ValueError(
                    f"Target {target!r} was not scored on the same rows, groups and "
                    "folds in both reports, so its scores cannot be paired. Give both "
                    "studies the same y, groups and cv, and the same int random_state."
                )
            row = difference_row(target, metric, own, other, first.confidence)
            rows.append({"layer": layer_name(layer), **row})
    title = "The first report less the second"
    return ScoreDifferences(columns_of(rows), first.confidence, title)
