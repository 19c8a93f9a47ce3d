"""Some rows of a torch model's inputs, and the axes along which their size may vary."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._core._types import Array
from ._tokens import Tokens, read_marks

# The one name by which a user declares padding, be it to the model or only to skrep. A
# second sequence has a prefix, as in "decoder_attention_mask". All else is found.
DECLARED_MASK = "attention_mask"

Member: TypeAlias = tuple[str, int]  # an argument's name, and one of its axes

WHOLE_BATCHES = (
    "If the rows of a batch belong together, as the nodes of a graph or the patches of "
    "packed images do, pass a list of batches to extract_layers with as_given=True."
)


def is_declared(key: str) -> bool:
    """Tell whether an input is by its name a mask that is 0 at the padding."""
    return key in (DECLARED_MASK, f"{_side_of(key)}_{DECLARED_MASK}")


class Marker(NamedTuple):
    """An input that says which positions are padding: a mask, or the rows' lengths."""

    key: str
    dim: int | None  # the axis of a mask along which it does so; None for lengths
    padding: float = 0  # the value of a mask there
    is_relative: bool = False  # whether lengths are shares of the padded length

    def is_real(self, values: Any, size: int) -> Any:
        """Return which of `size` positions are not padding, as (n_rows, size)."""
        import torch

        if self.dim is None:
            places = torch.arange(size, device=values.device)
            return places < self._lengths(values, size).reshape(-1, 1)
        is_real = values == 0 if self.padding else values != 0
        is_real = is_real.movedim(self.dim, 1)
        return is_real if is_real.ndim == 2 else is_real.flatten(2).any(2)

    def _lengths(self, values: Any, size: int) -> Any:
        return (values.float() * size).round() if self.is_relative else values

    def cropped(self, values: Any, size: int, new_size: int) -> Any:
        """Return lengths as they are once an axis has been cut to a new size."""
        lengths = self._lengths(values, size).clamp(max=new_size)
        return (lengths / new_size if self.is_relative else lengths).to(values.dtype)

    def padded_after(self, values: Any, size: int, n_real: int) -> Any:
        """Return values that call the first positions of each row real."""
        if self.dim is None:
            length = n_real / size if self.is_relative else n_real
            return values.new_full(values.shape, length)
        mask = values.new_full(values.shape, self.padding)
        mask.narrow(self.dim, 0, n_real).fill_(not self.padding)
        return mask


class InputAxis(NamedTuple):
    """An axis that some inputs share, such as the tokens of ids and their mask."""

    members: tuple[Member, ...]
    markers: tuple[Marker, ...] = ()  # of its padding

    @classmethod
    def of(cls, marker: Marker, members: Iterable[Member]) -> "InputAxis":
        """Return the axis of some inputs and their marker."""
        own = [] if marker.dim is None else [(marker.key, marker.dim)]
        return cls(tuple(dict.fromkeys([*own, *members])), (marker,))

    @property
    def mask(self) -> str | None:
        """The name of the argument that marks its padding, if any does."""
        return self.markers[0].key if self.markers else None

    @property
    def key(self) -> str:
        """The name of the argument that stands for it."""
        return self.mask or self.members[0][0]

    @property
    def inputs(self) -> set[str]:
        """The names of all the arguments that it concerns."""
        return {key for key, _ in self.members} | {each.key for each in self.markers}

    @property
    def has_only_markers(self) -> bool:
        """Whether no input is known to hold the values whose padding is marked."""
        return self.inputs == {marker.key for marker in self.markers}


