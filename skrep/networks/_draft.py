"""Write layers to a folder batch by batch, and go on where an earlier run has stopped.

Every run writes files of its own and swaps the index in last, so a folder is never half
of one run and half of another.
"""

import io
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._core._types import Array
from ._folder import (
    DAMAGED_INDEX,
    INDEX,
    as_sequences,
    files_to_replace,
    listed,
    write_index,
)
from ._journal import Journal, checksum_of, delete_unlisted, fingerprint, open_journal
from .running._shortcuts import ShortcutFailed, Shortcuts, StartOver, are_close


class Output(NamedTuple):
    """What one batch gives."""

    layers: Mapping[Any, Any]  # arrays or tensors, by name
    rows: Array | None = None  # in the result; None if they follow the last batch's
    lengths: Sequence[int] = ()  # the rows of each input, if that may have several


class Job(NamedTuple):
    """One batch that is still to be run."""

    run: Callable[[], Output]
    inputs: Any = None  # those that the fingerprint of the whole call does not cover
    longest: int = 0  # the real positions of its longest row, if they are marked


class LayerFile:
    """A ``.npy`` file whose rows are written in any order."""

    def __init__(self, path: Path, like: Array) -> None:
        self.path = path
        self.dtype = like.dtype
        self.row_shape = like.shape[1:]
        self.row_size = like.dtype.itemsize * int(np.prod(self.row_shape))
        self.n_rows = 0
        self._offset = len(self._header())
        path.touch()

    def _header(self) -> bytes:
        """Return the header, in which NumPy leaves room for the first axis to grow."""
        header = io.BytesIO()
        shape = (self.n_rows, *self.row_shape)
        np.lib.format.write_array_header_1_0(
            header, {"descr": self.dtype.str, "fortran_order": False, "shape": shape}
        )
        return header.getvalue()

    def write(self, runs: Sequence[Sequence[int]], values: Array) -> None:
        """Write rows to some stretches, which are given by their starts and lengths."""
        parts = np.split(values, np.cumsum([length for _, length in runs])[:-1])
        with self.path.open("r+b") as file:
            for (start, _), part in zip(runs, parts, strict=True):
                file.seek(self._offset + start * self.row_size)
                file.write(part.data)

    def read(self, runs: Sequence[Sequence[int]]) -> Iterator[bytes]:
        """Yield the bytes of such stretches."""
        with self.path.open("rb") as file:
            for start, length in runs:
                file.seek(self._offset + start * self.row_size)
                yield file.read(length * self.row_size)

    def close(self) -> Array:
        """Complete the file, and return its rows without reading them."""
        with self.path.open("r+b") as file:
            file.write(self._header())
            file.truncate(self._offset + self.n_rows * self.row_size)
            os.fsync(file.fileno())
        return np.load(self.path, mmap_mode="r")


