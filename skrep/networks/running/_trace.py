"""Watch one whole forward pass, to learn which layers a model has."""

import weakref
from collections import Counter
from collections.abc import Mapping
from inspect import signature
from typing import Any, NamedTuple

from ..._core._device import is_tensor
from ..._inputs._torch import is_module, outermost_hugging_face
from ._batch import Batch, input_axes
from ._nested import main_tensor, paths_in
from ._places import CallCounts, Place, Runner, states_in

TOWER_KINDS = ("text", "vision", "audio")


class Declared(NamedTuple):
    """What a module with weights says about the units of a tensor."""

    width: int
    axis: int  # 1 or -1
    ndim: int


class Trace:
    """The modules that one forward pass called, and where its hidden states were."""

    def __init__(self, runner: Runner, batch: Batch, *, with_states: bool) -> None:
        self.runner = runner
        self.batch = batch
        self.n_calls: CallCounts = Counter()  # in the order of the first calls
        self.states: dict[str, Place] = {}
        # The same states, as they are found in the output of a whole pass.
        self.returned_states: dict[str, Place] = {}
        # For each place, what the modules with weights that made its tensor declare.
        self.declared: dict[Place, list[Declared]] = {}
        # For each place, what the next module with weights declares of its own input.
        self.expected: dict[Place, Declared] = {}
        # For each place, the first one that had the very same tensor.
        self.origins: dict[Place, Place | None] = {}
        self.error: Exception | None = None

        self.bodies = bodies_of(runner.model, batch) if with_states else {}
        self._declarations: list[Declared] = []
        self._outlines: dict[Place, Any] = {}  # what was returned, without its values
        self._unconsumed: list[tuple[Place, Any]] = []  # with their shapes
        self._n_declared_before: dict[str, int] = {}
        self._seen: dict[int, tuple[Any, int, Place]] = {}
        points = [
            (name, side) for name in runner.modules for side in ("input", "output")
        ]
        try:
            with runner.watching(points, self._arrive, self.bodies):
                runner.run(batch)
        except Exception as error:  # the layers before it can still be read
            self.error = error

    def _arrive(self, name: str, side: str, value: Any) -> None:
        place = Place(name, side, self.n_calls[name, side])
        self.n_calls[name, side] += 1
        tensor = main_tensor(value)
        if is_tensor(tensor):
            self._unconsumed.append((place, tensor.shape))
        if side == "output":
            self._outlines[place] = _outline(value)
        if side == "input":
            self._n_declared_before[name] = len(self._declarations)
            self._consume(self.runner.modules[name], tensor)
        elif is_tensor(tensor) and (
            declaration := _declare(self.runner.modules[name], tensor)
        ):
            self._declarations.append(declaration)
        inside = self._declarations[self._n_declared_before.get(name, 0) :]
        self.declared[place] = inside or self._declarations[-1:]

        if self.bodies and is_tensor(tensor) and self._place_of(tensor) is None:
            self._seen[id(tensor)] = (weakref.ref(tensor), _version(tensor), place)
        self.origins[place] = self._place_of(tensor)
        if side == "output" and name in self.bodies and place.call == 0:
            for i, state in enumerate(states_in(value)):
                state_place = self._place_of(state) or place._replace(state=i)
                state_name = f"{self.bodies[name]}hidden_{i}"
                self.states[state_name] = state_place
                self.returned_states[state_name] = place._replace(state=i)
                declared = self._declare_state(main_tensor(state))
                self.declared[state_place] = declared
                self.declared[place._replace(state=i)] = declared

    def _consume(self, module: Any, tensor: Any) -> None:
        """Let a module with weights speak for recent places of its input's shape."""
        is_features = is_tensor(tensor) and tensor.is_floating_point()
        if is_features and (declared := _declare(module, tensor)):
            for place, shape in self._unconsumed:
                if shape == tensor.shape:
                    self.expected[place] = declared
            self._unconsumed.clear()

    def _place_of(self, tensor: Any) -> Place | None:
        """Return the first place at which this very tensor was seen, unchanged."""
        if id(tensor) not in self._seen:
            return None
        reference, version, place = self._seen[id(tensor)]
        return place if reference() is tensor and version == _version(tensor) else None

    def _declare_state(self, state: Any) -> list[Declared]:
        """Hugging Face's states have their units last, except in convolutional nets."""
        if state.ndim <= 3:
            return [Declared(state.shape[-1], -1, state.ndim)]
        place = self._place_of(state)
        return self.declared[place] if place else []

    def confirm_states(self) -> None:
        """Keep a state at a module only if it is also there for a shorter input.

        A model that pads to a multiple inside returns other tensors at other lengths.
        """
        for axis in input_axes(self.batch):
            size = self.batch.size(axis)
            if self.states and axis.mask is not None and size > 1:
                shorter = self.batch.cropped(axis, size - 1)
                other = Trace(self.runner, shorter, with_states=True)
                for name, place in other.states.items():
                    if name in self.states and place != self.states[name]:
                        self.states[name] = self.returned_states[name]

    def as_traced(self, place: Place) -> Place:
        """Return the place of a call's first tensor, with the call counted from 0."""
        return place._replace(call=place.call % self.n_calls[place.point], path=())

    def paths(self, place: Place) -> list[tuple[str, ...]]:
        """Return the path of each tensor that a call returns."""
        return paths_in(self._outlines.get(self.as_traced(place)))

    def is_like_first(self, place: Place) -> bool:
        """Tell whether a tensor has the type and the axes of its call's first one."""
        if not place.path:
            return True
        outline = self._outlines[self.as_traced(place)]
        tensor, first = place.tensor_in(outline), main_tensor(outline)
        return (tensor.dtype, tensor.ndim) == (first.dtype, first.ndim)

    def has_tensor(self, place: Place) -> bool:
        """Tell whether a place's path leads to a tensor."""
        return place.tensor_in(self._outlines.get(self.as_traced(place))) is not None