@dataclass(frozen=True, eq=False)
class Batch:
    """The arguments of one forward pass, with rows first; "" names a lone one."""

    tensors: dict[str, Any]
    # The tokens along each axis, by its key. They stay as given if padding is moved.
    tokens: Mapping[str, Tokens] = field(default_factory=dict)
    numbers: Array | None = None  # of the rows among the inputs; None counts from 0
    found: tuple[InputAxis, ...] = ()  # the axes whose markers experiments have found
    withheld: frozenset[str] = frozenset()  # markers that are only for skrep
    shared: Mapping[str, Any] = field(default_factory=dict)  # arguments without rows

    @property
    def rows(self) -> Array:
        """The number of each row among the inputs."""
        return np.arange(self.n_rows) if self.numbers is None else self.numbers

    @property
    def n_rows(self) -> int:
        """The number of inputs."""
        return len(next(iter(self.tensors.values()), ()))

    def take(self, rows: Any) -> "Batch":
        """Return some of the rows."""
        rows = np.asarray(rows).tolist()
        return replace(
            self,
            tensors={key: tensor[rows] for key, tensor in self.tensors.items()},
            tokens={key: tokens.take(rows) for key, tokens in self.tokens.items()},
            numbers=self.rows[rows],
        )

    def with_tokens(self, marks: Mapping[str, Any]) -> "Batch":
        """Return the batch with the tokens of its ids and masks, as they lie now."""
        tokens = {}
        axes = input_axes(self)
        n_axes = Counter(axis.key for axis in axes)
        for axis in axes:
            if n_axes[axis.key] > 1:  # as in an image
                continue
            ids = self.ids(axis)
            if axis.mask is not None:
                is_real = self.is_real(axis).numpy(force=True)
            elif ids is not None:
                is_real = np.ones(ids.shape, dtype=bool)
            else:
                continue
            side = _side_of(axis.key)
            side_marks = read_marks(marks, is_real.shape) if side == "main" else {}
            tokens[axis.key] = Tokens(is_real, ids, side_marks, side == "decoder")
        return replace(self, tokens=tokens)

    def ids(self, axis: InputAxis) -> Array | None:
        """Return the token ids along an axis, if it has any."""
        markers = {marker.key for marker in axis.markers}
        keys = sorted(
            (key for key, _ in axis.members if key not in markers),
            key=lambda key: not key.endswith("input_ids"),
        )
        for key in keys:
            tensor = self.tensors[key]
            is_about_tokens = any(word in key for word in ("mask", "position", "type"))
            if tensor.ndim == 2 and not (tensor.is_floating_point() or is_about_tokens):
                return tensor.numpy(force=True)
        return None

    def size(self, axis: InputAxis) -> int:
        """Return the length of an axis, padding included."""
        key, dim = axis.members[0]
        return self.tensors[key].shape[dim]

    def is_real(self, axis: InputAxis) -> Any:
        """Return which positions along a masked axis are not padding, as (n, size)."""
        size = self.size(axis)
        masks = (each.is_real(self.tensors[each.key], size) for each in axis.markers)
        return reduce(and_, masks)

    @property
    def longest(self) -> int:
        """The most real positions that any row has along a marked axis."""
        marked = (axis for axis in input_axes(self) if axis.markers)
        return max((int(self.is_real(axis).sum(1).max()) for axis in marked), default=0)

    def extents(self, axis: InputAxis) -> tuple[Array, Array]:
        """Return each row's first real position, and its length up to the last one."""
        is_real = self.is_real(axis).numpy(force=True)
        starts = is_real.argmax(axis=1)
        stops = is_real.shape[1] - is_real[:, ::-1].argmax(axis=1)
        return starts, stops - starts

    def changed(self, axis: InputAxis, change: Callable[[Any, int], Any]) -> "Batch":
        """Return the batch with ``change(tensor, dim)`` for an axis's members."""
        tensors = dict(self.tensors)
        for key, dim in axis.members:
            tensors[key] = change(tensors[key], dim)
        return replace(self, tensors=tensors)

    def cropped(self, axis: InputAxis, size: int) -> "Batch":
        """Return the first `size` positions along an axis."""
        old_size = self.size(axis)
        batch = self.changed(
            axis, lambda tensor, dim: tensor.narrow(dim, 0, size).contiguous()
        )
        lengths = {
            marker.key: marker.cropped(self.tensors[marker.key], old_size, size)
            for marker in axis.markers
            if marker.dim is None and size != old_size
        }
        return replace(batch, tensors=batch.tensors | lengths)

    def padded_after(self, axis: InputAxis, n_real: int) -> "Batch":
        """Return the batch with markers that call only the first positions real."""
        size = self.size(axis)
        markers = {
            marker.key: marker.padded_after(self.tensors[marker.key], size, n_real)
            for marker in axis.markers
        }
        return replace(self, tensors=self.tensors | markers)

    def padded_on_the_right(self, axis: InputAxis) -> "Batch":
        """Move any padding at the start of a row to its end."""
        import torch

        starts = self.extents(axis)[0].tolist()

        def roll(tensor: Any, dim: int) -> Any:
            rows = zip(tensor, starts, strict=True)
            return torch.stack([row.roll(-start, dim - 1) for row, start in rows])

        if not any(starts):
            return self
        batch = self.changed(axis, roll)
        size = self.size(axis)
        for marker in axis.markers:
            if marker.dim is None:  # lengths count from the start
                lengths = self.tensors[marker.key]
                moved = lengths.new_tensor(starts).reshape(lengths.shape)
                batch.tensors[marker.key] = lengths - (
                    moved / size if marker.is_relative else moved
                )
        return batch


