"""Points in a forward pass, and how to visit and compare the tensors there."""

from collections import Counter, defaultdict
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

from ..._core._device import is_tensor
from ..._inputs._torch import outermost_hugging_face
from ._batch import Batch
from ._hooks import Hooks

# Batches of other sizes take other kernels, whose rounding a deep network amplifies.
# Rows that really depend on each other differ by far more than this many tolerances.
COUPLING_SLACK = 10


class Place(NamedTuple):
    """What one module takes or returns."""

    module: str
    side: str = "output"  # or "input"
    call: int = 0  # which of the module's calls
    # For a hidden state that no module takes or returns by itself, its place among the
    # hidden states that `module` returns.
    state: int | None = None


class _Finished(BaseException):
    """Ends a forward pass that has passed all the places that are wanted.

    It is no Exception. On one of those torch goes through each module's hooks, which
    fails if another thread is changing them.
    """


class Runner:
    """Calls a model, or the one tower of it that is needed."""

    def __init__(self, model: Any, tower: str = "") -> None:
        self.model = model
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.entry = self.modules[tower]
        self.is_tower = bool(tower)
        self.takes_positions_first = is_sequence_first(self.entry)
        self.parameters = signature(self.entry.forward).parameters
        # A Hugging Face model may rebuild itself for good when it meets a short input,
        # as BigBird does, or keep offsets for its next pass, as Qwen-VL does. Its parts
        # and its plain attributes are put back after each pass.
        self._settings = []
        for inner in outermost_hugging_face(model):
            for module in inner.modules():
                options = {
                    name: value
                    for name, value in vars(module).items()
                    if isinstance(value, str | None) or is_tensor(value)
                }
                self._settings.append((vars(module), options))
                self._settings.append((module._modules, dict(module._modules)))

    def run(self, batch: Batch, **options: Any) -> Any:
        """Return the output for a copy of the batch, which the pass may overwrite."""
        tensors = {}
        for key, tensor in batch.tensors.items():
            if self.takes_positions_first and has_two_orders(key, tensor):
                tensor = tensor.transpose(0, 1)
            if self.takes(key):
                tensors[key] = tensor.clone()
        try:
            return self._call(tensors | options)
        finally:
            for holder, values in self._settings:
                holder.update(values)

    def _call(self, tensors: Mapping[str, Any]) -> Any:
        if "" not in tensors:
            return self.entry(**tensors)
        masks = {key: tensors[key] for key in tensors if key in self.parameters}
        return self.entry(tensors[""], **masks)

    def takes(self, key: str) -> bool:
        """Tell whether an input is passed on. A mask may be meant only for skrep."""
        if not key or key in self.parameters:
            return True
        if self.is_tower:  # the others are for another tower
            return False
        takes_any = any(p.kind == p.VAR_KEYWORD for p in self.parameters.values())
        return takes_any or key != "attention_mask"

    def visit(
        self,
        batch: Batch,
        places: Collection[Place],
        visitor: Callable[[Place, Any], None],
        *,
        stop: bool = True,
    ) -> None:
        """Call ``visitor(place, tensor)`` at each place, and `stop` after the last."""
        waiting = set(places)
        by_hook = defaultdict(list)
        for place in waiting:
            by_hook[place.module, place.side].append(place)
        n_calls: Counter[tuple[str, str]] = Counter()

        def arrive(name: str, side: str, value: Any) -> None:
            for place in by_hook[name, side]:
                if place.call == n_calls[name, side]:
                    visitor(place, _tensor_at(place, value))
                    waiting.discard(place)
            n_calls[name, side] += 1
            if stop and not waiting:
                raise _Finished

        bodies = {place.module for place in places if place.state is not None}
        with self.watching(by_hook, arrive, bodies), suppress(_Finished):
            self.run(batch)

    @contextmanager
    def watching(
        self,
        points: Iterable[tuple[str, str]],
        arrive: Callable[[str, str, Any], None],
        bodies: Iterable[str] = (),
    ) -> Iterator[None]:
        """Return a context in which ``arrive(module, side, value)`` hears of `points`.

        The Hugging Face modules named in `bodies` also return their hidden states.
        """

        def before(name: str, args: Any, kwargs: Any) -> None:
            arrive(name, "input", [*args, *kwargs.values()])

        def after(name: str, output: Any) -> None:
            arrive(name, "output", output)

        def ask_for_states(args: Any, kwargs: Any) -> Any:
            return args, kwargs | {"output_hidden_states": True, "return_dict": True}

        with Hooks() as hooks:
            for name in bodies:
                hooks.add(self.modules[name], "input", ask_for_states)
            for name, side in points:
                hook = partial(before if side == "input" else after, name)
                hooks.add(self.modules[name], side, hook)
            yield