def _outline(value: Any) -> Any:
    """Return nested tuples, lists and dicts with tensors that have no values."""
    import torch

    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        value = value.data
    if is_tensor(value):
        shape = () if value.is_nested else value.shape
        return torch.empty(shape, dtype=value.dtype, device="meta")
    if isinstance(value, Mapping):
        return {key: _outline(item) for key, item in value.items()}
    if hasattr(value, "_fields"):
        return _outline(value._asdict())
    return list(map(_outline, value)) if isinstance(value, list | tuple) else None


def children_of(module: Any) -> dict[str, Any]:
    """Return a module's children, less those that only compute its weights."""
    children = dict(module.named_children())
    children.pop("parametrizations", None)
    return children


def _version(tensor: Any) -> int:
    """Return how often a tensor was written to. One from inference mode cannot be."""
    return 0 if tensor.is_inference() else tensor._version


def _declare(module: Any, tensor: Any) -> Declared | None:
    from torch import nn

    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        is_simple = len(module.normalized_shape) == 1
        return Declared(tensor.shape[-1], -1, tensor.ndim) if is_simple else None
    if children_of(module):
        return None
    for attribute, axis in [
        ("out_features", -1),
        ("embedding_dim", -1),
        ("hidden_size", -1),
        ("out_channels", 1),
        ("num_features", 1),
        ("num_channels", 1),
    ]:
        if hasattr(module, attribute) and tensor.ndim > 1:
            return Declared(tensor.shape[axis], axis, tensor.ndim)
    return None


def bodies_of(model: Any, batch: Batch) -> dict[str, str]:
    """Return the modules that give hidden states, with the prefix of those states.

    A user's own module has the states of the Hugging Face model in it, if there is one.
    """
    names = {id(module): name for name, module in reversed(list(model.named_modules()))}
    found = outermost_hugging_face(model)
    if len(found) != 1:
        return {}
    (inner,) = found
    if inner.config.is_encoder_decoder:
        encoder = inner.get_encoder()
        decoder = inner.get_decoder()
        return {names[id(decoder)]: "decoder_", names[id(encoder)]: ""}
    towers = towers_of(inner.base_model)
    if len(towers) < 2:
        return {names[id(body_of(inner))]: ""}
    fed = {kind: tower for kind, tower in towers.items() if is_fed(tower, batch)}
    return {
        names[id(tower)]: f"{kind}_" if len(fed) > 1 else ""
        for kind, tower in fed.items()
    }


def body_of(model: Any) -> Any:
    """Return the part of a Hugging Face model that its head calls.

    A base model that only wraps a decoder, as OPT's does, may never be called itself.
    One that does not take the images, as DINOv3's, is only a part of the body.
    """
    takes_images = "pixel_values" in signature(model.base_model.forward).parameters
    if model.main_input_name == "pixel_values" and not takes_images:
        return model
    parts = dict(model.base_model.named_children())
    return parts["decoder"] if list(parts) == ["decoder"] else model.base_model


def towers_of(model: Any) -> dict[str, Any]:
    """Return the towers of a model such as CLIP, by what they take."""
    towers = {kind: getattr(model, f"{kind}_model", None) for kind in TOWER_KINDS}
    return {kind: tower for kind, tower in towers.items() if is_module(tower)}


def is_fed(tower: Any, batch: Batch) -> bool:
    """Tell whether a batch has the first argument of a tower."""
    first = next(iter(signature(tower.forward).parameters), None)
    return first in batch.tensors
