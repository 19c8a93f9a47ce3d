"""Move a model's layers along directions, and measure what changes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core._device import is_tensor
from .._core._types import Array
from .._inputs._torch import outermost_hugging_face
from ..networks.running._batch import Batch
from ..networks.sites._pooling import widened
from ..networks.sites._positions import Selection
from ._continuations import Continuer, divergence
from ._edits import Edit, moved
from ._intervene import editing
from ._passes import Passes, as_numbers_by_row

# The continuations of this many rows are kept at each strength.
N_SAMPLES = 3
# Rounding in half precision gives two runs of one model a divergence of about 0.001.
MAX_UNEDITED_DIVERGENCE = 0.01


class Entries(NamedTuple):
    """What each row of one pass is."""

    strengths: Array  # the number of its strength
    vectors: Array  # 0 for the real direction, and then the controls
    rows: Array  # its place in the unedited batch


class Curve:
    """Layers that are steered together, and what that does to each row."""

    def __init__(
        self, vectors: Mapping[str, Array], strengths: Array, mode: str, n_rows: int
    ) -> None:
        self.vectors = vectors  # for each layer, as (1 + n_controls, n_units)
        self.strengths = strengths
        self.mode = mode
        shape = (len(strengths), len(next(iter(vectors.values()))), n_rows)
        self.changes = np.zeros(shape)
        self.divergences = np.zeros(shape)
        self.samples: list[dict[int, Any]] = [{} for _ in strengths]

    @property
    def n_edited_rows(self) -> int:
        """The number of rows in all the edited passes."""
        return np.count_nonzero(self.strengths) * self.changes[0].size

    def entries(self, passes: Passes, batch: Batch) -> Iterator[Entries]:
        """Yield the edited passes over one batch."""
        nonzero = np.flatnonzero(self.strengths)
        shape = (len(nonzero), self.changes.shape[1], batch.n_rows)
        for some in passes.cut(int(np.prod(shape))):
            strengths, vectors, rows = np.unravel_index(some, shape)
            yield Entries(nonzero[strengths], vectors, rows)

    def move(self, layer: str, entries: Entries, units: Any) -> Any:
        """Edit each row of a tensor of shape (row, position, unit) in its own way."""
        units = widened(units)
        vectors = units.new_tensor(self.vectors[layer][entries.vectors])[:, None]
        strengths = units.new_tensor(self.strengths[entries.strengths])[:, None, None]
        return moved(units, vectors, self.mode, strengths)


def steer_one_pass(
    passes: Passes, curves: Sequence[Curve], on_rows: Callable[[int], Any]
) -> None:
    """Fill the curves with the changes in one forward pass."""
    positions = passes.selection.positions.values()
    models = outermost_hugging_face(passes.runner.model)
    is_generative = any(model.can_generate() for model in models)
    for batch in passes.batches():
        unedited = passes.run_for_edits(batch)
        outputs = unedited.numbers
        before = _log_probabilities(unedited.returned, is_generative)
        for curve in curves:
            for entries in curve.entries(passes, batch):
                edits = {n: partial(curve.move, n, entries) for n in curve.vectors}
                edited = passes.run_edited(unedited, entries.rows, edits, positions)
                cells = (entries.strengths, entries.vectors, edited.batch.rows)
                curve.changes[cells] = edited.numbers - outputs[entries.rows]
                if before is not None:
                    after = _log_probabilities(edited.returned, is_generative)
                    by_position = divergence(after, before[entries.rows.tolist()])
                    curve.divergences[cells] = by_position.mean(axis=1)
                on_rows(len(entries.rows))
            if before is None:
                curve.divergences[:] = np.nan


class _PresentMove(Edit):
    """The edit of one layer in whichever pass is next."""

    def __init__(self) -> None:
        self.move: Callable[[Any], Any] = lambda units: units

    def apply(self, units: Any, rows: Array) -> Any:
        return self.move(units)


def steer_generation(
    passes: Passes,
    curves: Sequence[Curve],
    continuer: Continuer,
    selection: Selection,
    layout: Any,
    on_rows: Callable[[int], Any],
) -> None:
    """Fill the curves from generated text."""
    outputs, unedited_divergences = np.empty((2, passes.feed.n_rows))
    samples: dict[int, Any] = {}
    for batch in passes.batches():
        passes.check_batching(batch)
        texts, unedited_divergences[batch.rows] = continuer(batch)
        answer = passes.output(texts, batch.rows)
        outputs[batch.rows] = as_numbers_by_row(answer, batch.rows)
        samples |= {
            r: t for r, t in zip(batch.rows, texts, strict=True) if r < N_SAMPLES
        }
    for curve in curves:
        curve.samples = [dict(samples) for _ in curve.strengths]
        edits = {layer: _PresentMove() for layer in curve.vectors}
        all_entries = (
            (batch, entries)
            for batch in passes.batches()
            for entries in curve.entries(passes, batch)
        )
        if not curve.n_edited_rows:
            continue
        with editing(passes.runner.model, edits, selection, layout) as unedited:
            for batch, entries in all_entries:
                for layer, edit in edits.items():
                    edit.move = partial(curve.move, layer, entries)
                rows = batch.rows[entries.rows]
                texts, divergences = continuer(batch.take(entries.rows))
                cells = (entries.strengths, entries.vectors, rows)
                numbers = as_numbers_by_row(passes.output(texts, rows), rows)
                curve.changes[cells] = numbers - outputs[rows]
                curve.divergences[cells] = divergences
                for i in np.flatnonzero((entries.vectors == 0) & (rows < N_SAMPLES)):
                    curve.samples[entries.strengths[i]][rows[i]] = texts[i]
                on_rows(len(rows))
        if unedited:
            raise ValueError(
                f"Layer {unedited[0]!r} was never steered, since no text reaches these "
                "positions. Choose others, or generate more tokens."
            )
        # An outer edit may act on generation otherwise than on one pass over its text.
        if unedited_divergences.mean() > MAX_UNEDITED_DIVERGENCE:
            curve.divergences[:] = np.nan


def _log_probabilities(returned: Any, is_generative: bool) -> Any:
    """Return a model's distributions as (row, position, class), or None without logits.

    A bare matrix is taken for logits, unless its rows are probabilities.
    """
    logits = (
        returned.get("logits")
        if isinstance(returned, Mapping)
        else getattr(returned, "logits", None)
    )
    if is_tensor(returned) and returned.ndim == 2:
        are_probabilities = (returned >= 0).all() and (
            (returned.sum(1) - 1).abs() < 0.01
        ).all()
        logits = widened(returned).log() if are_probabilities else returned
    if logits is None or logits.ndim not in (2, 3) or logits.shape[-1] < 2:
        return None
    logits = (
        logits.reshape(len(logits), -1, logits.shape[-1])
        if logits.ndim == 2
        else logits
    )
    return widened(logits[:, -1:] if is_generative else logits).log_softmax(-1)
