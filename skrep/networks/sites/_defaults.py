"""The layers that are read from a plain torch model if none are named."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..._core._wording import listing
from ...exceptions import Caution
from ..running._trace import Trace, children_of
from ._names import Name


def default_names(trace: Trace) -> list[Name]:
    """Return each tensor of each block, in the order in which the blocks run.

    Of a block that runs several times, that is the last call.
    """
    from torch import nn

    blocks = set(_blocks(trace.runner.model, "", trace)) or {""}
    names = []
    for (module, side), n_calls in trace.n_calls.items():
        if side != "output" or module not in blocks:
            continue
        name = Name(module, "-1" if n_calls > 1 else None)
        names.append(name)
        # The rest of what torch's recurrent layers return is their final state.
        if not isinstance(trace.runner.modules[module], nn.RNNBase):
            names += further_tensors(name, trace)
    return names


def further_tensors(name: Name, trace: Trace) -> list[Name]:
    """Return the names of the tensors that a call returns after its first."""
    return [name._replace(path=path) for path in trace.paths(name.place)[1:]]


def _blocks(module: Any, prefix: str, trace: Trace) -> Iterator[str]:
    """Yield the top-level modules, opening those that hold a list of blocks."""
    from torch import nn

    children = children_of(module)
    for name, child in children.items():
        is_a_stack = isinstance(child, nn.Sequential) and not isinstance(
            module, nn.Sequential
        )
        is_the_whole = len(children) == 1 and children_of(child)
        holds_blocks = _holds_a_list(child) or is_a_stack or is_the_whole
        # A list is never called, and nor is a module of which only a method is used.
        is_called = trace.n_calls[prefix + name, "input"]
        if (holds_blocks and not _is_a_list(module)) or not is_called:
            yield from _blocks(child, f"{prefix}{name}.", trace)
        elif not isinstance(child, nn.Dropout | nn.Flatten | nn.Identity):
            yield prefix + name


def _is_a_list(module: Any) -> bool:
    from torch import nn

    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def _holds_a_list(module: Any) -> bool:
    return _is_a_list(module) or any(map(_holds_a_list, children_of(module).values()))


def left_out(names: Sequence[str]) -> Iterator[Caution]:
    """Yield a caution for default layers that depend on the inputs and are not read."""
    if names:
        yield Caution(
            "layers_left_out",
            f"The default layers leave out {listing(names)}, in which no experiment "
            "finds a row of units for each input. list_layers shows what can be read, "
            "such as the modules inside or after them.",
        )
