"""Any measure of similarity between all the layers of one network, or of two."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._evaluation._evidence import tail_for
from .._evaluation._sweep import Source, Sweep
from .._inputs._labels import check_groups
from .._inputs._layers import Layers, has_named_layers, name_layers, read_twins
from .._inputs._options import check_int, check_real, check_rng
from .._math._permutation import corrected_pvalues
from .._math._types import Array, Seed
from ..exceptions import warn_of
from ._matrix_result import SimilarityMatrix
from ._measure import Measure
from ._panel import Workers, read_grid
from ._study import evidence_of_cells, find_measure, null_matrices, open_panel


def similarity_matrix(
    layers_a: Any,
    layers_b: Any = None,
    *,
    measure: str | Measure | Callable[[Array, Array], float] = "debiased_cka",
    groups: ArrayLike | None = None,
    random_layers: Any = None,
    n_permutations: int = 199,
    confidence: float | None = 0.95,
    n_jobs: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> SimilarityMatrix:
    """Compare every pair of layers, with chance levels, intervals and p-values.

    Parameters
    ----------
    layers_a : mapping of str to array-like of shape (n_samples, ...)
        The layers. A list gets the names "0", "1", ...; one array is one layer.
    layers_b : mapping of str to array-like of shape (n_samples, ...), default=None
        Other layers for the same rows. None compares `layers_a` with themselves.
    measure : str, Measure or callable, default="debiased_cka"
        "debiased_cka", "linear_cka", "rbf_cka", "mean_cca", "svcca", "pwcca",
        "procrustes_distance", "rsa" or "mutual_knn". For other options, pass that
        function in a ``functools.partial``. Any other function gets two 2-D arrays and
        returns a number that is high when they are alike. For a distance, see
        `make_measure`.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent. Intervals leave out whole groups, and
        permutations exchange groups: of any size if one side is constant in them, and
        else of equal size. Debiased CKA also leaves out the pairs of rows within a
        group, so that its chance level stays 0.
    random_layers : iterable of mappings, default=None
        The layers of untrained twins. With two networks, pass a twin of the first and
        then one of the second, and so on in turn, or a pair of lists of twins. With one
        network, each twin is compared with itself.
    n_permutations : int, default=199
        The shuffles of the rows behind the p-values, and behind chance levels that have
        no formula. 0 skips them. For the CCA family and for Procrustes, each one costs
        about half as much as the values.
    confidence : float or None, default=0.95
        The level of the two-sided intervals; None skips them. For any measure but
        debiased CKA, they cost 20 times as much as the values.
    n_jobs : int, default=None
        The number of threads. Linear algebra uses all cores anyway.
    random_state : int, Generator or RandomState, default=None
        The source of the permutations, and of the parts that intervals leave out.
    verbose : bool, default=False
        Whether to show progress bars; needs the ``progress`` extra.

    Returns
    -------
    SimilarityMatrix
        The values and their baselines, and which layer matches which.

    See Also
    --------
    compare_similarity : Whether one layer is more like a reference than another is.
    cka_matrix : Linear CKA alone, for layers on disk or on a cluster.

    References
    ----------
    Kornblith, Norouzi, Lee and Hinton (2019). Similarity of Neural Network
    Representations Revisited. ICML.

    Song, Smola, Gretton, Bedo and Borgwardt (2012). Feature Selection via Dependence
    Maximization. JMLR 13.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import similarity_matrix
    >>> A, B, noise = np.random.default_rng(0).normal(size=(3, 200, 10))
    >>> result = similarity_matrix({"a": A}, {"b": B, "c": A + noise}, random_state=0)
    >>> result.matches, result.pvalues <= 0.05
    ({'a': 'c'}, array([[False,  True]]))
    """
    chosen = find_measure(measure)
    n_permutations = check_int(n_permutations, "n_permutations", 0)
    if confidence is not None:
        confidence = check_real(confidence, "confidence", below=1)
    jackknife_rng, permutation_rng = map(
        check_rng, check_rng(random_state).integers(2**31, size=2)
    )
    sides = {"layers_a": name_layers(layers_a, "layers_a")}
    if layers_b is not None:
        sides["layers_b"] = name_layers(layers_b, "layers_b")
    names = [list(layers) for layers in sides.values()]
    grid = read_grid(sides, min_rows=chosen.min_rows, cost=chosen._memory)
    group_codes = check_groups(groups, grid.n_samples)
    workers = Workers(n_jobs, verbose)

    panel = open_panel(chosen, grid, group_codes, workers)
    values = panel.values(with_jackknife=confidence is not None)
    chosen._check_layers(grid.layers, grid.labels)

    def measure_twins(sides: Mapping[str, Layers], source: Source) -> Array:
        twins = read_grid(
            sides, min_rows=chosen.min_rows, cost=chosen._memory, n_rows=grid.n_samples
        )
        return open_panel(chosen, twins, group_codes, workers).values()

    pairs_of_twins = enumerate(_twins_to_compare(random_layers, names), 1)
    sweep = Sweep(
        ((Source("twin", twin=i), own) for i, own in pairs_of_twins),
        measure_twins,
        n_jobs=1,
    )
    untrained = np.mean(sweep.of_twins("") or [np.full_like(values, np.nan)], axis=0)

    low, high, pvalues = np.full((3, *values.shape), np.nan)
    if confidence is not None:
        for cell, evidence in evidence_of_cells(panel, values, jackknife_rng).items():
            _, low[cell], high[cell] = evidence.interval(tail_for(confidence))

    chance = panel.exact_chance()
    null = null_matrices(panel, n_permutations, permutation_rng)
    if null.size:
        # A symmetric measure of one network has each pair once, whichever is shuffled.
        first, second = np.transpose(panel.pairs)
        by_pair = null[:, first, second - grid.columns.start]
        alike = by_pair if chosen.greater_is_alike else -by_pair
        pvalues = grid.arrange(panel.pairs, corrected_pvalues(alike[0], alike[1:]))
        if chance is None:
            chance = grid.arrange(panel.pairs, by_pair[1:].mean(axis=0))

    cautions = (*grid.cautions, *chosen._cautions)
    warn_of(cautions)
    return SimilarityMatrix(
        values=values,
        chance=np.full_like(values, np.nan) if chance is None else chance,
        low=low,
        high=high,
        pvalues=pvalues,
        untrained=untrained,
        rows=names[0],
        columns=names[-1],
        measure=chosen.title,
        limits=(chosen.lowest, chosen.highest),
        is_distance=not chosen.greater_is_alike,
        is_one_network=layers_b is None,
        confidence=confidence,
        cautions=cautions,
    )


def _twins_to_compare(
    random_layers: Any, names: Sequence[Sequence[str]]
) -> Iterator[Mapping[str, Layers]]:
    """Yield the sides of each matrix between twins."""
    if random_layers is None:
        return
    if len(names) == 1:
        for number, twin in enumerate(read_twins(random_layers, names[0]), 1):
            yield {f"twin {number}": twin}
        return
    if _is_pair_of_lists(random_layers):
        random_layers = _in_turn(*random_layers)
    # A last twin without a partner is compared with the one before it.
    twins = enumerate(read_twins(random_layers, *names), 1)
    partner = None
    for first in twins:
        partner = next(twins, partner)
        if partner is None:
            raise ValueError(
                "random_layers needs a twin for each of the two networks, got one. "
                "Pass [twin_of_a, twin_of_b], made with different seeds."
            )
        yield {f"twin {number}": twin for number, twin in (first, partner)}


def _in_turn(first: Iterable[Any], second: Iterable[Any]) -> Iterator[Any]:
    """Yield a twin of the first network and one of the second, again and again."""
    for pair in zip_longest(first, second):
        if any(twin is None for twin in pair):
            raise ValueError(
                "random_layers must hold equally many twins for the two networks."
            )
        yield from pair


def _is_pair_of_lists(random_layers: Any) -> bool:
    def holds_twins(item: Any) -> bool:
        is_list = isinstance(item, list | tuple) and len(item) > 0
        return isinstance(item, Iterator) or (is_list and has_named_layers(item[0]))

    is_pair = isinstance(random_layers, list | tuple) and len(random_layers) == 2
    return is_pair and all(map(holds_twins, random_layers))
