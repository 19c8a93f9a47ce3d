"""Note each batch that an extraction has stored, so that the same call can go on.

A journal is a text file beside the unfinished layers. Its first line is a fingerprint
of the call, and each further line describes one batch. A run holds the journal's lock,
which the system takes back if the run is killed.

The fingerprint covers values: the model's weights and settings, the inputs, the options
and skrep's version. It cannot cover code, so a resumed call also runs some of the
stored batches again. A call inside `intervene` starts afresh.
"""

import errno
import json
import pickle
import re
import secrets
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from hashlib import sha256
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from .._core._device import is_tensor
from .._version import __version__
from ._folder import DAMAGED_INDEX, listed
from .running._hooks import has_hooks_of_skrep, users_hooks

SUFFIX = ".journal"
FILE_OF_A_RUN = re.compile(
    r"(?P<stem>layer-[0-9a-f]{8})(-\d{3,}\.npy|\.draft|\.journal)"
)


class _ByValue(pickle.Pickler):
    """Pickles arrays by their checksums, and functions and classes by their names."""

    def persistent_id(self, thing: Any) -> Any:
        if is_tensor(thing):
            return str(thing.dtype), tuple(thing.shape), _checksum(thing)
        if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
            return thing.dtype.str, thing.shape, _checksum_of_array(thing)
        if isinstance(thing, set | frozenset):  # their order differs between processes
            return sorted(thing, key=repr)
        return thing.__qualname__ if isinstance(thing, FunctionType | type) else None


def _checksum_of_array(array: Any) -> int:
    """Return a checksum, for which no more than a block of the array is copied."""
    blocks = np.nditer(
        array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=2**20
    )
    return checksum_of(np.ascontiguousarray(block) for block in blocks)


def checksum_of(parts: Iterable[Any]) -> int:
    """Return the CRC-32 of some buffers, one after the other."""
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum


def _checksum(tensor: Any) -> Any:
    import torch

    if tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        return _checksum(entries.indices()), _checksum(entries.values())
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(data.numpy(force=True))


def fingerprint(*things: Any) -> str:
    """Return a text that is the same only for the same things, in any process."""
    digest = sha256(__version__.encode())
    try:
        _ByValue(SimpleNamespace(write=digest.update)).dump(things)
    except (pickle.PickleError, AttributeError, RuntimeError, TypeError, ValueError):
        return secrets.token_hex()  # what cannot be read is never taken for the same
    return digest.hexdigest()


def fingerprint_of_model(model: Any) -> str:
    """Return the fingerprint of a torch model's architecture, weights and settings."""
    parts = [repr(model), repr(getattr(model, "config", None))]
    for module in model.modules():
        if has_hooks_of_skrep(module):
            return secrets.token_hex()  # an intervention may be any function
        with _weights_at_hand(module):
            weights = list(module._parameters.values())
            parts.append(
                fingerprint(weights, _settings_of(module), users_hooks(module))
            )
    return fingerprint(parts)


def _settings_of(module: Any) -> list[Any]:
    """Return a module's buffers and its attributes of plain values."""
    buffers = sorted(module._buffers.items())
    if type(module).__module__.startswith("transformers."):
        # Its settings are in its config. The rest are caches, which a pass may change.
        return [b for b in buffers if b[0] not in module._non_persistent_buffers_set]
    attributes = [
        (name, value)
        for name, value in sorted(vars(module).items())
        if not name.startswith("_") and _is_plain(value)
    ]
    return [buffers, attributes]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    is_array = is_tensor(value) or isinstance(value, np.ndarray)
    return is_array or np.isscalar(value)


def _weights_at_hand(module: Any) -> Any:
    """Return a context in which a module has the weights that were offloaded."""
    if not any(weights.is_meta for weights in module.parameters(recurse=False)):
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module, "cpu")


@contextmanager
def _locked(journal: Path) -> Iterator[bool]:
    """Hold a journal's lock if no other run does, and tell whether that is so."""
    from filelock import Timeout

    with ExitStack() as stack:
        try:
            lock = _acquire_lock(journal)
        except Timeout:
            yield False
            return
        stack.callback(_delete_idle_lock, journal)
        stack.enter_context(lock)
        yield True


def _delete_idle_lock(journal: Path) -> None:
    if not journal.exists():
        with suppress(OSError):
            journal.with_suffix(".lock").unlink()


def _acquire_lock(journal: Path) -> Any:
    from filelock import FileLock, SoftFileLock

    try:
        return FileLock(journal.with_suffix(".lock")).acquire(blocking=False)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    # Some network file systems have no locks. There, a file's presence is the lock.
    return SoftFileLock(journal.with_suffix(".held")).acquire(blocking=False)


class Journal:
    """The batches that one run has stored, in files that start with `stem`."""

    def __init__(self, stem: Path, call: str, earlier: list[dict[str, Any]]) -> None:
        self.stem = stem
        self.path = stem.with_suffix(SUFFIX)
        self.call = call
        self.earlier = earlier  # what an interrupted run has noted

    def keep_first(self, n_batches: int) -> None:
        """Forget all later batches, which are about to be stored anew."""
        lines = [self.call, *map(json.dumps, self.earlier[:n_batches])]
        draft = self.stem.with_suffix(".draft")
        draft.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        draft.replace(self.path)
        self.earlier = []

    def add(self, entry: dict[str, Any]) -> None:
        """Note a batch, once it is stored."""
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(entry), file=file)


@contextmanager
def open_journal(new_stem: Path, call: str) -> Iterator[Journal]:
    """Take over the journal that the same call has left, or else start one."""
    for path in sorted(new_stem.parent.glob(f"layer-*{SUFFIX}")):
        with _locked(path) as is_free:
            is_open = is_free and not _is_published(path)
            if is_open and (entries := _entries(path, call)) is not None:
                yield Journal(path.with_suffix(""), call, entries)
                return
    with _locked(new_stem.with_suffix(SUFFIX)):
        journal = Journal(new_stem, call, [])
        journal.keep_first(0)
        yield journal


def _entries(path: Path, call: str) -> list[dict[str, Any]] | None:
    """Return the whole lines of a journal, or None if it is of another call."""
    entries = None
    with suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
        if file.readline().strip() == call:
            entries = []
            for line in file:
                entries.append(json.loads(line))
    return entries


def _is_published(journal: Path) -> bool:
    """Tell whether the index lists a run's layers, which must then stay as they are."""
    return any(path.name.startswith(journal.stem) for path in listed(journal.parent))


def delete_unlisted(folder: Path) -> None:
    """Delete the files of runs that the index does not list and nobody is working at.

    Beside a damaged index, layers without a journal may be those that it listed.
    """
    has_damaged_index = any(folder.glob(f"*{DAMAGED_INDEX}"))
    files_by_run = defaultdict(set)
    for path in folder.iterdir():
        if found := FILE_OF_A_RUN.fullmatch(path.name):
            files_by_run[found["stem"]].add(path)
    for stem, files in files_by_run.items():
        journal = folder / f"{stem}{SUFFIX}"
        if has_damaged_index and journal not in files:
            continue
        with _locked(journal) as is_free, suppress(OSError):
            for path in files - listed(folder) if is_free else ():
                path.unlink()
