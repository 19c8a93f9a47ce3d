"""Does a direction steer a model, or does any vector of its length do as much?"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from .._core._progress import counting
from .._core._types import Array, Seed
from .._core._wording import listing
from .._inputs._arrays import check_matrix, check_row_order, unwrap
from .._inputs._labels import as_array
from .._inputs._layers import layer_name
from .._inputs._options import check_int, check_option, check_real, check_rng, draw_seed
from .._results._plots import Drawing
from .._results._readings import conclude
from .._results._report import Report
from .._results._tables import columns_of
from .._study._study import Study
from .._study.design._design import declared_design
from .._study.design._discovery import designs_of_means, with_exact_copies
from .._study.inference._corrections import Standard
from .._study.inference._effects import direction_steers, effect_of_direction
from .._study.inference._evidence import Interval, ratio_evidence, tail_for
from ..exceptions import Caution, warn_of
from ..networks.running._shortcuts import attempts
from ..networks.sites._names import as_patterns, matches
from ..networks.sites._positions import check_positions
from ..networks.sites._site import Site
from ._continuations import Continuer
from ._edits import MODES
from ._passes import check_experiment, running
from ._random_directions import directions_like, read_differences
from ._steering import Curve, steer_generation, steer_one_pass


@dataclass(frozen=True, repr=False, eq=False)
class SteeringCurve(Report):
    """The result of `steering_curve`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers * n_strengths,)
        A row for each ``layer`` and ``strength``. It plots as curves.

        - ``change``: the mean change in the output.
        - ``random_change``: its mean over the random directions. One more of them would
          lie between ``random_change_low`` and ``random_change_high``.
        - ``effect``, from ``effect_low`` to ``effect_high``: their difference. The
          interval is not corrected.
        - ``divergence`` and ``random_divergence``: the mean KL divergence, in nats, of
          the edited distribution of the next token or the class from the unedited one.
          With `generate`, that is the mean over the new tokens. They are NaN if the
          model gives no logits, or if another edit is in force while it generates.
        - ``steers``: whether the change lies beyond both 0 and what a random direction
          gives, on either side, corrected for the table.
        - ``undecided``: there is only one row or group.
    samples : dict of (str, float) to list
        With ``generate``, the continuations of the first three rows for each layer and
        strength.
    n_samples : int
        The number of rows.
    n_controls : int
        The number of random directions.
    confidence : float
        The level of the intervals and verdicts.
    design : str
        What was assumed about the rows.
    notes : tuple of str
        The sentences that are printed below the table.
    cautions : tuple of Caution
        The warnings that were issued.

    Examples
    --------
    >>> import torch
    >>> from skrep import steering_curve
    >>> model, X = torch.nn.Sequential(torch.nn.Tanh()), torch.randn(50, 2)
    >>> steering_curve(
    ...     model, X, "0", [1, 0], output=lambda out: out[:, 0], strengths=[2]
    ... ).table["change"].round(2)
    array([2.])
    """

    table: dict[str, Array]
    samples: dict[tuple[str, float], list[Any]]
    n_samples: int
    n_controls: int
    confidence: float
    design: str
    notes: tuple[str, ...]
    cautions: tuple[Caution, ...]

    _heading = "Steering"
    _value = "change"
    _has_cautious_value = False
    _drawing = Drawing("lines", "strength", below="divergence")

    @property
    def chance(self) -> float:
        """The effect of an edit that does what random ones do, which is 0."""
        return 0.0


def steering_curve(
    model: Any,
    inputs: Any,
    layer: str | Sequence[str] | None,
    direction: Any,
    *,
    output: Callable[..., Any],
    strengths: ArrayLike,
    mode: str = "add",
    generate: Mapping[str, Any] | None = None,
    positions: Any = "all",
    tokenizer: Any = None,
    template_options: Mapping[str, Any] | None = None,
    groups: ArrayLike | None = None,
    order: Any = "auto",
    n_controls: int = 10,
    confidence: float = 0.95,
    layout: str | Mapping[str, str] | None = None,
    batch_size: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> SteeringCurve:
    """Add a direction at several strengths, beside random directions of its length.

    Parameters
    ----------
    model : torch module
        The whole model, up to its prediction. It runs with dropout off.
    inputs : array-like of shape (n_samples, ...), dict of them, DataLoader, or list
        What the model takes, or texts or chats, as in `extract_layers`.
    layer : str, list of str or None
        Named as in `extract_layers`. Each layer is steered by itself. With None,
        `direction` maps names or patterns to vectors, and those layers are all steered
        together.
    direction : array-like of shape (n_units,) or (n_layers, n_units), or mapping
        The vector to add, or one for each layer, in order or by name.
    output : callable
        Maps what the model returns to one number for each row, as in `patching_test`.
        With `generate`, it gets the list of continuations: texts if there is a
        tokenizer, and else lists of ids.
    strengths : array-like of shape (n_strengths,)
        The multiples of the direction that are added. They may be negative.
    mode : {"add", "remove"}, default="add"
        "remove" projects the direction out, and each control its own. A strength is
        then the share that is removed.
    generate : dict, default=None
        Options for ``model.generate``, such as ``{"max_new_tokens": 20}``. The edits
        are then judged by the text that is generated under them. A sampled row gets the
        same random numbers under every edit.
    positions : str, int, array, slice or mapping, default="all"
        Where to add it, as in `intervene`.
    tokenizer : transformers tokenizer, default=None
        The model's own, if `inputs` holds texts or chats.
    template_options : dict, default=None
        Options of the tokenizer's chat template, as in `extract_layers`.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent. Intervals then count groups. Copies of an
        input are one group.
    order : "auto", bool or array-like of shape (n_samples,), default="auto"
        As in `probe_layers`. The rows are plainly a series if their effects wander.
        Intervals then count runs.
    n_controls : int, default=10
        The number of random directions; at least 2. Each layer and strength takes
        ``1 + n_controls`` passes over the rows.
    confidence : float, default=0.95
        The level of the two-sided intervals.
    layout : str or mapping of layer to str, default=None
        As in `extract_layers`.
    batch_size : int, default=None
        The rows in a pass; by default 32.
    random_state : int, Generator or RandomState, default=None
        The source of the random directions.
    verbose : bool, default=False
        Whether to show progress, with the time left; needs the ``progress`` extra.

    Returns
    -------
    SteeringCurve
        The change at each layer and strength, beside that of random directions.

    See Also
    --------
    intervene : Adds the vector in your own calls, and in ``generate``.
    MassMeanProbe : Its ``direction_`` is a vector to add.

    Examples
    --------
    >>> import torch
    >>> from skrep import steering_curve
    >>> X = torch.randn(50, 16, generator=torch.manual_seed(0))
    >>> model = torch.nn.Sequential(torch.nn.Tanh())
    >>> table = steering_curve(
    ...     model, X, "0", torch.eye(16)[0], output=lambda out: out[:, 0],
    ...     strengths=[-1, 0, 2], random_state=0,
    ... ).table
    >>> table["change"].round(2), table["steers"]
    (array([-1.,  0.,  2.]), array([ True, False,  True]))
    """
    # The tokens that are to be generated are not among the inputs.
    in_inputs = positions if generate is None else "all"
    experiment = check_experiment(
        model, inputs, output, in_inputs, tokenizer, template_options, batch_size
    )
    mode = check_option(mode, "mode", MODES)
    if layer is None and not isinstance(direction, Mapping):
        raise TypeError("With layer=None, direction must map layers to vectors.")
    n_rows = experiment.feed.n_rows
    if np.ndim(strengths) != 1:
        raise ValueError(f"strengths must be a list of numbers, got {strengths!r}.")
    strengths = check_matrix(strengths, "strengths").astype(float).ravel()
    check_row_order(inputs=inputs, groups=groups)
    declared = declared_design(n_rows, groups, order, may_cross=False)
    n_controls = check_int(n_controls, "n_controls", 2)
    confidence = check_real(confidence, "confidence", below=1)
    rng = check_rng(random_state)

    continuer = None
    if generate is not None:
        continuer = Continuer(experiment.model, tokenizer, generate, draw_seed(rng))
        selection = check_positions(
            positions, experiment.model, tokenizer, template_options
        )
        if any(position.is_by_row for position in selection.positions.values()):
            raise ValueError("With generate, positions must mean the same in each row.")

    patterns = as_patterns(direction if layer is None else layer)
    for attempt in attempts():
        with attempt, running(experiment, patterns, layout) as passes:
            directions = _check_directions(
                direction, passes.reader.sites, passes.runner.modules
            )
            design, repeats = with_exact_copies(declared, passes.copies())
            cautions = list(passes.cautions())
            cautions += filter(None, [design.obstacle])
            warn_of(cautions)
            differences = read_differences(passes, rng)
            if layer is None:
                vectors = _with_shared_controls(
                    directions, differences, n_controls, rng
                )
                by_curve = {" + ".join(patterns): vectors}
            else:
                by_curve = {
                    name: {
                        name: _with_controls(vector, differences[name], n_controls, rng)
                    }
                    for name, vector in directions.items()
                }
            curves = {
                name: Curve(vectors, strengths, mode, n_rows)
                for name, vectors in by_curve.items()
            }
            total = sum(curve.n_edited_rows for curve in curves.values())
            with counting(verbose, "Steering rows", total) as on_rows:
                if continuer is None:
                    steer_one_pass(passes, list(curves.values()), on_rows)
                else:
                    steer_generation(
                        passes,
                        list(curves.values()),
                        continuer,
                        selection,
                        layout,
                        on_rows,
                    )
            unread = passes.unread_layers()

    n_claims = len(curves) * max(int(np.count_nonzero(strengths)), 1)
    standard = Standard(confidence, n_claims=n_claims)
    steered = np.vstack([curve.changes[:, 0] for curve in curves.values()])
    study = Study.of(designs_of_means(design, repeats, steered.T), standard, rng)
    reports = study.each(
        partial(_report, curves, strengths, n_controls, cautions + unread)
    )
    return conclude(study, reports, warned=cautions)


def _report(
    curves: Mapping[str, Curve],
    strengths: Array,
    n_controls: int,
    cautions: Sequence[Caution],
    study: Study,
) -> SteeringCurve:
    """Return the report of one reading."""
    design = study.design
    confidence = study.standard.confidence
    rows = []
    samples = {}
    for (name, curve), (i, strength) in product(
        curves.items(), enumerate(strengths.tolist())
    ):
        figures = _judge(curve.changes[i], curve.divergences[i], study)
        rows.append({"layer": name, "strength": strength, **figures})
        if texts := curve.samples[i]:
            samples[name, strength] = [texts[row] for row in sorted(texts)]
    note = (
        "The effect is the change beyond that of random directions of the same length, "
        f"with a {100 * confidence:g}% interval over {design.unit_name} and "
        f"{n_controls} directions. Each yes is corrected for the table. A divergence "
        "of over a nat or so means that the model's other predictions have changed too."
    )
    return SteeringCurve(
        table=columns_of(rows),
        samples=samples,
        n_samples=design.n_rows,
        n_controls=n_controls,
        confidence=confidence,
        design=design.describe(),
        notes=(note,),
        cautions=tuple(cautions),
    )


def _check_directions(
    direction: Any, sites: Sequence[Site], modules: Collection[str]
) -> dict[str, Array]:
    """Return each layer's vector, which must have a value for each of its units."""
    names = [site.name for site in sites]
    if (
        callable(direction)
        or hasattr(direction, "fit")
        or direction is None
        or np.isscalar(direction)
    ):
        raise TypeError(
            f"direction must be a vector, or one for each layer; got "
            f"{type(direction).__name__}. Of a MassMeanProbe, pass direction_."
        )
    if isinstance(direction, Mapping):
        direction = {layer_name(key): vector for key, vector in direction.items()}
        keys = {n: [k for k in direction if matches(n, k, modules)] for n in names}
        if missing := [name for name in names if not keys[name]]:
            raise ValueError(f"direction has no vector for {listing(missing)}.")
        given = [
            direction[name if name in direction else keys[name][0]] for name in names
        ]
    else:
        direction = (
            direction if isinstance(direction, list | tuple) else as_array(direction)
        )
        if np.ndim(unwrap(direction[0])) == 0 or len(direction) == 1:
            given = [direction] * len(names)
        elif len(given := list(direction)) != len(names):
            raise ValueError(
                f"direction has {len(given)} vectors for {len(names)} layers."
            )
    vectors = {}
    for site, of_site in zip(sites, given, strict=True):
        vector = check_matrix(of_site, "direction").astype(float).ravel()
        sizes = enumerate(site.shape, 1)
        width = np.prod(
            [size for axis, size in sizes if axis not in site.position_axes()],
            dtype=int,
        )
        if len(vector) != width:
            raise ValueError(
                f"direction has {len(vector)} units, but layer {site.name!r} has "
                f"{width}."
            )
        if not vector.any():
            raise ValueError(f"direction is all 0 for layer {site.name!r}.")
        vectors[site.name] = vector
    return vectors


