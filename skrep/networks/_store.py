"""Collect layers batch by batch, in memory or in a folder, and open such folders.

A folder holds one ``.npy`` file for each layer, and an index. Every run writes files
under new names and swaps the index in last, so the folder is never half of one run and
half of another.
"""

import json
import os
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from .._math._memory import check_memory
from .._math._types import Array

INDEX = "layers.json"
FORMAT, VERSION = "skrep-layers", 1

# Some rows of the result, and each layer's values for them. The rows are None where
# parts simply follow each other.
Part = tuple[Any, Mapping[str, Array]]


class ForeignIndexError(ValueError):
    """An index is whole, but is not one that this release may replace."""


def collect(
    parts: Iterable[Part], n_rows: int | None, out: Any, dtype: Any
) -> dict[str, Array]:
    """Return the layers that `parts` fill, as arrays or as files under `out`."""
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise ValueError(f"dtype must be None or a float type, got {dtype!r}.")
    checked = _checked(parts, dtype)
    if out is None:
        return _gather(checked) if n_rows is None else _fill(checked, n_rows, None)
    folder = Path(out)
    folder.mkdir(parents=True, exist_ok=True)
    _files_to_replace(folder)  # refuses a foreign index before the work, not after
    stem = folder / f"layer-{secrets.token_hex(4)}"
    draft = stem.with_suffix(".json")
    try:
        if n_rows is None:
            names = _append_to_files(checked, stem)
        else:
            names = list(_fill(checked, n_rows, stem))
        # These are opened before the index is swapped, so they are this run's own
        # layers whatever another process does to the folder.
        layers = {
            name: np.load(_path(stem, i), mmap_mode="r") for i, name in enumerate(names)
        }
        _write_index(draft, layers)
        old_files = _files_to_replace(folder)
        if old_files is None:
            with suppress(OSError):
                (folder / INDEX).replace(folder / f"{stem.name}-damaged-index.txt")
        draft.replace(folder / INDEX)
    except BaseException:
        _delete(folder.glob(f"{stem.name}*.npy"), [draft])
        raise
    _delete(old_files or [])
    return layers


def _path(stem: Path, number: int) -> str:
    return f"{stem}-{number:03}.npy"


def _delete(*all_paths: Iterable[Path]) -> None:
    """Delete what can be. Windows refuses while a file is still mapped."""
    for path in chain(*all_paths):
        with suppress(OSError):
            path.unlink()


def _checked(parts: Iterable[Part], dtype: Any) -> Iterator[Part]:
    """Yield parts in their final type, if they are finite and alike in shape."""
    shapes: dict[str, tuple[int, ...]] = {}
    for rows, values in parts:
        cast = {}
        for name, part in values.items():
            if part.shape[1:] != shapes.setdefault(name, part.shape[1:]):
                raise ValueError(
                    f"Layer {name!r} has rows of shape {shapes[name]} in one batch and "
                    f"{part.shape[1:]} in another. Pool them, as with pooling='mean'."
                )
            if not np.isfinite(part).all():
                raise ValueError(
                    f"Layer {name!r} has NaN or infinity. If the model is in half "
                    "precision it has overflowed; run it in float32 or bfloat16."
                )
            try:
                with np.errstate(over="raise"):
                    cast[name] = part.astype(dtype or part.dtype, copy=False)
            except FloatingPointError:
                raise ValueError(
                    f"Layer {name!r} has values too large for {np.dtype(dtype)}."
                ) from None
        yield rows, cast


def _check_room(size: float, n_layers: int, n_rows: int) -> None:
    way_out = "Pool them, choose fewer layers, stream them to disk with out="
    check_memory(size, f"Keeping {n_layers} layers of {n_rows:,} rows", way_out)


def _fill(parts: Iterable[Part], n_rows: int, stem: Path | None) -> dict[str, Any]:
    layers: dict[str, Any] = {}
    for rows, values in parts:
        layers = layers or _allocate(values, n_rows, stem)
        for name, layer in layers.items():
            layer[rows] = values[name]
    if stem is not None:
        for layer in layers.values():
            layer.flush()
    return layers


