"""Run only what an edit can change, by replaying the rest from an unedited pass.

Two kinds of module are replayed. A block that ends before the edit returns what it
returned before. A module that treats each token by itself, such as an MLP, runs only on
the tokens whose input has changed. Neither needs to know the architecture.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from .._core._device import is_tensor
from .._core._memory import memory_limit
from .._core._types import Array
from .._inputs._torch import shared_change
from ..networks.running._batch import Batch
from ..networks.running._hooks import (
    Hooks,
    experimenting,
    has_hooks_of_skrep,
    users_hooks,
)
from ..networks.running._nested import map_tensors, tensors_in
from ..networks.running._places import Place
from ..networks.running._shortcuts import are_close
from ..networks.running._trace import Trace

# A record takes at most this share of the memory limit. Later modules are not replayed.
SHARE_OF_MEMORY = 0.25

# What a module of the present thread does in place of ``forward(*args, **kwargs)``.
_stand_in: ContextVar[Callable[..., Any] | None] = ContextVar("stand_in", default=None)


@contextmanager
def _standing_in(stand_in: Callable[..., Any] | None) -> Iterator[None]:
    token = _stand_in.set(stand_in)
    try:
        yield
    finally:
        _stand_in.reset(token)


def _wrap_forward(module: Any, undo: ExitStack) -> None:
    attributes, forward = vars(module), module.forward

    @wraps(forward)
    def replaceable(*args: Any, **kwargs: Any) -> Any:
        if (stand_in := _stand_in.get()) is None:
            return forward(*args, **kwargs)
        return stand_in(module, forward, args, kwargs)

    if "forward" in attributes:
        undo.callback(attributes.update, forward=forward)
    else:
        undo.callback(attributes.pop, "forward", None)
    attributes["forward"] = replaceable


class Replayable:
    """The modules of a model that can be replayed, for edits at some places."""

    def __init__(self, trace: Trace, places: Collection[Place]) -> None:
        from torch import nn

        modules = trace.runner.modules
        self._order = {point: i for i, point in enumerate(trace.n_calls)}
        self._ends = {
            modules[name]: self._order[name, side]
            for (name, side), count in trace.n_calls.items()
            if name and side == "output" and count == 1 and _has_weights(modules[name])
        }
        last = max(map(self._moment_of, places))
        lists = (
            m for m in modules.values() if isinstance(m, nn.ModuleList | nn.Sequential)
        )
        blocks = {block for of_blocks in lists for block in of_blocks}
        self.blocks = {
            m for m, end in self._ends.items() if m in blocks and end <= last
        }
        edited = {modules[place.module] for place in places}
        edited |= {
            m for m in modules.values() if users_hooks(m) or has_hooks_of_skrep(m)
        }
        # An edit inside a module changes its output, although its input is the same.
        # A hook there may be one, and expects every token in its place.
        self._candidates = [
            module
            for module in self._ends
            if not any(
                part in edited for part in module.modules() if part is not module
            )
        ]
        self.tokenwise: set[Any] = set()

    def _moment_of(self, place: Place) -> int:
        return self._order[place.module, place.side]

    def blocks_before(self, places: Collection[Place]) -> set[Any]:
        """Return the blocks that end before the first of some places."""
        first = min(map(self._moment_of, places))
        return {block for block in self.blocks if self._ends[block] <= first}

    @contextmanager
    def finding_tokenwise(self) -> Iterator[None]:
        """Find, in one pass, the outermost modules that treat each token by itself."""
        inputs: dict[Any, Any] = {}
        outputs: dict[Any, Any] = {}

        def keep(module: Any, args: Any, kwargs: Any) -> None:
            if _is_of_tokens(args, kwargs):
                inputs[module] = args[0].clone()

        def keep_output(module: Any, output: Any) -> None:
            if module in inputs and is_tensor(output):
                outputs[module] = output.clone()

        with Hooks() as hooks:
            for module in self._candidates:
                hooks.add(module, "input", partial(keep, module))
                hooks.add(module, "output", partial(keep_output, module))
            yield
        found = {m for m in outputs if _is_tokenwise(m, inputs[m], outputs[m])}
        inner = {part for m in found for part in m.modules() if part is not m}
        self.tokenwise = found - inner

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Let `Record` stand in for these modules, for a block."""
        with ExitStack() as stack:
            for module in self.blocks | self.tokenwise:
                wrap = partial(_wrap_forward, module)
                stack.enter_context(shared_change(("forward", id(module)), wrap))
            yield


def _has_weights(module: Any) -> bool:
    return any(weights.ndim > 1 for weights in module.parameters())


def _is_of_tokens(args: Sequence[Any], kwargs: Any) -> bool:
    """Tell whether a call has only a tensor that may be (row, position, unit)."""
    is_one = len(args) == 1 and not kwargs and is_tensor(args[0])
    return is_one and args[0].ndim == 3 and args[0].is_floating_point()


