"""A measure of similarity, split into preparing one layer and comparing two."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._core._memory import check_memory, float64_bytes
from .._core._rows import read
from .._core._types import Array, Rows
from .._inputs._arrays import (
    Kinds,
    check_matrix,
    check_n_rows,
    check_pair,
)
from .._inputs._dissimilarities import Dissimilarities
from .._inputs._options import check_flag
from .._study._carriers import carrier_cautions
from ..exceptions import Caution, warn_of
from ._gram_products import ByOrder


class Measure:
    """How alike two layers are.

    Subclass it, write `compare`, and pass an instance as ``measure=``. skrep then finds
    its chance level, intervals and p-values. Work that concerns one layer alone belongs
    in `prepare`, which runs once for each layer and not for each pair.

    Attributes
    ----------
    title : str
        What tables and plots call it.
    greater_is_alike : bool
        False for a distance.
    is_symmetric : bool
        Whether the order of the two layers makes no difference; by default False.
    lowest, highest : float
        The least and the greatest possible value; by default infinite.
    min_rows : int
        The fewest rows on which it is defined.

    See Also
    --------
    make_measure : The same from a function of two arrays.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import Measure, similarity_matrix
    >>> class SameLengths(Measure):
    ...     title = "correlation of lengths"
    ...     def prepare(self, layer, name):
    ...         return np.linalg.norm(layer, axis=1)
    ...     def compare(self, a, b):
    ...         return np.corrcoef(a, b)[0, 1]
    >>> A, B = np.random.default_rng(0).normal(size=(2, 100, 5))
    >>> similarity_matrix(A, {"B": B, "2A": 2 * A}, measure=SameLengths()).matches
    {'0': '2A'}
    """

    title = "similarity"
    greater_is_alike = True
    is_symmetric = False
    lowest = -np.inf
    highest = np.inf
    min_rows = 2

    _takes_dissimilarities = False
    _keeps: Kinds = ()
    # Those of one job, which has a copy of the measure to itself.
    _cautions: list[Caution]

    def prepare(self, layer: Array, name: str) -> Any:
        """Return what `compare` needs of one layer; by default the layer itself.

        Parameters
        ----------
        layer : ndarray of shape (n_samples, n_features)
            The layer. It may be the user's own array, so do not change it.
        name : str
            What an error should call it.

        Returns
        -------
        object
            None stands for a layer that has no similarity, and gives NaN.
        """
        return layer

    def compare(self, a: Any, b: Any) -> float:
        """Return the measure of two layers.

        Parameters
        ----------
        a, b : object
            What `prepare` returned for them. Do not change them.

        Returns
        -------
        float
            The value.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compare.")

    def _for_job(self) -> Self:
        """Return a copy that has noted no cautions."""
        measure = copy(self)
        measure._cautions = []
        return measure

    def _for_reading(self) -> Self:
        """Return a copy that has the cautions noted so far, and notes its own."""
        measure = copy(self)
        measure._cautions = list(self._cautions)
        return measure

    def _note(self, caution: Caution) -> None:
        """Keep a caution, once for each cause and not for each pair of layers."""
        if all(caution.code != noted.code for noted in self._cautions):
            self._cautions.append(caution)

    def _undefined(self, name: str, why: str = "has no variance") -> None:
        """Note that a layer has no similarity to any other."""
        text = f"The similarity is undefined (NaN): {name} {why}."
        self._cautions.append(Caution("undefined_similarity", text))

    def _admit(self, layer: Any, name: str, n_rows: int | None = None) -> Any:
        """Validate one of a user's layers."""
        if not isinstance(layer, Dissimilarities):
            return check_matrix(
                layer,
                name,
                n_rows=n_rows,
                cost=self._memory,
                keeps=self._keeps,
            )
        if not self._takes_dissimilarities:
            raise TypeError(
                f"{name} is a Dissimilarities, but {self.title} needs features. The "
                "measures that take dissimilarities are rsa, rbf_cka and mutual_knn."
            )
        check_n_rows(len(layer), n_rows, name)
        check_memory(self._memory(*layer.shape), name)
        return layer

    def _check_layers(self, layers: Sequence[Rows], names: Sequence[str]) -> None:
        """Note any caution about whole layers that `prepare` does not."""
        self._cautions += carrier_cautions(layers, names, is_cka=False)

    def _memory(self, n_rows: int, width: int) -> float:
        """Estimate the bytes that preparing and comparing two such layers takes."""
        return float64_bytes(n_rows * width, n_copies=2)

    def _kept_memory(self, n_rows: int, width: int) -> float:
        """Estimate the bytes that a prepared layer and a shuffled copy of it take."""
        return float64_bytes(n_rows * width, n_copies=2)

    def _prepare(self, layer: Rows, name: str) -> Any:
        return self.prepare(read(layer), name)

    def _reorder(self, prepared: Any, layer: Rows, order: Array) -> Any:
        """Return what `prepare` gives for a layer's rows in another order."""
        return self._prepare(layer[order], "a shuffled layer")

    def _by_order(
        self, left: Sequence[Any], right: Sequence[Any], right_layers: Sequence[Rows]
    ) -> ByOrder:
        """Return the function that compares all pairs, with the right rows shuffled."""

        def compare_all(order: Array) -> Array:
            pairs = zip(right, right_layers, strict=True)
            moved = (self._reorder(prepared, layer, order) for prepared, layer in pairs)
            return np.array([[self.compare(a, b) for a in left] for b in moved]).T

        return compare_all