def input_axes(batch: Batch) -> list[InputAxis]:
    """Return every axis of the inputs that might hold positions."""
    axes: list[InputAxis] = []
    for axis in (*declared_axes(batch), *batch.found):
        for i, earlier in enumerate(axes):
            if set(earlier.members) & set(axis.members):  # two markers of one axis
                members = tuple(dict.fromkeys(earlier.members + axis.members))
                axes[i] = InputAxis(members, earlier.markers + axis.markers)
                break
        else:
            axes.append(axis)
    taken = {member for axis in axes for member in axis.members}
    markers = {marker.key for axis in axes for marker in axis.markers}

    # Token ids of one length go together. Any axis of a larger array may be positions.
    sequences = defaultdict(list)
    for key, tensor in batch.tensors.items():
        if key in markers:
            continue
        if tensor.ndim == 2 and (key, 1) not in taken:
            sequences[_side_of(key), tensor.shape[1]].append((key, 1))
        elif tensor.ndim > 2:
            free = [
                (key, dim) for dim in range(1, tensor.ndim) if (key, dim) not in taken
            ]
            axes += [InputAxis((member,)) for member in free]
    return axes + [InputAxis(tuple(members)) for members in sequences.values()]


def declared_axes(batch: Batch) -> list[InputAxis]:
    """Return the axes whose padding a mask marks by its name."""
    found = {marker.key for axis in batch.found for marker in axis.markers}
    others = {key: tensor for key, tensor in batch.tensors.items() if key not in found}
    return [
        InputAxis(_marked_by(key, dim, others), (Marker(key, dim),))
        for key, mask in batch.tensors.items()
        if is_declared(key)
        for dim in range(1, mask.ndim)
    ]


def _side_of(key: str) -> str:
    """Return which sequence an argument belongs to, where a model takes several."""
    if key.startswith(("decoder_", "tgt")):
        return "decoder"
    return "encoder" if key.startswith("encoder_") else "main"


def _marked_by(key: str, dim: int, tensors: Mapping[str, Any]) -> tuple[Member, ...]:
    """Return the arguments, with their axes, whose padding one axis of a mask marks."""
    mask = tensors[key]
    size = mask.shape[dim]
    members = [(key, dim)]
    images: list[Member] = []
    for name, tensor in tensors.items():
        if name == key or _side_of(name) != _side_of(key):
            continue
        if size in tensor.shape[1:]:
            member = (name, tensor.shape.index(size, 1))
            (images if tensor.ndim > 3 else members).append(member)
    # Beside token ids, a row of floats that is as long is so by coincidence.
    if any(
        not tensors[name].is_floating_point()
        for name, _ in members
        if "mask" not in name
    ):
        members = [
            (name, axis)
            for name, axis in members
            if "mask" in name
            or tensors[name].ndim > 2
            or not tensors[name].is_floating_point()
        ]
    # Beside text, an image is not what the mask describes. Alone, it is a video.
    return tuple(members if len(members) > 1 else members + images)