@experimenting()
def _is_tokenwise(module: Any, tokens: Any, output: Any) -> bool:
    """Tell whether every token gives the same in another place, beside any others."""
    import torch

    if output.shape[:-1] != tokens.shape[:-1]:
        return False
    if type(module) is torch.nn.Linear or type(module).__name__ == "Conv1D":
        return True
    if tokens.shape[1] == 1:
        return False
    tokens, output = (each.flatten(0, 1).flip(0) for each in (tokens, output))
    # NaN shows any mixing of tokens, also one that is as faint as rounding.
    gap = torch.full_like(tokens[:1], torch.nan)
    with suppress(Exception):  # a refusal is the experiment's answer
        found = module(torch.cat([gap, tokens, gap])[None])[0, 1:-1]
        if not (found.isfinite().all() and are_close(found, output, by_row=True)):
            return False
        # A residual connection would hide what the rest of the module does.
        may_be_residual = output.shape == tokens.shape
        return not may_be_residual or are_close(
            found - tokens, output - tokens, by_row=True
        )
    return False


class Record:
    """What the modules that can be replayed took and gave, for one unedited batch."""

    def __init__(self, modules: Replayable, batch: Batch) -> None:
        self.modules = modules
        self.n_rows = batch.n_rows
        self._inputs: dict[Any, Any] = {}
        self._outputs: dict[Any, Any] = {}
        self._room = SHARE_OF_MEMORY * memory_limit()

    def recording(self) -> Any:
        """Return the context in which the unedited batch runs."""
        return _standing_in(self._record)

    def replaying(
        self, rows: Array, skipped: Collection[Any], *, by_token: bool
    ) -> Any:
        """Return the context of a pass over some of those rows, less some blocks.

        With `by_token`, it also leaves out the tokens whose input is as it was.
        """
        inputs = self._inputs if by_token else {}
        return _standing_in(partial(self._replay, rows.tolist(), skipped, inputs))

    def _record(self, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        is_tokenwise = module in self.modules.tokenwise and _is_of_tokens(args, kwargs)
        tokens = args[0].clone() if is_tokenwise and self._room > 0 else None
        output = forward(*args, **kwargs)
        self._room -= sum(tensor.nbytes for tensor in tensors_in([tokens, output]))
        if self._room > 0:
            self._outputs[module] = map_tensors(output, lambda key, t: t.clone())
            if tokens is not None and len(tokens) == self.n_rows:
                self._inputs[module] = tokens
        return output

    def _replay(
        self,
        rows: list[int],
        skipped: Collection[Any],
        inputs: Mapping[Any, Any],
        module: Any,
        forward: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        if module in skipped and module in self._outputs:
            return rows_of(self._outputs[module], rows, self.n_rows)
        before: Any = inputs.get(module)
        is_comparable = before is not None and _is_of_tokens(args, kwargs)
        if not is_comparable or args[0].shape != (len(rows), *before.shape[1:]):
            return forward(*args, **kwargs)
        has_changed = (args[0] != _take(before, rows)).any(dim=2)
        with _standing_in(None):
            if has_changed.all():
                return forward(*args)
            output = _take(self._outputs[module], rows).contiguous()
            if has_changed.any():
                changed = has_changed.flatten().nonzero()[:, 0]
                tokens = args[0].flatten(0, 1).index_select(0, changed)
                output.flatten(0, 1).index_copy_(0, changed, forward(tokens[None])[0])
            return output


def _take(tensor: Any, rows: list[int]) -> Any:
    """Return ``tensor[rows]``, which would take several times as long."""
    import torch

    return tensor.index_select(0, torch.tensor(rows, device=tensor.device))


def rows_of(value: Any, rows: list[int], n_rows: int) -> Any:
    """Return copies of some rows of each tensor, or all of one that has no rows."""

    def take(key: str, tensor: Any) -> Any:
        return _take(tensor, rows) if tensor.shape[:1] == (n_rows,) else tensor.clone()

    return map_tensors(value, take)


class LastLogits:
    """Stands for logits of which only the last position has been computed.

    It gives ``logits[rows, -1, ...]``, and any other use of it is an error.
    """

    def __init__(self, logits: Any) -> None:
        self._logits = logits
        self.dtype, self.device = logits.dtype, logits.device

    def __len__(self) -> int:
        return len(self._logits)

    def __getitem__(self, index: Any) -> Any:
        rows, position, *_ = index
        picks_rows = isinstance(rows, slice | int | range | list) or rows.ndim == 1
        is_last = isinstance(position, int | slice) and position in (
            -1,
            slice(-1, None),
        )
        if not (isinstance(index, tuple) and picks_rows and is_last):
            raise LookupError("Only the last position has been computed.")
        return self._logits[index]
