"""Catch the layers of a torch module in one forward pass."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from .._inputs._torch import is_hugging_face
from .._math._types import Array
from ._feed import Call, Feed, is_sequence_first
from ._names import as_patterns, select_layers
from ._pooling import Pooling, is_packed, main_tensor, unpack


def hidden_states(model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return a Hugging Face model's hidden states; of a seq2seq, the encoder's."""
    body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    output = body(*args, **kwargs | {"output_hidden_states": True, "return_dict": True})
    if not (states := output.get("hidden_states")):
        raise ValueError(
            "This model returns no hidden states; name its modules in layers."
        )
    return {f"hidden_{i}": state for i, state in enumerate(states)}


def _blocks(module: Any, prefix: str = "") -> Iterator[str]:
    """Yield the top-level modules, opening those that hold a list of blocks."""
    from torch import nn

    lists = nn.ModuleList | nn.ModuleDict
    for name, child in module.named_children():
        opens = any(isinstance(part, lists) for part in child.modules())
        opens |= isinstance(child, nn.Sequential) and not isinstance(
            module, nn.Sequential
        )
        opens |= len(list(module.children())) == 1 and any(
            True for _ in child.children()
        )
        if opens and not isinstance(module, lists):
            yield from _blocks(child, f"{prefix}{name}.")
        elif not isinstance(child, nn.Dropout | nn.Flatten | nn.Identity):
            yield prefix + name


class Catcher:
    """The chosen layers of one model, pooled."""

    def __init__(self, model: Any, layers: Any, pooling: Any) -> None:
        self.model, self.pool = model, Pooling(pooling, model)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.flipped = [
            name for name, m in self.modules.items() if is_sequence_first(m)
        ]
        self.layers = None if layers is None else as_patterns(layers)
        self.has_states = is_hugging_face(model) and all(
            map(self._is_state, self.layers or [])
        )
        self.names: list[str] | None = None
        if (
            is_hugging_face(model)
            and not self.has_states
            and any(map(self._is_state, self.layers or []))
        ):
            raise ValueError(
                "layers mixes hidden states with modules; ask for each in turn."
            )

    def _is_state(self, name: str) -> bool:
        return name.startswith("hidden_") and name not in self.modules

    def settle(self, feed: Feed, call: Call) -> None:
        """Find the layers on fewer rows, if the first batch's shape could mislead."""
        if call.is_square and not self.has_states:
            self(feed.sample(1 if call.n_rows == 2 else 2))

    def __call__(self, call: Call) -> dict[str, Array]:
        """Run one batch. The first also settles which layers there are."""
        layers = self.layers if self.names is None else self.names
        if self.has_states:
            states = hidden_states(self.model, *call.args, **call.kwargs)
            self.names = select_layers(layers, list(states))
            return {
                name: self.pool(states[name], call.mask, name) for name in self.names
            }
        if layers is None:
            caught, _ = self._run(call, list(_blocks(self.model)) or [""])
            if not caught:
                raise ValueError(
                    "Found no layer with one row for each input; name some in layers."
                )
            self.names = list(caught)
            return caught
        names = self.names or select_layers(layers, list(self.modules))
        caught, problems = self._run(call, names)
        for name, problem in problems.items():
            raise ValueError(f"Layer {name!r} {problem}.")
        self.names = names
        return {name: caught[name] for name in names}

    def _run(
        self, call: Call, names: list[str]
    ) -> tuple[dict[str, Array], dict[str, str]]:
        """Return the layers in the order of their calls, and the others' problems."""
        caught: dict[str, Array] = {}
        calls: Counter[str] = Counter()

        def hook(name: str, module: Any, args: Any, output: Any) -> None:
            calls[name] += 1
            if (tensor := main_tensor(output)) is None or calls[name] > 1:
                return
            mask = call.mask
            if is_packed(tensor):
                tensor, mask = unpack(tensor)
            elif tensor.is_nested:  # how TransformerEncoder skips padding
                tensor = tensor.to_padded_tensor(0, (*mask.shape, tensor.size(-1)))
            elif tensor.ndim == 3 and any(
                f"{name}.".startswith(f"{p}.") or not p for p in self.flipped
            ):
                tensor = tensor.transpose(0, 1)
            if tensor.shape[:1] == (call.n_rows,):
                caught[name] = self.pool(tensor, mask, name)

        with ExitStack() as hooks:
            for name in names:
                hooks.enter_context(
                    self.modules[name].register_forward_hook(partial(hook, name))
                )
            self.model(*call.args, **call.kwargs)
        problems = {}
        for name in names:
            if calls[name] != 1:
                problems[name] = (
                    f"is called {calls[name]} times in a forward pass, so it has no "
                    "single output; choose a module around it or inside it"
                )
            elif name not in caught:
                problems[name] = "does not return a tensor with one row for each input"
        return {k: v for k, v in caught.items() if k not in problems}, problems
