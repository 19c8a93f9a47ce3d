"""Collect layers batch by batch, in memory or in a folder, and open such folders.

A folder holds one ``.npy`` file for each layer, and an index. Every run writes files
under new names and swaps the index in last, so the folder is never half of one run and
half of another.
"""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._math._memory import check_memory
from .._math._types import Array

INDEX = "layers.json"
FORMAT, VERSION = "skrep-layers", 1

# Some rows of the result, and each layer's values for them.
Batch = tuple[Any, Mapping[str, Array]]


def collect(
    batches: Iterable[Batch], n_rows: int, out: Any, dtype: Any
) -> dict[str, Array]:
    """Return the layers that `batches` fill, as arrays or as files under `out`."""
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise ValueError(f"dtype must be None or a float type, got {dtype!r}.")
    if out is None:
        return _fill(batches, n_rows, dtype, None)
    folder = Path(out)
    folder.mkdir(parents=True, exist_ok=True)
    old = _read_index(folder) if (folder / INDEX).exists() else []
    stem = folder / f"layer-{secrets.token_hex(4)}"
    draft = stem.with_suffix(".json")
    try:
        entries = []
        for name, layer in _fill(batches, n_rows, dtype, stem).items():
            layer.flush()
            entries.append(
                {"name": name, "file": Path(layer.filename).name, "shape": layer.shape}
            )
        with draft.open("w", encoding="utf-8") as file:
            json.dump(
                {"format": FORMAT, "version": VERSION, "layers": entries},
                file,
                indent=1,
            )
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        for path in folder.glob(f"{stem.name}*"):
            path.unlink()
        raise
    draft.replace(folder / INDEX)
    for entry in old:
        (folder / entry["file"]).unlink(missing_ok=True)
    return load_layers(folder)


def _fill(
    batches: Iterable[Batch], n_rows: int, dtype: Any, stem: Path | None
) -> dict[str, Any]:
    layers: dict[str, Array] = {}
    for rows, parts in batches:
        layers = layers or _allocate(parts, n_rows, dtype, stem)
        for name, layer in layers.items():
            if (shape := parts[name].shape[1:]) != layer.shape[1:]:
                raise ValueError(
                    f"Layer {name!r} has rows of shape {layer.shape[1:]} in one batch "
                    f"and {shape} in another. Pool them, as with pooling='mean'."
                )
            try:
                with np.errstate(over="raise"):
                    layer[rows] = parts[name]
            except FloatingPointError:
                raise ValueError(
                    f"Layer {name!r} has values too large for {layer.dtype}."
                ) from None
    return layers


def _allocate(
    parts: Mapping[str, Array], n_rows: int, dtype: Any, stem: Path | None
) -> dict[str, Array]:
    kinds = {
        name: ((n_rows, *part.shape[1:]), np.dtype(dtype or part.dtype))
        for name, part in parts.items()
    }
    size = sum(
        np.prod(shape, dtype=float) * own.itemsize for shape, own in kinds.values()
    )
    if stem is None:
        way_out = "Pool them, choose fewer layers, stream them to disk with out="
        check_memory(size, f"Keeping {len(kinds)} layers of {n_rows:,} rows", way_out)
        return {name: np.empty(*kind) for name, kind in kinds.items()}
    # A full disk under a memory map would kill the process instead of raising.
    if size > (free := shutil.disk_usage(stem.parent).free):
        raise OSError(
            f"The layers need {size / 2**30:,.2f} GiB, and {stem.parent} has "
            f"{free / 2**30:,.2f} free. Pool them, or choose fewer layers."
        )
    return {
        name: np.lib.format.open_memmap(f"{stem}-{i:03}.npy", "w+", own, shape)
        for i, (name, (shape, own)) in enumerate(kinds.items())
    }


def _read_index(folder: Path) -> list[dict[str, Any]]:
    path = folder / INDEX
    try:
        index = json.loads(path.read_bytes())
        if index["format"] != FORMAT:
            raise ValueError(f"its format is {index['format']!r}")
        if index["version"] != VERSION:
            raise ValueError(f"its version is {index['version']!r}; upgrade skrep")
        entries = [
            {key: e[key] for key in ("name", "file", "shape")} for e in index["layers"]
        ]
        for file in (entry["file"] for entry in entries):
            if Path(file).name != file or not file.endswith(".npy"):
                raise ValueError(f"{file!r} is not a .npy file of this folder")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not an index that skrep can read: {error}."
        ) from error
    return entries


def load_layers(folder: Any) -> dict[str, Array]:
    """Open the layers that ``out=folder`` stored, without reading them into memory.

    Parameters
    ----------
    folder : str or path-like
        The folder.

    Returns
    -------
    dict of str to memmap of shape (n_samples, ...)
        The layers, read-only and in their first order.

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
    for entry in _read_index(folder):
        try:
            layer = np.load(folder / entry["file"], mmap_mode="r")
            if list(layer.shape) != entry["shape"]:
                raise ValueError(f"its shape is {layer.shape}, not {entry['shape']}")
        except (EOFError, OSError, ValueError) as error:
            raise ValueError(
                f"Layer {entry['name']!r} in {folder} is damaged: {error}"
            ) from error
        layers[entry["name"]] = layer
    return layers
