"""Give names to the layers that a user passes."""

from collections.abc import Callable, Iterator, Mapping, Set, ValuesView
from typing import Any

import numpy as np

from ._arrays import unwrap


class Layers(Mapping[str, Any]):
    """A user's layers under text names. A lazy one is loaded only when asked for."""

    def __init__(self, load: Callable[[Any], Any], keys: Mapping[str, Any]) -> None:
        self._load = load
        self._keys = keys

    def __getitem__(self, name: str) -> Any:
        return self._load(self._keys[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def has_named_layers(data: Any) -> bool:
    """Tell a mapping, or a file or group that acts as one, from arrays and lists."""
    return hasattr(data, "keys") and not hasattr(data, "shape")


def name_layers(layers: Any, name: str = "layers") -> Layers:
    """Name the layers of a mapping, a list or a single array."""
    if isinstance(layers, ValuesView):
        layers = dict(enumerate(layers))
    if isinstance(layers, Iterator | Set):
        raise TypeError(
            f"{name} must be a mapping from names to arrays, a list of arrays or one "
            f"array, got {type(layers).__name__}. Put it in a dict or a list."
        )
    if not has_named_layers(layers):
        layers = dict(enumerate(layers if is_layer_list(layers) else [layers]))
    own_keys = list(layers.keys())
    keys = {str(key): key for key in own_keys}
    if not keys:
        raise ValueError(f"{name} is empty; expected at least one layer.")
    if len(keys) < len(own_keys):
        raise ValueError(f"{name} has two keys that read the same as text.")
    # An open safetensors file has keys, but cannot be indexed.
    return Layers(getattr(layers, "get_tensor", None) or layers.__getitem__, keys)


def is_layer_list(data: Any) -> bool:
    """Tell a sequence of layers from one layer, which may be a list of rows."""
    if isinstance(data, list | tuple):
        return not data or np.ndim(unwrap(data[0])) > 1
    return False