class Draft:
    """The layers of a run that has not finished."""

    def __init__(self, stem: Path, first: Output, journal: Journal | None) -> None:
        self.stem = stem
        self.journal = journal
        self.files = {
            name: LayerFile(Path(f"{stem}-{i:03}.npy"), values)
            for i, (name, values) in enumerate(first.layers.items())
        }
        self.n_batches = 0
        self.lengths: list[int] = []
        self._resuming = Shortcuts(["resume", "run"])

    def check_room(self, n_rows: int) -> None:
        """Refuse layers that the disk cannot hold."""
        size = float(n_rows) * sum(file.row_size for file in self.files.values())
        written = sum(file.path.stat().st_size for file in self.files.values())
        free = shutil.disk_usage(self.stem.parent).free + written
        if size > free:
            raise OSError(
                f"The layers need {size / 2**30:,.2f} GiB, and {self.stem.parent} has "
                f"{free / 2**30:,.2f} free. Pool them, or choose fewer layers."
            )

    def add(self, job: Job) -> None:
        """Run the next batch and store it, unless an earlier run has done so."""
        inputs = None if job.inputs is None else fingerprint(job.inputs)
        earlier = self.journal.earlier if self.journal else []
        entry = earlier[self.n_batches] if self.n_batches < len(earlier) else None
        if entry is None or not self._resumes(job, inputs, entry):
            if self.journal and earlier:
                self.journal.keep_first(self.n_batches)
            entry = self._store(job.run()) | {"inputs": inputs, "longest": job.longest}
            if self.journal:
                self.journal.add(entry)
        for file, count in zip(self.files.values(), entry["counts"], strict=True):
            file.n_rows += count
        self.lengths += entry["lengths"]
        self.n_batches += 1

    def _resumes(self, job: Job, inputs: str | None, entry: Mapping[str, Any]) -> bool:
        """Tell whether a stored batch is kept. Some are run again, as a check."""

        def keep(is_checked: bool) -> bool:
            if is_checked and not self._holds(entry, job.run()):
                raise ShortcutFailed
            return not self._resuming.is_plain

        if entry["inputs"] != inputs or not self._is_stored(entry):
            return False
        is_telling = self.n_batches in self._telling_batches
        return self._resuming.take(keep, [self.n_batches] if is_telling else [])

    @cached_property
    def _telling_batches(self) -> set[int]:
        """The last stored batch, and those that a cap or a cut would change first."""
        earlier = self.journal.earlier if self.journal else []
        extremes = ([entry[key] for entry in earlier] for key in ("largest", "longest"))
        return {len(earlier) - 1, *(int(np.argmax(sizes)) for sizes in extremes)}

    def _holds(self, entry: Mapping[str, Any], output: Output) -> bool:
        """Tell whether a batch's stored rows are some new ones, up to rounding."""
        import torch

        layers = self._in_order(output)
        for (file, runs), new in zip(self._places(entry), layers, strict=True):
            old = np.frombuffer(b"".join(file.read(runs)), file.dtype)
            if old.size != new.size:
                return False
            pair = (torch.tensor(each.reshape(new.shape)) for each in (old, new))
            if not are_close(*pair, by_row=True):
                return False
        return True

    def _in_order(self, output: Output) -> list[Array]:
        order = slice(None) if output.rows is None else output.rows.argsort()
        return [np.ascontiguousarray(output.layers[name][order]) for name in self.files]

    def _store(self, output: Output) -> dict[str, Any]:
        layers = self._in_order(output)
        entry = {
            "runs": None if output.rows is None else _runs(np.sort(output.rows)),
            "largest": sum(float(np.abs(values).max(initial=0)) for values in layers),
            "counts": [len(values) for values in layers],
            "lengths": list(output.lengths),
            "checksum": checksum_of(layers),
        }
        for (file, runs), values in zip(self._places(entry), layers, strict=True):
            file.write(runs, values)
        return entry

    def _places(self, entry: Mapping[str, Any]) -> Iterator[tuple[LayerFile, Any]]:
        for file, count in zip(self.files.values(), entry["counts"], strict=True):
            yield file, entry["runs"] or [(file.n_rows, count)]

    def _is_stored(self, entry: Mapping[str, Any]) -> bool:
        """Tell whether a batch has reached the disk, as it may not before a crash."""
        parts = (file.read(runs) for file, runs in self._places(entry))
        return checksum_of(chain.from_iterable(parts)) == entry["checksum"]

    def publish(self, are_sequences: bool) -> dict[Any, Any]:
        """Make these layers the folder's, and return them."""
        folder = self.stem.parent
        lengths = self.lengths if are_sequences else None
        # These are opened before the index is swapped, so they are this run's own
        # layers whatever another process does to the folder.
        layers = {name: file.close() for name, file in self.files.items()}
        index = self.stem.with_suffix(".draft")
        write_index(index, layers, lengths)
        old_files = files_to_replace(folder)
        if old_files is None:
            with suppress(OSError):
                (folder / INDEX).replace(f"{self.stem}-{DAMAGED_INDEX}")
        index.replace(folder / INDEX)
        _delete(old_files or [])
        if self.journal:
            _delete([self.journal.path])
            delete_unlisted(folder)
        return as_sequences(layers, lengths)


def _runs(rows: Array) -> list[list[int]]:
    """Return the start and length of each stretch of sorted rows."""
    stretches = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [[int(stretch[0]), len(stretch)] for stretch in stretches]


def _delete(paths: Iterable[Path]) -> None:
    """Delete what can be. Windows refuses while a file is still mapped."""
    for path in paths:
        with suppress(OSError):
            path.unlink()


@contextmanager
def drafting(folder: Path, first: Output, call: str | None) -> Iterator[Draft]:
    """Give the draft of a run. After an error it is kept, if the call can resume."""
    stem = folder / f"layer-{secrets.token_hex(4)}"
    files = [(name, v.dtype.str, v.shape[1:]) for name, v in first.layers.items()]
    with (
        nullcontext() if call is None else open_journal(stem, fingerprint(call, files))
    ) as journal:
        draft = Draft(journal.stem if journal else stem, first, journal)
        try:
            yield draft
        except BaseException as error:
            _delete([draft.stem.with_suffix(".draft")])
            has_work = journal and (draft.n_batches or journal.earlier)
            if not has_work or isinstance(error, StartOver):
                _delete([journal.path] if journal else [])
                _delete({file.path for file in draft.files.values()} - listed(folder))
            raise
