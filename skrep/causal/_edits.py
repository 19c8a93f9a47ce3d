"""Edits of a layer: each is fitted to training rows, and applied to a tensor."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from .._core._columns import TargetColumns
from .._core._device import is_tensor
from .._core._moments import Moments, Pair
from .._core._rows import read, subsample
from .._core._types import Array, Rows
from .._inputs._labels import as_array
from .._inputs._options import check_shrinkage
from .._inputs._targets import Target
from ..probing._eraser import erase_tensor
from ..probing._leace import Erasure, concept_whitening, fit_erasure
from ._random_directions import Controls

# The directions of a user's edit are found from at most this many training rows.
MAX_SURVEYED_ROWS = 2000

# If more of a concept's direction than this is sampling noise, a user's edit may do
# harm by luck. Its controls then go where it goes when it is fitted to shuffled
# concepts. It is empirical, for a concept that is faint beside the signal.
MAX_NOISE_SHARE = 0.25

MODES = ("add", "remove")


class TrainingRows(NamedTuple):
    """What one fold gives an edit to learn from."""

    layer: Rows  # all rows, held-out ones too
    rows: Array
    concepts: Sequence[Target]
    moments: Moments  # of the layer and the concept, on `rows`
    rank: int  # the most directions that the controls can have
    draws: Array  # a uniform number for each row, the same in every fold
    # A concept of pure noise for each control, as (n_rows, n_controls).
    noise: Array
    device: Any  # where the model is, and a user's edit may keep its tensors


class Edit:
    """A change to a layer, which is fitted to training rows and applied to a tensor.

    Subclass it, write `apply`, and pass an instance as the ``method`` of
    `intervention_test`. A copy is fitted in each fold. Its controls move each row just
    as far, in random directions. `intervene` takes a fitted one.

    Attributes
    ----------
    name : str
        What a report calls it.

    See Also
    --------
    intervention_test : Compares an edit with random ones.

    Examples
    --------
    >>> import torch
    >>> from skrep import Edit, intervention_test
    >>> class FlipFirstUnit(Edit):
    ...     def apply(self, units, rows):
    ...         units[..., 0] *= -1
    ...         return units
    >>> X = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
    >>> intervention_test(
    ...     torch.nn.Sequential(torch.nn.Tanh()), X, X[:, 0] > 0,
    ...     method=FlipFirstUnit(), output=lambda out: out[:, 0] > 0, random_state=0,
    ... ).table["used"]
    array([ True])
    """

    name = "edit"

    # The products of (layer, concept) that fitting needs, beyond those of the controls.
    _pairs: ClassVar[tuple[Pair, ...]] = ()
    # Whether it claims to leave the concept unreadable, which is then checked.
    _erases: ClassVar[bool] = False
    # Whether its directions are those in which the layer holds the concept.
    _follows_concept: ClassVar[bool] = False

    def fit(self, X: Array, concept: Array) -> "Edit":
        """Learn from one fold's training rows; by default there is nothing to learn.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_units)
            The layer, at the position that is tested.
        concept : ndarray of shape (n_samples,), or (n_samples, k) for several
            The concept's labels or values.

        Returns
        -------
        Edit
            The fitted edit, which may be this one.
        """
        return self

    def apply(self, units: Any, rows: Array) -> Any:
        """Return the edited units of some rows.

        Parameters
        ----------
        units : tensor of shape (n_rows, n_positions, n_units)
            A copy of the layer, which may be changed in place.
        rows : ndarray of shape (n_rows,)
            The number of each row among the inputs.

        Returns
        -------
        tensor of shape (n_rows, n_positions, n_units)
            The new values.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply.")

    def _check_concepts(self, concepts: Sequence[Target]) -> None:
        """Refuse concepts that the edit cannot be fitted to."""

    def _fit_fold(self, training: TrainingRows) -> "FittedEdit":
        import torch

        rows = training.rows
        labels = [target.labels(target.values[rows]) for target in training.concepts]
        concept = labels[0] if len(labels) == 1 else np.column_stack(labels)
        X = read(training.layer[rows])
        surveyed = subsample(len(rows), MAX_SURVEYED_ROWS, np.random.default_rng(0))
        units = torch.from_numpy(X[surveyed])[:, None].to(training.device)

        def shifts_of(edit: Edit) -> Array:
            moved = apply_checked(edit, units, rows[surveyed]) - units
            return as_array(moved)[:, 0].astype(float)

        def decoy(number: int) -> Edit | None:
            ranks = training.noise[rows, number].argsort(kind="stable").argsort()
            fitted = self._fitted_copy(X, concept[np.lexsort(labels)][ranks])
            return None if np.array_equal(shifts_of(fitted), shifts) else fitted

        edit = self._fitted_copy(X, concept)
        shifts = shifts_of(edit)
        leading = np.linalg.svd(shifts, full_matrices=False).Vh[: training.rank]
        return UserEdit(edit, leading, decoy)

    def _fitted_copy(self, X: Array, concept: Array) -> "Edit":
        edit = deepcopy(self).fit(X.copy(), concept)
        if not isinstance(edit, Edit):
            raise TypeError(f"{type(self).__name__}.fit must return the fitted Edit.")
        return edit


