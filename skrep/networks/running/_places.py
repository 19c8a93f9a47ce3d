"""Points in a forward pass, and how to visit and compare the tensors there."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from inspect import signature
from typing import Any, NamedTuple, TypeAlias

from ..._core._device import is_tensor
from ..._inputs._torch import outermost_hugging_face
from ._batch import Batch, is_declared
from ._hooks import Hooks, experimenting
from ._nested import cloned, item_at, main_tensor

# How often each module took an input or returned an output, in one pass.
CallCounts: TypeAlias = Counter[tuple[str, str]]


class Place(NamedTuple):
    """What one module takes or returns."""

    module: str
    side: str = "output"  # or "input"
    call: int = 0  # which of the module's calls; from the last if it is negative
    # For a hidden state that no module takes or returns by itself, its place among the
    # hidden states that `module` returns.
    state: int | None = None
    # The indices and keys of one of the tensors that it returns; by default the first.
    path: tuple[str, ...] = ()

    @property
    def point(self) -> tuple[str, str]:
        """Where a hook hears of it."""
        return self.module, self.side

    def tensor_in(self, value: Any) -> Any:
        """Return its tensor among all that the module takes or returns, or None."""
        if self.state is not None:
            value = states_in(value)[self.state]
        return main_tensor(item_at(value, self.path))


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
            if self._has_positions_first(key, tensor):
                tensor = tensor.transpose(0, 1)
            if self.takes(key) and key not in batch.withheld:
                tensors[key] = tensor.clone()
        try:
            return self._call({**batch.shared, **tensors, **options})
        finally:
            for holder, values in self._settings:
                holder.update(values)

    def _has_positions_first(self, key: str, tensor: Any) -> bool:
        return self.takes_positions_first and has_two_orders(key, tensor)

    def _call(self, tensors: Mapping[str, Any]) -> Any:
        if "" not in tensors:
            return self.entry(**tensors)
        masks = {key: tensors[key] for key in tensors if key in self.parameters}
        return self.entry(tensors[""], **masks)

    def takes(self, key: str) -> bool:
        """Tell whether an input is passed on. A mask may be meant only for skrep."""
        if self.is_tower:  # the others are for another tower
            return not key or key in self.parameters
        return self.accepts(key) or not is_declared(key)

    def accepts(self, key: str) -> bool:
        """Tell whether the model can be called with an argument of some name."""
        takes_any = any(p.kind == p.VAR_KEYWORD for p in self.parameters.values())
        return takes_any or not key or key in self.parameters

    def visit(
        self,
        batch: Batch,
        places: Collection[Place],
        visitor: Callable[[Place, Any], None],
    ) -> None:
        """Call ``visitor(place, tensor)`` at each place, and stop after the last.

        A call that is counted from the last is known only once the pass has ended.
        """
        waiting = set(places)
        by_call = defaultdict(list)
        latest: dict[Place, deque[Any]] = {}
        for place in waiting:
            by_call[place.point, max(place.call, -1)].append(place)
            if place.call < 0:
                latest[place] = deque(maxlen=-place.call)
        n_calls: CallCounts = Counter()

        def arrive(name: str, side: str, value: Any) -> None:
            for place in by_call.get(((name, side), n_calls[name, side]), ()):
                visitor(place, place.tensor_in(value))
                waiting.discard(place)
            for place in by_call.get(((name, side), -1), ()):
                latest[place].append(cloned(place.tensor_in(value)))
            n_calls[name, side] += 1
            if not waiting:
                raise _Finished

        points = {place.point for place in places}
        bodies = {place.module for place in places if place.state is not None}
        with self.watching(points, arrive, bodies), suppress(_Finished):
            self.run(batch)
        for place, tensors in latest.items():
            if len(tensors) == tensors.maxlen:
                visitor(place, tensors[0])

    @experimenting()
    def count_calls(
        self, batch: Batch, points: Collection[tuple[str, str]]
    ) -> CallCounts:
        """Return how often a pass reaches some points. Without any, none is run."""
        n_calls: CallCounts = Counter()
        if points:
            with self.watching(points, lambda *at: n_calls.update([at[:2]])):
                self.run(batch)
        return n_calls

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


def states_in(output: Any) -> Sequence[Any]:
    """Return the hidden states in what a Hugging Face module returns."""
    return getattr(output, "hidden_states", None) or ()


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
