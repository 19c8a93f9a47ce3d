"""Give names to the layers that a user passes."""

from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
    ValuesView,
)
from functools import cached_property
from typing import Any

import numpy as np

from .._core._sequences import Sequences
from ._arrays import unwrap


class Layers(Mapping[str, Any]):
    """A user's layers under text names. A lazy one is loaded only when asked for."""

    def __init__(self, load: Callable[[Any], Any], keys: Mapping[str, Any]) -> None:
        self._load = load
        self._keys = keys
        self._are_pairs = all(
            isinstance(key, tuple) and len(key) == 2 for key in keys.values()
        )

    def __getitem__(self, name: str) -> Any:
        return self._load(self._keys[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def converted(self, convert: Callable[[Any, str], Any]) -> "Layers":
        """Return the layers that ``convert(layer, name)`` makes of these."""
        return Layers(lambda key: convert(self._load(key), layer_name(key)), self._keys)

    def columns_for(self, name: str) -> dict[str, Any]:
        """Return the cells that name a layer in a table, with the parts of a pair."""
        if not self._are_pairs:
            return {"layer": name}
        row, column = self._keys[name]
        return {"layer": name, "row": row, "column": column}

    @cached_property
    def by_model(self) -> dict[str, list[str]]:
        """The names of each model's layers. A single model has an empty name."""
        return {"": list(self)}


class Models(Layers):
    """The layers of several models. Each is named by the pair (model, layer)."""

    def __init__(self, models: Mapping[str, Layers]) -> None:
        self.models = models
        pairs = [(model, layer) for model in models for layer in models[model]]
        super().__init__(self._layer_of, {layer_name(pair): pair for pair in pairs})

    def _layer_of(self, pair: tuple[str, str]) -> Any:
        return self.models[pair[0]][pair[1]]

    def columns_for(self, name: str) -> dict[str, Any]:
        """Return the cells that name a layer in a table, with its model."""
        return dict(zip(("model", "layer"), self._keys[name], strict=True))

    @cached_property
    def by_model(self) -> dict[str, list[str]]:
        """The names of each model's layers."""
        return {
            model: [layer_name((model, layer)) for layer in layers]
            for model, layers in self.models.items()
        }


def has_several_models(layers: Any) -> bool:
    """Tell whether layers are nested by model. Only a dict is looked into."""
    return isinstance(layers, dict) and any(map(has_named_layers, layers.values()))


def layer_name(key: Any) -> str:
    """Return a user's key as text, in which NumPy's numbers look like Python's."""
    if isinstance(key, tuple):
        key = tuple(
            part.item() if isinstance(part, np.generic) else part for part in key
        )
    return str(key)


def has_named_layers(data: Any) -> bool:
    """Tell a mapping, or a file or group that acts as one, from arrays and lists."""
    return hasattr(data, "keys") and not hasattr(data, "shape")


def name_layers(layers: Any, name: str = "layers") -> Layers:
    """Name the layers of a mapping, a list or a single array."""
    if isinstance(layers, Layers):
        return layers
    if isinstance(layers, ValuesView):
        layers = dict(enumerate(layers))
    if isinstance(layers, Iterator | Set):
        raise TypeError(
            f"{name} must be a mapping from names to arrays, a list of arrays or one "
            f"array, got {type(layers).__name__}. Put it in a dict or a list."
        )
    if has_several_models(layers):
        raise TypeError(
            f"{name} holds mappings, where arrays were expected. Only probe_layers "
            "takes several models, and their twins are then nested alike."
        )
    if not has_named_layers(layers):
        layers = dict(enumerate(layers if is_layer_list(layers) else [layers]))
    given_keys = list(layers.keys())
    keys = {layer_name(key): key for key in given_keys}
    if not keys:
        raise ValueError(f"{name} is empty; expected at least one layer.")
    if len(keys) < len(given_keys):
        raise ValueError(f"{name} has two keys that read the same as text.")
    # An open safetensors file has keys, but cannot be indexed.
    return Layers(getattr(layers, "get_tensor", None) or layers.__getitem__, keys)


def is_layer_list(data: Any) -> bool:
    """Tell a sequence of layers from one layer, which may be a list of rows."""
    if isinstance(data, list | tuple):
        if data and (isinstance(data[0], Sequences) or _lists_matrices(data[0])):
            return True
        if data and hasattr(data[0], "ndim"):
            return data[0].ndim > 1
        return not data or np.ndim(unwrap(data[0])) > 1
    return False


def _lists_matrices(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and getattr(data[0], "ndim", 0) == 2


def read_twins(random_layers: Any, *all_names: Sequence[str]) -> Iterator[Layers]:
    """Yield each twin's layers under the network's names, one twin at a time.

    With the names of several networks, the twins belong to them in turn.
    """
    names = all_names[0]
    if isinstance(random_layers, ValuesView):
        random_layers = list(random_layers)
    if has_named_layers(random_layers) or hasattr(random_layers, "shape"):
        random_layers = [random_layers]
    elif not isinstance(random_layers, Iterable):
        raise TypeError(
            "random_layers must hold layers, as extract_layers returns them, got "
            f"{type(random_layers).__name__}."
        )
    elif isinstance(random_layers, list | tuple) and random_layers:
        first = random_layers[0]
        bare = not has_named_layers(first) and not is_layer_list(first)
        # Bare arrays are one twin's layers, or several twins of a single layer.
        if bare and (len(names) > 1 or not is_layer_list(random_layers)):
            random_layers = [random_layers]

    count = 0
    for count, twin in enumerate(random_layers, 1):
        names = all_names[(count - 1) % len(all_names)]
        if callable(twin) or hasattr(twin, "fit"):
            raise TypeError(
                "random_layers must hold layers: call extract_layers on each twin."
            )
        layers = name_layers(twin, "random_layers")
        twin_names = list(layers)
        in_order = not has_named_layers(twin) and len(twin_names) == len(names)
        if not in_order and (
            missing := [name for name in names if name not in twin_names]
        ):
            raise ValueError(
                f"Twin {count} of random_layers lacks the layers {missing}; it has "
                f"{twin_names}."
            )
        keys = dict(zip(names, twin_names if in_order else names, strict=True))
        yield Layers(layers.__getitem__, keys)
    if not count:
        raise ValueError("random_layers is empty; expected at least one twin.")