class FittedEdit(Protocol):
    """An edit that one fold has fitted, or one of its controls."""

    @property
    def directions(self) -> Array:
        """The directions in which it moves rows, of shape (rank, n_units)."""

    def apply(self, units: Any, rows: Array) -> Any:
        """Do what `Edit.apply` does."""

    def controls(self, random: Controls) -> Sequence[Any]:
        """Return edits that move rows by the same amounts in other directions."""


def apply_checked(edit: Edit, units: Any, rows: Array) -> Any:
    """Apply a user's edit to a copy of a tensor, and check what it returns."""
    import torch

    edited = edit.apply(units.clone(), rows)
    edited = torch.tensor(edited) if isinstance(edited, np.ndarray) else edited
    name = f"{type(edit).__name__}.apply"
    if not is_tensor(edited) or edited.shape != units.shape:
        raise ValueError(
            f"{name} must return a tensor of the shape {tuple(units.shape)}, got "
            f"{getattr(edited, 'shape', type(edited))}."
        )
    if not edited.isfinite().all() and units.isfinite().all():
        raise ValueError(f"{name} returned NaN or infinity.")
    return edited.to(units)


def moved(units: Any, vectors: Any, mode: str, strengths: Any = 1) -> Any:
    """Add multiples of some vectors, or remove shares of the parts along them."""
    if mode == "add":
        return units + strengths * vectors
    headings = vectors / vectors.norm(dim=-1, keepdim=True)
    return units - strengths * (units * headings).sum(-1, keepdim=True) * headings


class UserEdit(NamedTuple):
    """A user's edit, as one fold has fitted it."""

    edit: Edit
    directions: Array  # orthonormal; those in which it moves training rows most
    # Fits it to the shuffled concept of some control. None if that changes nothing.
    decoy: Callable[[int], Edit | None]

    def apply(self, units: Any, rows: Array) -> Any:
        return apply_checked(self.edit, units, rows)

    def controls(self, random: Controls) -> list["UserControl"]:
        is_luck = random.noise_share > MAX_NOISE_SHARE
        return [
            UserControl(self, directions, self.decoy(number) if is_luck else None)
            for number, directions in enumerate(random.directions)
        ]