def _allocate(
    values: Mapping[str, Array], n_rows: int, stem: Path | None
) -> dict[str, Array]:
    size = float(n_rows) * sum(part[0].nbytes for part in values.values())
    shapes = {name: (n_rows, *part.shape[1:]) for name, part in values.items()}
    if stem is None:
        _check_room(size, len(values), n_rows)
        return {
            name: np.empty(shapes[name], part.dtype) for name, part in values.items()
        }
    # A full disk under a memory map would kill the process instead of raising.
    if size > (free := shutil.disk_usage(stem.parent).free):
        raise OSError(
            f"The layers need {size / 2**30:,.2f} GiB, and {stem.parent} has "
            f"{free / 2**30:,.2f} free. Pool them, or choose fewer layers."
        )
    return {
        name: np.lib.format.open_memmap(_path(stem, i), "w+", part.dtype, shapes[name])
        for i, (name, part) in enumerate(values.items())
    }


def _gather(parts: Iterable[Part]) -> dict[str, Array]:
    """Join parts whose number of rows is not known in advance."""
    by_layer = defaultdict(list)
    size = 0
    n_rows = 0
    for _, values in parts:
        for name, part in values.items():
            by_layer[name].append(part)
            size += part.nbytes
        n_rows += len(part)
        _check_room(size, len(values), n_rows)
    return {name: np.concatenate(by_layer.pop(name)) for name in list(by_layer)}


def _append_to_files(parts: Iterable[Part], stem: Path) -> list[str]:
    """Write parts whose number of rows is not known in advance; return the names."""
    n_rows = 0
    names: list[str] = []
    for _, values in parts:
        names = list(values)
        mode = "r+b" if n_rows else "wb"
        n_rows += len(values[names[0]])
        for i, part in enumerate(values.values()):
            # NumPy leaves room in a header for its first axis to grow.
            header = {
                "descr": part.dtype.str,
                "fortran_order": False,
                "shape": (n_rows, *part.shape[1:]),
            }
            with open(_path(stem, i), mode) as file:
                np.lib.format.write_array_header_1_0(file, header)
                file.seek(0, os.SEEK_END)
                file.write(part.tobytes())
    return names


def _write_index(path: Path, layers: Mapping[str, Any]) -> None:
    entries = [
        {
            "name": name,
            "file": Path(layer.filename).name,
            "shape": layer.shape,
            "dtype": layer.dtype.str,
        }
        for name, layer in layers.items()
    ]
    with path.open("w", encoding="utf-8") as file:
        json.dump(
            {"format": FORMAT, "version": VERSION, "layers": entries}, file, indent=1
        )
        file.flush()
        os.fsync(file.fileno())


def _files_to_replace(folder: Path) -> list[Path] | None:
    """Return the files that the folder's index lists, or None if it is damaged."""
    try:
        return [folder / entry["file"] for entry in _read_index(folder)]
    except FileNotFoundError:
        return []
    except ForeignIndexError:
        raise
    except ValueError:
        return None


def _read_index(folder: Path) -> list[dict[str, Any]]:
    path = folder / INDEX
    unreadable = f"{path} is not an index that skrep can read"
    try:
        index = json.loads(path.read_bytes())
        if index["format"] != FORMAT:
            raise ForeignIndexError(f"{unreadable}: its format is {index['format']!r}.")
        if index["version"] != VERSION:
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
    except ForeignIndexError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{unreadable}: {error}.") from error
    return entries


def _open_layer(path: Path, entry: Mapping[str, Any]) -> Array:
    layer = np.load(path, mmap_mode="r")
    if list(layer.shape) != entry["shape"]:
        raise ValueError(f"its shape is {layer.shape}, not {entry['shape']}")
    # An index from an earlier release has no dtype, but the file's size still tells.
    is_whole = layer.offset + layer.nbytes == path.stat().st_size
    if layer.dtype.str != entry.get("dtype", layer.dtype.str) or not is_whole:
        raise ValueError(f"it does not hold the {layer.dtype} that its header says")
    return layer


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
        path = folder / entry["file"]
        try:
            layers[entry["name"]] = _open_layer(path, entry)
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
    return layers