def _with_controls(
    vector: Array, differences: Array, n_controls: int, rng: np.random.Generator
) -> Array:
    return np.vstack([vector, directions_like(vector, differences, n_controls, rng)])


def _with_shared_controls(
    directions: Mapping[str, Array],
    differences: Mapping[str, Array],
    n_controls: int,
    rng: np.random.Generator,
) -> dict[str, Array]:
    """Return controls that are as alike across layers as the directions are.

    Vectors that agree add up along a residual stream, and unrelated ones would not.
    """
    seed = draw_seed(rng)
    by_vector: dict[bytes, Array] = {}
    for name, vector in directions.items():
        if vector.tobytes() not in by_vector:
            by_vector[vector.tobytes()] = _with_controls(
                vector, differences[name], n_controls, np.random.default_rng(seed)
            )
    return {name: by_vector[vector.tobytes()] for name, vector in directions.items()}


def _judge(changes: Array, divergences: Array, study: Study) -> dict[str, Any]:
    """Return the figures of one layer and strength, given those of its vectors."""
    design, standard = study.design, study.standard
    ones = np.ones(changes.shape[1])
    units = design.clusters[0] if design.clusters else None
    change, *controls = (ratio_evidence(row, ones, units) for row in changes)
    scores = [control.score for control in controls]
    tail = tail_for(standard.confidence)
    reach = stdtrit(len(scores) - 1, 1 - tail) * np.std(scores, ddof=1)
    reach *= np.sqrt(1 + 1 / len(scores))
    middle = float(np.mean(scores))
    row = {
        "change": change.score,
        **Interval(middle, middle - reach, middle + reach).columns("random_change"),
        **effect_of_direction(change, controls, tail).columns("effect"),
        "divergence": float(divergences[0].mean()),
        "random_divergence": float(divergences[1:].mean()),
    }
    steers = direction_steers(change, controls, standard)
    return row | study.decide({"steers": steers}).columns()