class UserControl(NamedTuple):
    """Moves each row as far as a user's edit does, in the way that a decoy goes.

    A row that no decoy moves is turned from the edit's directions into `directions`.
    """

    real: UserEdit
    directions: Array
    decoy: Edit | None

    def apply(self, units: Any, rows: Array) -> Any:
        shifts = self.real.apply(units, rows).float() - units.float()
        amounts = shifts @ shifts.new_tensor(self.real.directions).T
        amounts[..., 0] += (amounts == 0).all(-1)
        headings = amounts @ shifts.new_tensor(self.directions)
        if self.decoy is not None:
            others = apply_checked(self.decoy, units, rows).float() - units.float()
            headings = others.where(others.any(-1, keepdim=True), headings)
        headings *= shifts.norm(dim=-1, keepdim=True) / headings.norm(
            dim=-1, keepdim=True
        )
        return (units + headings).to(units.dtype)


@dataclass(frozen=True)
class Erase(Edit):
    """The least change that leaves no covariance with the concept."""

    shrinkage: float | str

    name = "erase"
    _pairs = ((0, 0),)
    _erases = True
    _follows_concept = True

    def _fit_fold(self, training: TrainingRows) -> "FittedErase":
        return FittedErase(fit_erasure(training.moments, self.shrinkage))


class FittedErase(NamedTuple):
    """An erasure, as an edit of tensors."""

    erasure: Erasure

    @property
    def directions(self) -> Array:
        return self.erasure.directions

    def apply(self, units: Any, rows: Array) -> Any:
        return erase_tensor(self.erasure, units)

    def controls(self, random: Controls) -> list["FittedErase"]:
        return [
            FittedErase(self.erasure.along(directions))
            for directions in random.directions
        ]


class Swap(Edit):
    """The difference of class means that moves each row to another class."""

    name = "swap"
    _follows_concept = True

    def _check_concepts(self, concepts: Sequence[Target]) -> None:
        if len(concepts) > 1 or not concepts[0].n_classes:
            raise ValueError(
                "method='swap' needs one concept of classes. For a quantity or for "
                "several concepts, use method='erase'."
            )

    def _fit_fold(self, training: TrainingRows) -> "FittedSwap":
        """Draw each row's new class among the others that have training rows.

        A row of a class that has none stays as it is.
        """
        codes = training.concepts[0].values
        n_classes = training.concepts[0].n_classes
        counts = np.bincount(codes[training.rows], minlength=n_classes)
        # The regression on the classes gives their means, or with given columns what
        # the classes add to those.
        whitening = concept_whitening(training.moments)
        slopes = training.moments.products[0, 1] @ whitening @ whitening.T
        signs = np.asarray(
            TargetColumns((np.arange(n_classes)[:, None],), (n_classes,))
        )
        means = (signs - training.moments.means[1]) @ slopes.T * (counts > 0)[:, None]
        seen = np.flatnonzero(counts)
        steps = 1 + (training.draws * (len(seen) - 1)).astype(int)
        others = seen[(seen.searchsorted(codes) + steps) % len(seen)]
        return FittedSwap(codes, np.where(counts[codes] > 0, others, codes), means)


class FittedSwap(NamedTuple):
    """The map that adds to each row the difference of two classes' means."""

    origins: Array  # (n_rows,); the class of each row of the study
    destinations: Array  # (n_rows,)
    directions: Array  # (n_classes, d); the class means, less their common part

    def apply(self, units: Any, rows: Array) -> Any:
        import torch

        means = self.directions
        shifts = means[self.destinations[rows]] - means[self.origins[rows]]
        dtype = torch.promote_types(units.dtype, torch.float32)
        moved = units + torch.tensor(shifts, dtype=dtype)[:, None].to(units.device)
        return moved.to(units.dtype)

    def controls(self, random: Controls) -> list["FittedSwap"]:
        return [
            self._replace(directions=directions) for directions in random.directions
        ]


def find_edit(method: Any, shrinkage: Any) -> Edit:
    """Return the edit that a ``method`` argument stands for."""
    edits = {"erase": Erase(check_shrinkage(shrinkage)), "swap": Swap()}
    if isinstance(method, Edit):
        return method
    if not (isinstance(method, str) and method in edits):
        raise ValueError(
            "method must be one of 'erase', 'swap', or an instance of Edit; got "
            f"{method!r}."
        )
    return edits[method]