def _tensor_at(place: Place, value: Any) -> Any:
    return main_tensor(value if place.state is None else states_in(value)[place.state])


def states_in(output: Any) -> Sequence[Any]:
    """Return the hidden states in what a Hugging Face module returns."""
    return getattr(output, "hidden_states", None) or ()


def main_tensor(value: Any) -> Any:
    """Return a tensor or packed sequence, else the first one inside, else None."""
    from torch.nn.utils.rnn import PackedSequence

    if is_tensor(value) or isinstance(value, PackedSequence):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return next((t for t in map(main_tensor, value) if t is not None), None)
    return None


def map_tensors(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """Return a copy of nested tuples, lists and dicts with each tensor changed.

    `change` also gets the tensor's name, which is the nearest key above it.
    """
    if is_tensor(value):
        return change(key, value)
    if isinstance(value, MutableMapping):
        changed = copy(value)
        for name, item in value.items():
            changed[name] = map_tensors(item, change, str(name))
        return changed
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change, key) for item in value]
        is_named = hasattr(value, "_fields")
        return type(value)(*items) if is_named else type(value)(items)
    return value


def tensors_in(value: Any) -> list[Any]:
    """Return the tensors in nested tuples, lists and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if is_tensor(value) else []


def unpack(value: Any) -> tuple[Any, Any]:
    """Return a tensor as it is, or a packed sequence padded and with its own mask."""
    import torch

    if value is None or is_tensor(value):
        return value, None
    padded, lengths = torch.nn.utils.rnn.pad_packed_sequence(value, batch_first=True)
    return padded, (torch.arange(padded.shape[1]) < lengths[:, None]).to(padded.device)


def has_two_orders(key: str, tensor: Any) -> bool:
    """Tell whether a model that puts positions before rows does so for this input."""
    return tensor.ndim > 1 and "mask" not in key


def is_sequence_first(module: Any) -> bool:
    """Tell whether one of torch's own sequence modules puts positions before rows."""
    from torch import nn

    kinds = (
        nn.RNNBase,
        nn.MultiheadAttention,
        nn.Transformer,
        nn.TransformerEncoder,
        nn.TransformerEncoderLayer,
        nn.TransformerDecoder,
        nn.TransformerDecoderLayer,
    )
    return isinstance(module, kinds) and not all(
        getattr(part, "batch_first", True) for part in module.modules()
    )


def are_close(
    found: Any, expected: Any, slack: float = 1, *, by_row: bool = False
) -> bool:
    """Tell whether two tensors differ by no more than their precision explains.

    With `by_row`, that must hold for each row of two matrices.
    """
    import torch

    if found.shape != expected.shape:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return bool((found == expected).all())
    eps = torch.finfo(expected.dtype).eps
    if expected.dtype == torch.float32 and expected.is_cuda:
        eps = torch.finfo(torch.float16).eps  # convolutions there default to TF32
    # Half precision has too few digits to spare many of them.
    tolerance = min(200 * eps * slack, max(4 * eps, 2e-3 * slack), 0.05)
    found, expected = (
        tensor.cpu()
        .double()
        .nan_to_num(0, 0, 0)
        .reshape(len(tensor) if by_row else 1, -1)
        for tensor in (found, expected)
    )
    sizes = expected.norm(dim=1)
    # A row near 0 keeps the rounding of the larger values that it was made from.
    sizes = sizes.clamp(min=sizes.mean() / 4)
    return bool(((found - expected).norm(dim=1) <= tolerance * sizes).all())
