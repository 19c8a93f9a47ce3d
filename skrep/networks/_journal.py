"""Note each batch that an extraction has stored, so that the same call can go on.

A journal is a text file beside the unfinished layers. Its first line is a fingerprint
of the call, and each further line describes one batch. A run holds the journal's lock,
which the system takes back if the run is killed.

The fingerprint covers the model with its hooks, the inputs, the options, skrep's
version and the first batch's output, so hardware that rounds otherwise starts afresh.
So does a call inside `intervene`.
A resumed call repeats the first batch and the unfinished one.
"""

import dis
import json
import pickle
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .._core._device import is_tensor
from .._version import __version__
from .running._hooks import has_hooks_of_skrep, users_hooks

SUFFIX = ".journal"


class _ByValue(pickle.Pickler):
    """Pickles arrays by their checksums, and functions by their code and variables."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self._functions: set[FunctionType] = set()

    def persistent_id(self, thing: Any) -> Any:
        if is_tensor(thing):
            return str(thing.dtype), tuple(thing.shape), _checksum(thing)
        if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
            return thing.dtype.str, thing.shape, _checksum_of_array(thing)
        if isinstance(thing, FunctionType) and thing not in self._functions:
            self._functions.add(thing)  # it may refer to itself
            return thing.__qualname__, thing.__code__, _variables_of(thing)
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names
        if isinstance(thing, set | frozenset):  # their order differs between processes
            return sorted(thing, key=repr)
        if isinstance(thing, FunctionType | type):
            return thing.__qualname__
        return thing.__name__ if isinstance(thing, ModuleType) else None


def _variables_of(function: FunctionType) -> list[Any]:
    """Return the values that a function has from outside its arguments."""
    is_of_a_library = "-packages" in function.__code__.co_filename
    names = () if is_of_a_library else _names_in(function.__code__)
    return [
        function.__defaults__,
        function.__kwdefaults__,
        [cell.cell_contents for cell in function.__closure__ or ()],
        [function.__globals__.get(name) for name in names],
    ]


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global names that some code reads, also in its inner functions."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _names_in(instruction.argval)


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
    """Return a module's buffers, its code, and its attributes of plain values."""
    buffers = sorted(module._buffers.items())
    if type(module).__module__.startswith("transformers."):
        # Its settings are in its config. The rest are caches, which a pass may change.
        return [b for b in buffers if b[0] not in module._non_persistent_buffers_set]
    attributes = [
        (name, value)
        for name, value in sorted(vars(module).items())
        if not name.startswith("_") and _is_plain(value)
    ]
    return [buffers, type(module).forward, attributes]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    is_array = is_tensor(value) or isinstance(value, np.ndarray)
    return is_array or np.isscalar(value) or isinstance(value, FunctionType)


def _weights_at_hand(module: Any) -> Any:
    """Return a context in which a module has the weights that were offloaded."""
    if not any(weights.is_meta for weights in module.parameters(recurse=False)):
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module, "cpu")


@contextmanager
def _locked(journal: Path) -> Iterator[bool]:
    """Hold a journal's lock if no other run does, and tell whether that is so."""
    from filelock import FileLock, Timeout

    path = journal.with_suffix(".lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path).acquire(blocking=False))
        except Timeout:
            yield False
            return
        yield True
    if not journal.exists():
        with suppress(OSError):
            path.unlink()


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
            if is_free and (entries := _entries(path, call)) is not None:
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


def delete_abandoned(folder: Path) -> None:
    """Delete the unfinished layers at which no run is working."""
    for path in folder.glob(f"layer-*{SUFFIX}"):
        with _locked(path) as is_free, suppress(OSError):
            if is_free and path.exists():
                for layer in [*folder.glob(f"{path.stem}-*.npy"), path]:
                    layer.unlink()
