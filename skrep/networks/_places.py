"""Points in a forward pass, and how to visit the tensors there."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

from .._inputs._arrays import is_tensor
from .._inputs._torch import outermost_hugging_face
from ._batch import Batch


class Place(NamedTuple):
    """What one module takes or returns."""

    module: str
    side: str = "output"  # or "input"
    call: int = 0  # which of the module's calls
    # For a hidden state that no module takes or returns by itself, its place among the
    # hidden states that `module` returns.
    state: int | None = None


class _Finished(Exception):
    """Ends a forward pass that has passed all the places that are wanted."""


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
        # as BigBird does. Its parts and its named options are put back after each pass.
        self._settings = []
        for inner in outermost_hugging_face(model):
            for module in inner.modules():
                options = {k: v for k, v in vars(module).items() if isinstance(v, str)}
                self._settings.append((vars(module), options))
                self._settings.append((module._modules, dict(module._modules)))

    def run(self, batch: Batch) -> None:
        """Run the forward pass on a copy of the batch, which it may overwrite."""
        tensors = {}
        for key, tensor in batch.tensors.items():
            if self.takes_positions_first and "mask" not in key:
                tensor = tensor.transpose(0, 1)
            if self.takes(key):
                tensors[key] = tensor.clone()
        try:
            if "" in tensors:
                self.entry(tensors[""])
            else:
                self.entry(**tensors)
        finally:
            for holder, values in self._settings:
                holder.update(values)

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

    def watching(
        self,
        points: Iterable[tuple[str, str]],
        arrive: Callable[[str, str, Any], None],
        bodies: Iterable[str] = (),
    ) -> ExitStack:
        """Return a context in which ``arrive(module, side, value)`` hears of `points`.

        The Hugging Face modules named in `bodies` also return their hidden states.
        """

        def before(name: str, module: Any, args: Any, kwargs: Any) -> None:
            arrive(name, "input", [*args, *kwargs.values()])

        def after(name: str, module: Any, args: Any, output: Any) -> None:
            arrive(name, "output", output)

        def ask_for_states(module: Any, args: Any, kwargs: Any) -> Any:
            return args, kwargs | {"output_hidden_states": True, "return_dict": True}

        with ExitStack() as hooks:
            for name in bodies:
                register = self.modules[name].register_forward_pre_hook
                hooks.enter_context(register(ask_for_states, with_kwargs=True))
            for name, side in points:
                module = self.modules[name]
                if side == "input":
                    register = module.register_forward_pre_hook
                    hooks.enter_context(
                        register(partial(before, name), with_kwargs=True)
                    )
                else:
                    hooks.enter_context(
                        module.register_forward_hook(partial(after, name))
                    )
            return hooks.pop_all()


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


def unpack(value: Any) -> tuple[Any, Any]:
    """Return a tensor as it is, or a packed sequence padded and with its own mask."""
    import torch

    if value is None or is_tensor(value):
        return value, None
    padded, lengths = torch.nn.utils.rnn.pad_packed_sequence(value, batch_first=True)
    return padded, (torch.arange(padded.shape[1]) < lengths[:, None]).to(padded.device)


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
