"""Quantities and classes as the right-hand sides of one linear system."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from ._types import Array


@dataclass(frozen=True, eq=False)
class TargetColumns:
    """Targets that become columns only when a block of rows is read.

    A quantity has its own columns. A class target is a column of ±1 for each class, or
    a single column if it has two classes.

    Attributes
    ----------
    parts : tuple of ndarray of shape (n_samples, m_i) or (n_samples, m_i, k)
        Floats or class codes; the m_i targets of a part are of one kind.
    n_classes : tuple of int
        The number of classes of each part, 0 for quantities.
    """

    parts: tuple[Array, ...]
    n_classes: tuple[int, ...]

    @cached_property
    def widths(self) -> Array:
        """The number of columns of each target."""
        widths = [
            part.shape[2] if part.ndim == 3 else n_columns(k)
            for part, k in zip(self.parts, self.n_classes, strict=True)
        ]
        return np.repeat(widths, [part.shape[1] for part in self.parts])

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix of columns."""
        return len(self.parts[0]), int(self.widths.sum())

    @property
    def dtype(self) -> np.dtype:
        """The type in which the columns are read."""
        kinds = zip(self.parts, self.n_classes, strict=True)
        return np.result_type(np.float32, *(part for part, k in kinds if not k))

    def __getitem__(self, rows: Any) -> "TargetColumns":
        return TargetColumns(tuple(part[rows] for part in self.parts), self.n_classes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        columns = [
            _signs(part, k) if k else part.reshape(len(part), prod(part.shape[1:]))
            for part, k in zip(self.parts, self.n_classes, strict=True)
        ]
        return np.hstack(columns, dtype=dtype or self.dtype)

    def pool(self, values: Array) -> Array:
        """Add up the last axis, one entry for each column, within each target."""
        widths = self.widths
        return np.add.reduceat(values, np.cumsum(widths) - widths, axis=-1)

    @property
    def slices(self) -> list[slice]:
        """The columns of each target."""
        return slices_of(self.widths)

    def each_target(self) -> Iterator["TargetColumns"]:
        """Yield every target by itself."""
        for part, n_classes in zip(self.parts, self.n_classes, strict=True):
            for column in part.swapaxes(0, 1):
                yield TargetColumns((column[:, None],), (n_classes,))


def slices_of(sizes: Iterable[int]) -> list[slice]:
    """Return where parts of these sizes lie, when all are side by side."""
    edges = np.cumsum([0, *sizes]).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


def n_columns(n_classes: int) -> int:
    """Return the number of columns that one target takes."""
    return n_classes if n_classes > 2 else 1


def pick_class(scores: Array, n_classes: int) -> Array:
    """Return the class codes that scores of shape (..., n_columns) predict."""
    if n_classes == 2:
        return (scores[..., 0] > 0).astype(np.intp)
    return scores.argmax(axis=-1)


def _signs(codes: Array, n_classes: int) -> Array:
    classes = np.arange(n_classes)[-n_columns(n_classes) :]
    hits = (codes[:, :, None] == classes).reshape(len(codes), -1)
    return 2 * hits.astype(np.int8) - 1
