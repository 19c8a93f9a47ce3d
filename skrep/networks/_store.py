"""Collect layers batch by batch, in memory, on a device or in a folder.

Every run writes files under new names and swaps the index in last, so a folder is never
half of one run and half of another.
"""

import os
import secrets
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from .._config import open_device
from .._core._device import namespace
from .._core._memory import check_memory
from .._core._types import Array
from .._inputs._arrays import is_tensor, unwrap
from .._inputs._torch import is_device
from ._folder import INDEX, files_to_replace, write_index

# Some rows of the result, and each layer's array or tensor for them. The rows are None
# where parts simply follow each other.
Part = tuple[Any, Mapping[str, Any]]


def collect(
    parts: Iterable[Part], n_rows: int | None, out: Any, dtype: Any
) -> dict[str, Array]:
    """Return the layers that `parts` fill, as arrays, or where `out` says.

    `out` is a torch device, which gives tensors, or a folder.
    """
    device = open_device(str(out)) if is_device(out) else None
    checked = _checked(parts, _check_dtype(dtype, device), device)
    if out is None or device is not None:
        return _gather(checked) if n_rows is None else _fill(checked, n_rows, None)
    folder = Path(out)
    folder.mkdir(parents=True, exist_ok=True)
    files_to_replace(folder)  # refuses a foreign index before the work, not after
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
        write_index(draft, layers)
        old_files = files_to_replace(folder)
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


def _check_dtype(dtype: Any, device: Any) -> Any:
    """Return the float type to store: torch's on a device, and otherwise NumPy's."""
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    if name != "bfloat16":
        own = np.dtype(name if str(dtype).startswith("torch.") else dtype)
        if own.kind != "f":
            raise ValueError(f"dtype must be None or a float type, got {dtype!r}.")
        name = own.name
    elif device is None:
        raise ValueError(
            "NumPy has no bfloat16. Use dtype='float16' or 'float32', or keep tensors "
            "with out=torch.device(...)."
        )
    return np.dtype(name) if device is None else getattr(sys.modules["torch"], name)


def _checked(parts: Iterable[Part], dtype: Any, device: Any) -> Iterator[Part]:
    """Yield parts in their final type and place, if they are finite and alike."""
    shapes: dict[str, tuple[int, ...]] = {}
    for rows, values in parts:
        cast = {}
        for name, part in values.items():
            part = _moved(part, device)
            shape = tuple(part.shape[1:])
            if shape != shapes.setdefault(name, shape):
                raise ValueError(
                    f"Layer {name!r} has rows of shape {shapes[name]} in one batch and "
                    f"{shape} in another. Pool them, as with pooling='mean'."
                )
            xp = namespace(part)
            with np.errstate(over="ignore"):
                cast[name] = xp.asarray(part, dtype=dtype, device=part.device)
            if xp.isfinite(cast[name]).all():
                continue
            if xp.isfinite(part).all():
                raise ValueError(f"Layer {name!r} has values too large for {dtype}.")
            raise ValueError(
                f"Layer {name!r} has NaN or infinity. If the model is in half "
                "precision it has overflowed; run it in float32 or bfloat16."
            )
        yield rows, cast


def _moved(part: Any, device: Any) -> Any:
    """Return a part as a tensor on a device, or without a device as an array."""
    if device is None:
        return unwrap(part)
    import torch

    return (
        part.detach().to(device)
        if is_tensor(part)
        else torch.tensor(part, device=device)
    )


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
            name: namespace(part).empty(
                shapes[name], dtype=part.dtype, device=part.device
            )
            for name, part in values.items()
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
    joined = {}
    for name in list(by_layer):
        own = by_layer.pop(name)  # so that only one layer is held twice
        joined[name] = namespace(own[0]).concatenate(own)
    return joined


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
