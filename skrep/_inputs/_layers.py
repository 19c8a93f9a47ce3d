"""Give names to the layers that a user passes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ._arrays import unwrap


class Layers(Mapping[str, Any]):
    """A user's layers under text names. A lazy one is loaded only when asked for."""

    def __init__(self, source: Any, keys: Mapping[str, Any]) -> None:
        self._source, self._keys = source, keys

    def __getitem__(self, name: str) -> Any:
        return self._source[self._keys[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def name_layers(layers: Any, name: str = "layers") -> Layers:
    """Name the layers of a mapping, a list or a single array."""
    if not isinstance(layers, Mapping):
        if not is_layer_list(layers):
            layers = [layers]
        layers = dict(enumerate(layers))
    keys = {str(key): key for key in layers}
    if not keys:
        raise ValueError(f"{name} is empty; expected at least one layer.")
    if len(keys) < len(layers):
        raise ValueError(f"{name} has two keys that read the same as text.")
    return Layers(layers, keys)


def is_layer_list(data: Any) -> bool:
    """Tell a sequence of layers from one layer, which may be a list of rows."""
    if isinstance(data, list | tuple):
        return not data or np.ndim(unwrap(data[0])) > 1
    return False
