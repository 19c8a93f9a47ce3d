"""A folder of layers: one ``.npy`` file for each, and an index that lists them.

A layer whose name is a tuple has it as text in ``name`` and as a list in ``parts``. The
file of a layer of sequences holds the tokens of all inputs in a row. The earliest
indexes have no ``dtype``.

The index is swapped in last, and only then are the earlier run's files removed. Windows
keeps a file while it is mapped, so any that the index does not list can be deleted.
"""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from .._core._types import Array
from .._inputs._layers import layer_name

INDEX = "layers.json"
DAMAGED_INDEX = "damaged-index.txt"  # the end of the name under which one is set aside
FORMAT = "skrep-layers"
VERSION = 1
# Layers of sequences need the lengths in their index, which a reader must not ignore.
VERSION_WITH_LENGTHS = 2


class ForeignIndexError(ValueError):
    """An index is whole, but is not one that this release may replace."""


def as_sequences(
    layers: dict[Any, Any], lengths: Sequence[int] | None
) -> dict[Any, Any]:
    """Cut each layer's rows into views of these lengths, if there are any."""
    if lengths is None:
        return layers
    bounds = list(pairwise(accumulate(lengths, initial=0)))
    return {
        name: [layer[start:stop] for start, stop in bounds]
        for name, layer in layers.items()
    }


def write_index(
    path: Path, layers: Mapping[Any, Any], lengths: Sequence[int] | None
) -> None:
    entries = [
        {
            "name": layer_name(name),
            **({"parts": name} if isinstance(name, tuple) else {}),
            "file": Path(layer.filename).name,
            "shape": layer.shape,
            "dtype": layer.dtype.str,
        }
        for name, layer in layers.items()
    ]
    index = {"format": FORMAT, "version": VERSION, "layers": entries}
    if lengths is not None:
        index |= {"version": VERSION_WITH_LENGTHS, "lengths": lengths}
    with path.open("w", encoding="utf-8") as file:
        json.dump(index, file, indent=1, default=_as_json)
        file.flush()
        os.fsync(file.fileno())


def _as_json(part: Any) -> Any:
    return part.item() if isinstance(part, np.generic) else str(part)


def _as_name(stored: Any) -> Any:
    return tuple(map(_as_name, stored)) if isinstance(stored, list) else stored


def files_to_replace(folder: Path) -> list[Path] | None:
    """Return the files that the folder's index lists, or None if it is damaged."""
    try:
        return [folder / entry["file"] for entry in _read_index(folder)[0]]
    except FileNotFoundError:
        return []
    except ForeignIndexError:
        raise
    except ValueError:
        return None


def listed(folder: Path) -> set[Path]:
    """Return the files that the folder's index lists, if it has one that is whole."""
    try:
        return set(files_to_replace(folder) or ())
    except (OSError, ValueError):
        return set()


def _read_index(folder: Path) -> tuple[list[dict[str, Any]], list[int] | None]:
    """Return the entry of each layer, and the lengths of their sequences, if any."""
    path = folder / INDEX
    unreadable = f"{path} is not an index that skrep can read"
    try:
        index = json.loads(path.read_bytes())
        if index["format"] != FORMAT:
            raise ForeignIndexError(f"{unreadable}: its format is {index['format']!r}.")
        if index["version"] not in (VERSION, VERSION_WITH_LENGTHS):
            raise ForeignIndexError(
                f"{unreadable}: its version is {index['version']!r}; upgrade skrep."
            )
        entries = [
            {key: entry[key] for key in ("name", "file", "shape")} | entry
            for entry in index["layers"]
        ]
        for file in (entry["file"] for entry in entries):
            if Path(file).name != file or not file.endswith(".npy"):
                raise ForeignIndexError(
                    f"{unreadable}: {file!r} is not a .npy file of this folder."
                )
        if not entries or len({entry["name"] for entry in entries}) < len(entries):
            raise ValueError("it must list at least one layer, and no name twice")
        lengths = None if index["version"] == VERSION else index["lengths"]
        if lengths is not None and {e["shape"][0] for e in entries} != {sum(lengths)}:
            raise ValueError("its lengths do not add up to the layers' rows")
    except ForeignIndexError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{unreadable}: {error}.") from error
    return entries, lengths


def _open_layer(path: Path, entry: Mapping[str, Any]) -> Array:
    layer = np.load(path, mmap_mode="r")
    if list(layer.shape) != entry["shape"]:
        raise ValueError(f"its shape is {layer.shape}, not {entry['shape']}")
    # An index from an earlier release has no dtype, but the file's size still tells.
    is_whole = layer.offset + layer.nbytes == path.stat().st_size
    if layer.dtype.str != entry.get("dtype", layer.dtype.str) or not is_whole:
        raise ValueError(f"it does not hold the {layer.dtype} that its header says")
    return layer


def load_layers(folder: Any) -> dict[Any, Any]:
    """Open the layers that ``out=folder`` stored, without reading them into memory.

    Parameters
    ----------
    folder : str or path-like
        The folder.

    Returns
    -------
    dict of name to memmap of shape (n_samples, ...)
        The layers, read-only and in their first order. A layer of sequences is a list
        of such arrays.

    See Also
    --------
    extract_layers : Writes such a folder, given ``out``.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> import numpy as np
    >>> from skrep import RandomReLUFeatures, extract_layers, load_layers
    >>> X = np.eye(5)
    >>> with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    ...     _ = extract_layers(RandomReLUFeatures(8).fit(X), X, out=folder)
    ...     load_layers(folder)["hidden_1"].shape
    (5, 8)
    """
    folder = Path(folder)
    if not (folder / INDEX).exists():
        raise FileNotFoundError(
            f"{folder} has no {INDEX}: no extraction has finished there."
        )
    layers = {}
    entries, lengths = _read_index(folder)
    for entry in entries:
        path = folder / entry["file"]
        try:
            name = _as_name(entry.get("parts", entry["name"]))
            layers[name] = _open_layer(path, entry)
        except (
            EOFError,
            OSError,
            SyntaxError,
            TokenError,
            TypeError,
            ValueError,
        ) as error:
            raise ValueError(
                f"Layer {entry['name']!r} in {path} is damaged: {error}"
            ) from error
    return as_sequences(layers, lengths)
