"""The forward passes that show whether an input marks padding."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..._inputs._torch import evaluating
from ._batch import Batch, InputAxis, Marker, Member
from ._hooks import experimenting
from ._nested import tensors_in
from ._places import Runner
from ._shortcuts import COUPLING_SLACK, are_close

N_TRIAL_ROWS = 4
N_WATCHED_MODULES = 32
# With fewer values, a part of an output could seem shielded by chance.
MIN_PART_SIZE = 8


class Shielding(NamedTuple):
    """What an experiment shows of one reading of an input as a marker."""

    exposure: float  # the share of the padding's influence that is left
    is_read: bool  # whether the input changes anything that the model gives


class Outputs(NamedTuple):
    """The floats that the outer modules of a model give in one pass."""

    tensors: list[Any]
    last: list[Any]  # those of the model itself, or of the last module before it failed
    has_failed: bool


class MarkerTrials:
    """Experiments on one model. With `keeps_rows`, no batch is taken apart."""

    def __init__(self, runner: Runner, *, keeps_rows: bool) -> None:
        self.runner = runner
        self._keeps_rows = keeps_rows

    def refuses(self, key: str, batch: Batch) -> bool:
        """Tell whether a model's ``**kwargs`` take an added mask, and fail on it."""
        if key in self.runner.parameters or not self.runner.takes(key):
            return False
        few = self.few(batch, 0)
        without = replace(few, withheld=few.withheld | {key})
        return self._fails(few) and not self._fails(without)

    def few(self, batch: Batch, row: int) -> Batch:
        """Return the rows of an experiment, which are copies of one if they may be."""
        return batch if self._keeps_rows else batch.take([row] * N_TRIAL_ROWS)

    def shielding(self, axis: InputAxis, member: Member, batch: Batch) -> Shielding:
        """Redraw some places, with the marker calling them padding and real in turn."""
        if not self.runner.accepts(axis.key):
            return Shielding(np.inf, is_read=False)
        size = batch.size(axis)
        n_real = max(size // 3, 1)
        batch = _redrawn(batch, member, slice(None), seed=0)
        variants = [batch.padded_after(axis, n) for n in (n_real, size)]
        marked, unmarked = map(self._run, variants)
        # An index of a position looks like a length, but cannot be the full one.
        if marked.has_failed != unmarked.has_failed:
            return Shielding(np.inf, is_read=True)
        outputs = marked.tensors, unmarked.tensors
        is_read = len(outputs[0]) != len(outputs[1]) or not all(
            first.equal(second) for first, second in zip(*outputs, strict=True)
        )
        # A model may cut its padding off.
        corners = [_corners(each, outputs) for each in outputs]

        def influences(places: slice) -> Any:
            redrawn = (_redrawn(each, member, places, seed=1) for each in variants)
            pairs = zip(map(self._run, redrawn), corners, strict=True)
            return [_changes(after.tensors, before) for after, before in pairs]

        exposure = np.inf
        if is_read:
            real_if_marked, real_if_not = influences(slice(n_real))
            # A model that looks only back shows its shield behind the redrawn places.
            middle = max(5 * size // 8, n_real)
            last = slice(size - max(size // 4, 1), size)
            for places in (last, slice(middle, max(3 * size // 4, middle + 1))):
                if_marked, if_not = influences(places)
                with np.errstate(all="ignore"):
                    # An input that only turns down the model's gain shields nothing.
                    gain = np.minimum(real_if_marked / real_if_not, 1)
                    shares = if_marked / if_not / gain
                exposure = np.nanmin([exposure, *shares])
        return Shielding(exposure, is_read)

    def can_be_cut(self, axis: InputAxis, batch: Batch) -> bool:
        """Tell whether the model gives the same with padding and without it."""
        n_real = batch.size(axis) - max(batch.size(axis) // 4, 1)
        padded = batch.padded_after(axis, n_real)
        axis = self.axis_of(axis.markers[0], axis.members, padded)
        outputs = [
            self._run(each).last for each in (padded, padded.cropped(axis, n_real))
        ]
        pairs = zip(*(_corners(each, outputs) for each in outputs), strict=True)
        return any(are_close(cut, whole, COUPLING_SLACK) for whole, cut in pairs)

    def axis_of(
        self, marker: Marker, members: Sequence[Member], batch: Batch
    ) -> InputAxis:
        """Return an axis, with any other inputs that must be as long for a pass."""
        size = batch.size(InputAxis.of(marker, members[:1]))
        members = [
            (k, dim) for k, dim in members if batch.tensors[k].shape[dim] == size
        ]
        axis = InputAxis.of(marker, members)
        others = [
            (key, tensor.shape.index(size, 1))
            for key, tensor in batch.tensors.items()
            if size in tensor.shape[1:] and key not in axis.inputs
        ]
        few = self.few(batch, 0)
        if not others or not self._fails(few.cropped(axis, size - 1)):
            return axis
        wider = InputAxis.of(marker, [*members, *others])
        return axis if self._fails(few.cropped(wider, size - 1)) else wider

    def _fails(self, batch: Batch) -> bool:
        return self._run(batch).has_failed

    @experimenting()
    def _run(self, batch: Batch) -> Outputs:
        """Return what the outer modules give. Each pass has the same random numbers.

        A shield may show only inside, as that of an encoder does. And a model may fail
        after the layers that are wanted, as for want of a decoder's inputs.
        """
        import torch

        by_module: dict[str, list[Any]] = {}

        def keep(name: str, side: str, value: Any) -> None:
            floats = [t for t in tensors_in(value) if t.is_floating_point() and t.ndim]
            if floats:
                by_module[name] = [t.float().nan_to_num(0, 0, 0) for t in floats]

        runner = self.runner
        outer = sorted(runner.modules, key=lambda name: name.count("."))
        points = [(name, "output") for name in outer[:N_WATCHED_MODULES]]
        with evaluating(runner.model), torch.random.fork_rng(devices=[]):
            try:
                with runner.watching(points, keep):
                    runner.run(batch)
            except Exception:  # a refusal is the experiment's answer
                has_failed = True
            else:
                has_failed = False
        found = list(by_module.values()) or [[]]
        return Outputs(list(chain(*found)), found[-1], has_failed)


def _redrawn(batch: Batch, member: Member, places: slice, seed: int) -> Batch:
    """Return the batch with some places of an input drawn from its own values."""
    import torch

    key, dim = member
    tensor = batch.tensors[key].clone()
    part = tensor.movedim(dim, 0)[places]
    values = tensor.unique()
    generator = torch.Generator().manual_seed(seed)
    part[...] = values[torch.randint(len(values), part.shape, generator=generator)]
    return replace(batch, tensors=batch.tensors | {key: tensor})


def _have_same_shapes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return [t.shape for t in first] == [t.shape for t in second]


def _corners(tensors: Sequence[Any], others: Sequence[Sequence[Any]]) -> list[Any]:
    """Cut each tensor to what it shares with those at its place in other outputs."""
    corners = []
    for tensor, *alike in zip(tensors, *others, strict=False):
        if all(other.ndim == tensor.ndim for other in alike):
            sizes = np.min([other.shape for other in alike], axis=0)
            corners.append(tensor[tuple(map(slice, sizes))])
    return corners


def _changes(after: Sequence[Any], before: Sequence[Any]) -> Any:
    """Return how far each tensor has moved: in all, and at the ends of each axis."""
    lengths = []
    after = _corners(after, [after, before])
    is_comparable = _have_same_shapes(after, before)
    for old, new in zip(before, after if is_comparable else before, strict=True):
        gap = new - old
        parts = [gap]
        for dim, size in enumerate(gap.shape):
            width = size // 4
            if width * gap.numel() >= MIN_PART_SIZE * size > 0:
                parts += [gap.narrow(dim, start, width) for start in (0, size - width)]
        lengths += [part.norm().item() if is_comparable else np.nan for part in parts]
    return np.array(lengths)
