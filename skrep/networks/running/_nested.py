"""Find and replace the tensors in what a module takes or returns."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from typing import Any

from ..._core._device import is_tensor


def _is_leaf(value: Any) -> bool:
    from torch.nn.utils.rnn import PackedSequence

    return is_tensor(value) or isinstance(value, PackedSequence)


def _items(value: Any) -> dict[str, Any]:
    """Return what a tuple, list or dict holds, by its index or key as text."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, list | tuple) and not _is_leaf(value):
        return {str(index): item for index, item in enumerate(value)}
    return {}


def main_tensor(value: Any) -> Any:
    """Return a tensor or packed sequence, else the first one inside, else None."""
    if is_tensor(value) or _is_leaf(value):
        return value
    inside = map(main_tensor, _items(value).values())
    return next((tensor for tensor in inside if tensor is not None), None)


def paths_in(value: Any) -> list[tuple[str, ...]]:
    """Return the indices and keys that lead to each tensor or packed sequence."""
    if _is_leaf(value):
        return [()]
    items = _items(value).items()
    return [(key, *path) for key, item in items for path in paths_in(item)]


def _own_key(value: Any, key: str) -> str | None:
    """Return a key as `_items` has it. An index or a field's name serves too."""
    keys = list(_items(value))
    if key in keys:
        return key
    if key in getattr(value, "_fields", ()) and keys:
        return keys[value._fields.index(key)]
    if key.removeprefix("-").isdecimal() and -len(keys) <= int(key) < len(keys):
        return keys[int(key)]
    return None


def item_at(value: Any, path: Sequence[str]) -> Any:
    """Return what some indices and keys lead to, or None if there is nothing."""
    for key in path:
        own_key = _own_key(value, key)
        value = None if own_key is None else _items(value)[own_key]
    return value


def with_item(value: Any, path: Sequence[str], new: Any) -> Any:
    """Return a copy of nested tuples, lists and dicts with one item replaced."""
    if not path:
        return new
    items = _items(value)
    key = str(_own_key(value, path[0]))
    items[key] = with_item(items[key], path[1:], new)
    return _rebuilt(value, list(items.values()))


def _rebuilt(container: Any, items: Sequence[Any]) -> Any:
    if isinstance(container, Mapping):
        changed: Any = copy(container)
        for key, item in zip(container.keys(), items, strict=True):
            changed[key] = item
        return changed
    is_named = hasattr(container, "_fields")
    return type(container)(*items) if is_named else type(container)(items)


def map_tensors(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """Return a copy of nested tuples, lists and dicts with each tensor changed.

    `change` also gets the tensor's name, which is the nearest key above it.
    """
    if is_tensor(value):
        return change(key, value)
    if isinstance(value, MutableMapping):
        items = [map_tensors(item, change, str(name)) for name, item in value.items()]
        return _rebuilt(value, items)
    if isinstance(value, list | tuple):
        return _rebuilt(value, [map_tensors(item, change, key) for item in value])
    return value


def cloned(value: Any) -> Any:
    """Return a copy that later in-place operations cannot reach."""
    return map_tensors(value, lambda key, tensor: tensor.clone())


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
