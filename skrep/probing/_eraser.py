"""Remove a concept from a layer, so that no linear probe can read it."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._compat import Versioned
from .._core._columns import TargetColumns
from .._core._device import is_tensor
from .._core._memory import check_memory
from .._core._moments import Moments, merge_moments, moments_of
from .._core._rows import derive, work_dtype
from .._core._types import Array
from .._inputs._arrays import (
    check_features,
    check_row_order,
    unchanged_on_error,
)
from .._inputs._labels import require_y
from .._inputs._options import check_shrinkage
from .._inputs._targets import Target, as_columns, check_targets
from .._inputs._torch import widest_float
from ._leace import (
    ERASURE_PAIRS,
    Erasure,
    erasure_memory,
    fit_erasure,
    shrinkage_of,
    widen_concept,
)


class ConceptEraser(OneToOneFeatureMixin, TransformerMixin, Versioned, BaseEstimator):
    """LEACE: the least change to X that leaves it uncorrelated with a concept.

    The map is ``x − W⁺PW(x − μ)``, where W whitens X and P projects onto the columns of
    ``W·Cov(X, concept)``. Afterwards the means of a concept's classes coincide on the
    training rows. A non-linear probe may still read the concept.

    Parameters
    ----------
    shrinkage : float or "auto", default=0.0
        How far, from 0 to 1, the covariance of X is pulled towards its diagonal. With
        few rows for each column, this keeps the change to new rows small. The erasure
        of the training rows stays exact. "auto" is the oracle approximating shrinkage.

    Attributes
    ----------
    shrinkage_ : float
        The shrinkage that was used.
    mean_ : ndarray of shape (n_features,)
        The mean of X.
    readouts_, directions_ : ndarray of shape (n_directions, n_features)
        `transform` is ``X - ((X - mean_) @ readouts_.T) @ directions_``.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    intervene : Applies an eraser inside a model's forward pass.
    erasure_test : Whether the rest of a network needs the concept.

    References
    ----------
    Belrose, Schneider-Joseph, Ravfogel, Cotterell, Raff and Biderman (2023). LEACE:
    Perfect Linear Concept Erasure in Closed Form. NeurIPS.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_iris
    >>> from skrep import ConceptEraser
    >>> X, species = load_iris(return_X_y=True)
    >>> erased = ConceptEraser().fit_transform(X, species)
    >>> np.allclose(erased[species == 0].mean(axis=0), erased.mean(axis=0))
    True
    """

    _moments: Moments
    _concept: list[Target]  # one row of each of its parts, for their names and classes

    def __init__(self, *, shrinkage: float | str = 0.0) -> None:
        self.shrinkage = shrinkage

    def fit(self, X: Any, y: Any = None, concept: Any = None) -> Self:
        """Find the map.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,) or (n_samples, k), mapping or DataFrame
            The concept. Floats are quantities; integers and strings are classes.
        concept : like `y`, default=None
            The concept, if y is the target of a later step in a Pipeline. With metadata
            routing, ask for it by ``set_fit_request(concept=True)``.

        Returns
        -------
        self
            The fitted eraser.
        """
        return self._add(X, self._chosen(y, concept, "fit"), first=True)

    def partial_fit(self, X: Any, y: Any = None, concept: Any = None) -> Self:
        """Add a batch; the result is that of `fit` on all the rows so far.

        Classes may first appear in any batch. A batch that fails leaves the eraser as
        it was.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            More rows of the representation.
        y : array-like of shape (n_samples,) or (n_samples, k), mapping or DataFrame
            Their concept.
        concept : like `y`, default=None
            The same, in place of y.

        Returns
        -------
        self
            The updated eraser.
        """
        chosen = self._chosen(y, concept, "partial_fit")
        return self._add(X, chosen, first=not hasattr(self, "mean_"))

    def _chosen(self, y: Any, concept: Any, method: str) -> Any:
        """Return what is to be erased. A concept that was asked for must be there."""
        if concept is not None:
            return concept
        if getattr(self.get_metadata_routing(), method).requests["concept"]:
            raise ValueError(
                "This eraser requests a concept, but got none, and would erase y. Pass "
                "concept=... to the outer fit, or params={'concept': ...} to "
                "cross_val_score."
            )
        return y

    def _add(self, X: Any, y: Any, *, first: bool) -> Self:
        with unchanged_on_error(self):
            require_y(self, y)
            shrinkage = check_shrinkage(self.shrinkage)
            check_row_order(X=X, y=y)
            X = check_features(
                self, X, reset=first, cost=lambda n, d: erasure_memory(d, 0)
            )
            concept = check_targets(y, len(X), role="Concept", must_vary=False)
            if not first:
                concept, places = _align(concept, self._concept)
            Z = _columns(concept)
            check_memory(
                erasure_memory(X.shape[1], Z.shape[1]),
                f"A concept of {Z.shape[1]:,} columns",
                "Pass a quantity as floats",
            )
            moments = moments_of([X, Z], ERASURE_PAIRS, dtype=float)
            if not first:
                earlier = widen_concept(self._moments, places, Z.shape[1])
                moments = merge_moments([earlier, moments])
            self._moments = moments
            self._concept = [target.take(np.arange(1)) for target in concept]
            self.shrinkage_ = shrinkage_of(moments, shrinkage)
            erasure = fit_erasure(moments, self.shrinkage_)
            self.mean_, self.readouts_, self.directions_, self._emptied = erasure
        return self

    def transform(self, X: Any) -> Array:
        """Erase the concept, which need not be known for these rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The erased rows: float32 for float32 or float16 inputs, else float64.
        """
        check_is_fitted(self)
        X = check_features(self, X, reset=False, cost=lambda n, d: 4.0 * n * d)
        return np.asarray(derive(self._erasure().apply, [X], X.shape[1], work_dtype(X)))

    def erase(self, tensor: Any) -> Any:
        """Erase the concept from a torch tensor, on its device and with gradients.

        Parameters
        ----------
        tensor : Tensor of shape (..., n_features)
            Floats, with any leading axes.

        Returns
        -------
        Tensor of shape (..., n_features)
            What `transform` gives for each row, in the dtype of `tensor`.
        """
        check_is_fitted(self)
        if not (is_tensor(tensor) and tensor.is_floating_point()):
            raise TypeError(
                "erase takes a torch tensor of floats; for arrays, use transform."
            )
        if tensor.shape[-1:] != (self.n_features_in_,):
            raise ValueError(
                f"The eraser was fitted to {self.n_features_in_} columns, but the "
                f"tensor has the shape {tuple(tensor.shape)}."
            )
        return erase_tensor(self._erasure(), tensor)

    def _erasure(self) -> Erasure:
        return Erasure(self.mean_, self.readouts_, self.directions_, self._emptied)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def erase_tensor(erasure: Erasure, tensor: Any) -> Any:
    """Do what `Erasure.apply` does, to a tensor whose last axis holds the units."""
    import torch

    # Readouts of a nearly singular layer are large, and cancel.
    device = tensor.device
    dtype = widest_float(device)
    mean, readouts, directions = (
        torch.tensor(part, dtype=dtype, device=device)
        for part in (erasure.mean, erasure.readouts, erasure.directions)
    )
    wide = tensor.to(dtype)
    erased = wide - (wide - mean) @ readouts.T @ directions
    if erasure.emptied.any():
        erased = torch.where(torch.tensor(erasure.emptied, device=device), mean, erased)
    return erased.to(tensor.dtype)


def _columns(concept: list[Target]) -> TargetColumns:
    """Give every class a column, even one of two, since more classes may follow."""
    Z = as_columns(concept)
    n_classes = tuple(max(count, 3) if count else 0 for count in Z.n_classes)
    return replace(Z, n_classes=n_classes)


def _kinds(concept: list[Target], is_named: bool) -> list[tuple[str, str]]:
    """Return the name and the kind of each part of a concept."""
    return [
        (part.name if is_named else "y", "classes" if part.n_classes else "quantity")
        for part in concept
    ]


def _align(new: list[Target], old: list[Target]) -> tuple[list[Target], Array]:
    """Recode a batch to all the classes so far, and say where the old columns go."""
    is_named = len(old) > 1
    now, earlier = _kinds(new, is_named), _kinds(old, is_named)
    if now != earlier:
        raise ValueError(f"The concept is {now}; in earlier batches it was {earlier}.")
    aligned = []
    places = []
    start = 0
    for target, before, old_width in zip(new, old, _columns(old).widths, strict=True):
        columns = np.arange(1)
        if before.classes is not None:
            target.codes_in(before.classes)  # refuses a mix of strings and numbers
            classes = np.union1d(before.classes, np.asarray(target.classes))
            target = Target(target.name, target.codes_in(classes), classes)
            columns = classes.searchsorted(before.classes)
        width = _columns([target]).shape[1]
        spare = np.setdiff1d(np.arange(width), columns)
        places.append(start + np.concatenate([columns, spare])[:old_width])
        aligned.append(target)
        start += width
    return aligned, np.concatenate(places)
