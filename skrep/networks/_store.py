"""Collect layers batch by batch, in memory, on a device or in a folder."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .._config import open_device
from .._core._device import device_of, is_tensor, namespace
from .._core._memory import check_memory
from .._inputs._arrays import unwrap
from .._inputs._torch import is_device
from ._draft import Job, Output, drafting
from ._folder import as_sequences, files_to_replace
from .running._shortcuts import attempts


def collect(
    jobs: Callable[[], Iterable[Job]],
    n_rows: int | None,
    out: Any,
    dtype: Any,
    *,
    identify: Callable[[], str] | None = None,
    are_sequences: bool = False,
) -> tuple[dict[Any, Any], list[int]]:
    """Run all batches, and return their layers and the lengths of their inputs.

    `out` is None, a torch device or a folder. A run to a folder can be resumed if
    `identify` gives the fingerprint of its call. `n_rows` is None if it is not known.
    If a shortcut fails on the way, the batches start over.
    """
    device = open_device(str(out)) if is_device(out) else None
    check = partial(_checked, _check_dtype(dtype, device), device, {})
    for attempt in attempts():
        with attempt:
            checked = (job._replace(run=partial(check, job.run)) for job in jobs())
            if out is not None and device is None:
                found = _write(checked, n_rows, Path(out), identify, are_sequences)
            else:
                found = _keep(checked, n_rows, are_sequences)
    return found


def _keep(
    jobs: Iterator[Job], n_rows: int | None, are_sequences: bool
) -> tuple[dict[Any, Any], list[int]]:
    lengths: list[int] = []

    def outputs() -> Iterator[Output]:
        for job in jobs:
            output = job.run()
            lengths.extend(output.lengths)
            yield output

    layers = _gather(outputs()) if n_rows is None else _fill(outputs(), n_rows)
    return as_sequences(layers, lengths if are_sequences else None), lengths


def _write(
    jobs: Iterator[Job],
    n_rows: int | None,
    folder: Path,
    identify: Callable[[], str] | None,
    are_sequences: bool,
) -> tuple[dict[Any, Any], list[int]]:
    folder.mkdir(parents=True, exist_ok=True)
    files_to_replace(folder)  # refuses a foreign index before the work, not after
    job = next(jobs)
    first = job.run()
    with drafting(folder, first, identify() if identify else None) as draft:
        draft.check_room(n_rows or 0)
        draft.add(job._replace(run=lambda: first))
        for job in jobs:
            draft.add(job)
        return draft.publish(are_sequences), draft.lengths


def _check_dtype(dtype: Any, device: Any) -> Any:
    """Return the float type to store: torch's on a device, and otherwise NumPy's."""
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    if name != "bfloat16":
        parsed = np.dtype(name if str(dtype).startswith("torch.") else dtype)
        if parsed.kind != "f":
            raise ValueError(f"dtype must be None or a float type, got {dtype!r}.")
        name = parsed.name
    elif device is None:
        raise ValueError(
            "NumPy has no bfloat16. Use dtype='float16' or 'float32', or keep tensors "
            "with out=torch.device(...)."
        )
    return np.dtype(name) if device is None else getattr(sys.modules["torch"], name)


def _checked(
    dtype: Any, device: Any, shapes: dict[Any, Any], run: Callable[[], Output]
) -> Output:
    """Return a batch's layers in their final type and place, if they are finite.

    Their rows must have the `shapes` of those before them.
    """
    output = run()
    cast = {}
    for name, part in output.layers.items():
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
    return output._replace(layers=cast)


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


def _check_room(size: float, output: Output, n_rows: int) -> None:
    check_memory(
        size,
        f"Keeping {len(output.layers)} layers of {n_rows:,} rows",
        "Pool them, choose fewer layers, stream them to disk with out=",
        device=device_of(*output.layers.values()),
    )


def _fill(outputs: Iterable[Output], n_rows: int) -> dict[Any, Any]:
    layers: dict[Any, Any] = {}
    stop = 0
    for output in outputs:
        layers = layers or _allocate(output, n_rows)
        for name, layer in layers.items():
            part = output.layers[name]
            rows = slice(stop, stop + len(part))
            layer[rows if output.rows is None else output.rows] = part
        stop += len(part)
    return layers


def _allocate(first: Output, n_rows: int) -> dict[Any, Any]:
    size = float(n_rows) * sum(part[0].nbytes for part in first.layers.values())
    _check_room(size, first, n_rows)
    return {
        name: namespace(part).empty(
            (n_rows, *part.shape[1:]), dtype=part.dtype, device=part.device
        )
        for name, part in first.layers.items()
    }


def _gather(outputs: Iterable[Output]) -> dict[Any, Any]:
    """Join batches whose number of rows is not known in advance."""
    by_layer = defaultdict(list)
    size = 0
    n_rows = 0
    for output in outputs:
        for name, part in output.layers.items():
            by_layer[name].append(part)
            size += part.nbytes
        n_rows += len(part)
        _check_room(size, output, n_rows)
    joined = {}
    for name in list(by_layer):
        parts = by_layer.pop(name)  # so that only one layer is held twice
        joined[name] = namespace(parts[0]).concat(parts)
    return joined
