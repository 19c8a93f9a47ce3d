"""Find by experiment which inputs mark padding, be they masks or lengths.

An input marks the padding of another if it shields the model from the places that it
calls padding. Where a model lets its padding leak, or does not read the marker at all,
the filler in those places has to show it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ._batch import Batch, InputAxis, Marker, Member, declared_axes, is_declared
from ._marker_trials import MarkerTrials, Shielding
from ._padding import longest_runs, way_out
from ._places import Runner

# The share of some places' influence that may be left once they are called padding.
MAX_EXPOSURE = 0.1
MAX_EXPOSURE_WITH_FILLER = 0.7
# An additive mask is at most this at the padding.
MAX_ADDITIVE_VALUE = -1000


class MarkerSearch:
    """The inputs of one model that have been shown to mark padding."""

    def __init__(self) -> None:
        self._axes: list[InputAxis] = []
        self._withheld: set[str] = set()
        self._settled: set[str] = set()
        self._shielding: dict[tuple[Marker, Member], Shielding] = {}

    def examine(
        self, batch: Batch, runner: Runner, *, keeps_rows: bool = False
    ) -> None:
        """Try the open inputs of a batch, which `keeps_rows` if it must run whole."""
        trials = MarkerTrials(runner, keeps_rows=keeps_rows)
        for key in self.open_keys(batch):
            self._examine(key, self.marked(batch), trials)

    def open_keys(self, batch: Batch) -> list[str]:
        """Return the inputs that may yet turn out to mark padding."""
        keys = [key for key in batch.tensors if key not in self._settled]
        return keys if len(batch.tensors) > 1 else []

    def marked(self, batch: Batch) -> Batch:
        """Return a batch that knows the markers among its inputs."""
        axes = (axis for axis in self._axes if axis.inputs <= batch.tensors.keys())
        return replace(batch, found=tuple(axes), withheld=frozenset(self._withheld))

    def _examine(self, key: str, batch: Batch, trials: MarkerTrials) -> None:
        values = batch.tensors[key]
        # Such as the types of tokens. They are cut with the mask, whatever they mean.
        is_beside_ids = any(
            key in axis.inputs and values.ndim == 2 and batch.ids(axis) is not None
            for axis in declared_axes(batch)
        )
        if is_declared(key) or is_beside_ids or not values.numel():
            self._settled.add(key)
            if is_declared(key) and trials.refuses(key, batch):
                self._withheld.add(key)
            return
        findings = {
            (marker, member): self._marks(marker, member, batch, trials)
            for marker in _readings_of(key, values)
            for member in _members_for(marker, batch)
        }
        shown = [pair for pair, marks in findings.items() if marks]
        if not shown and None in findings.values():
            raise ValueError(
                f"inputs[{key!r}] seems to mark padding, but no experiment shows that "
                f"it does, or by which value. {way_out()}"
            )
        for marker in dict.fromkeys(marker for marker, _ in shown):
            members = [member for found, member in shown if found == marker]
            self._axes.append(trials.axis_of(marker, members, batch))
        if shown and not trials.runner.accepts(key):
            self._withheld.add(key)
        # One value says little, since these rows may have no padding.
        if shown or values.min() != values.max():
            self._settled.add(key)

    def _marks(
        self, marker: Marker, member: Member, batch: Batch, trials: MarkerTrials
    ) -> bool | None:
        """Tell whether an input marks an axis's padding, or return None if in doubt."""
        axis = InputAxis.of(marker, [member])
        is_real = batch.is_real(axis)
        if not is_real.any(1).all():
            return False
        runs = longest_runs(~is_real.numpy(force=True))
        is_padded = max(runs.at_start, runs.at_end) > 2 * runs.inside
        has_filler = is_padded and _holds_filler(batch, member, is_real)
        if marker.dim is None and is_padded:
            is_confirmed = has_filler or any(
                member in other.members and batch.is_real(other).equal(is_real)
                for other in declared_axes(batch)
            )
            if is_confirmed:
                return True

        longest = trials.few(batch, int(is_real.sum(1).argmax()))
        if (marker, member) not in self._shielding:
            self._shielding[marker, member] = trials.shielding(axis, member, longest)
        exposure, is_read = self._shielding[marker, member]
        if exposure < MAX_EXPOSURE:
            # Places that are hidden here and there may be there to be predicted.
            return is_padded or trials.can_be_cut(axis, longest)
        if has_filler and (exposure < MAX_EXPOSURE_WITH_FILLER or not is_read):
            return True
        is_unexplained = is_padded and marker.dim is not None and not is_read
        is_answered = any(member in other.members for other in declared_axes(batch))
        return None if (has_filler or is_unexplained) and not is_answered else False


def _readings_of(key: str, values: Any) -> Iterator[Marker]:
    """Yield each way in which an input's values could mark padding."""
    if values.is_complex() or not values.ndim:
        return
    low, high = values.min().item(), values.max().item()
    if values.numel() == len(values):
        if low >= 0 and high > 1 and (values % 1 == 0).all():
            yield Marker(key, None)
        elif values.is_floating_point() and low > 0 and high <= 1:
            yield Marker(key, None, is_relative=True)
        return
    is_additive = low <= MAX_ADDITIVE_VALUE
    other = low if is_additive else 1
    if ((values == 0) | (values == other)).all():
        for dim in range(1, values.ndim):
            for padding in [other] if is_additive else [0, 1]:
                yield Marker(key, dim, padding)


def _members_for(marker: Marker, batch: Batch) -> Iterator[Member]:
    """Yield the axes of other inputs that a marker has the right size for."""
    values = batch.tensors[marker.key]
    own_sizes = [size for size in values.shape[1:] if size > 1]
    for key, tensor in batch.tensors.items():
        sizes = list(tensor.shape[1:])
        # A mask of pairs of positions, or of a graph's edges, has an axis too many.
        has_room = all(own_sizes.count(size) <= sizes.count(size) for size in own_sizes)
        if key == marker.key or is_declared(key) or not has_room:
            continue
        for dim, size in enumerate(sizes, 1):
            if marker.dim is None:
                fits = values.max() <= size
            else:
                # Of two axes of one size, as in a square image, the first goes first.
                rank = values.shape[marker.dim + 1 :].count(size)
                is_in_order = own_sizes.count(size) == 1 or (
                    sizes[dim:].count(size) == rank
                )
                fits = values.shape[marker.dim] == size and is_in_order
            if fits and size > 1:
                yield key, dim


def _holds_filler(batch: Batch, member: Member, is_real: Any) -> bool:
    """Tell whether all the padding is alike, and unlike the places next to it."""
    key, dim = member
    places = batch.tensors[key].movedim(dim, 1).reshape(*is_real.shape, -1)
    is_real = is_real.to(places.device)
    is_filler = (places == places[~is_real][-1]).all(2)
    is_edge = is_real[:, 1:] != is_real[:, :-1]
    starts_at_edge = (is_filler[:, 1:] != is_filler[:, :-1])[is_edge]
    counts = (~is_real).sum(1)
    # One last token that all rows share is no filler.
    is_telling = counts.max() > 2 or counts.min() != counts.max()
    # A relative length may have been rounded either way.
    n_stray = (~is_filler & ~is_real).sum(1)
    is_rounded = n_stray.max() <= 1 and counts.max() > 8
    is_near = (is_filler & is_real).sum(1).median() <= 1
    is_exact = not n_stray.any() and 2 * starts_at_edge.sum() >= len(starts_at_edge)
    return bool(is_telling and (is_exact or (is_rounded and is_near)))