class BuiltInMeasure(Measure):
    """The defaults of skrep's own measures, which read half precision themselves."""

    is_symmetric = True
    lowest = 0.0
    highest = 1.0

    def _prepare(self, layer: Any, name: str) -> Any:
        return self.prepare(layer, name)

    def of(self, A: ArrayLike, B: ArrayLike) -> float:
        """Validate and compare two of a user's arrays, and issue the cautions."""
        measure = self._for_job()
        layers = check_pair(A, B, measure._admit, measure.min_rows)
        a, b = map(measure._prepare, layers, "AB")
        value = np.nan if a is None or b is None else measure.compare(a, b)
        measure._check_layers(layers, ["A", "B"])
        warn_of(measure._cautions, stacklevel=3)
        return value


class FunctionMeasure(Measure):
    """A user's function of two arrays. Its direction is None if it was not stated."""

    def __init__(
        self, function: Callable[[Array, Array], float], greater_is_alike: bool | None
    ) -> None:
        self.function = function
        self.is_stated = greater_is_alike is not None
        self.greater_is_alike = greater_is_alike is not False
        self.title = getattr(function, "__name__", "similarity").strip("<>")

    def compare(self, a: Array, b: Array) -> float:
        """Call the function on copies, which it may overwrite."""
        value = self.function(a.copy(), b.copy())
        if np.ndim(value):
            raise TypeError(
                f"measure must return one number, got the shape {np.shape(value)}."
            )
        return float(value)

    def _check_layers(self, layers: Sequence[Rows], names: Sequence[str]) -> None:
        super()._check_layers(layers, names)
        if self.is_stated:
            return
        layer = read(layers[0])
        shuffled = np.random.default_rng(0).permutation(layer)
        is_distance = False
        with suppress(Exception):  # it may take only the layers that it was written for
            is_distance = self.compare(layer, layer) < self.compare(layer, shuffled)
        if is_distance:
            raise ValueError(
                "measure is lower for a layer and itself than for a layer and its "
                "shuffled rows, so it seems to be a distance. Say which values mean "
                "alike, as in make_measure(function, greater_is_alike=False)."
            )


def make_measure(
    function: Callable[[Array, Array], float], *, greater_is_alike: bool = True
) -> Measure:
    """Turn a function of two layers into a `Measure`.

    Parameters
    ----------
    function : callable
        Maps two arrays of shape (n_samples, n_features) to one number.
    greater_is_alike : bool, default=True
        False for a distance. Matches, p-values and plots then favour low values.

    Returns
    -------
    Measure
        For ``measure=``.

    See Also
    --------
    similarity_matrix : Gives it with chance levels, intervals and p-values.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import make_measure, similarity_matrix
    >>> gap = make_measure(lambda a, b: np.abs(a - b).mean(), greater_is_alike=False)
    >>> A, B = np.random.default_rng(0).normal(size=(2, 100, 5))
    >>> similarity_matrix(A, {"far": B, "near": A + B / 9}, measure=gap).matches
    {'0': 'near'}
    """
    if not callable(function):
        raise TypeError(f"function must take two arrays, got {function!r}.")
    return FunctionMeasure(function, check_flag(greater_is_alike, "greater_is_alike"))
