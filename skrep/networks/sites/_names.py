"""What the name of a layer says: a module, one of its calls, and one of its tensors."""

import re
from ast import literal_eval
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, NamedTuple

from ..._inputs._layers import layer_name
from ..running._places import Place

INPUT_SUFFIX = ":input"
EVERY = "*"

CALL = re.compile(r"(.*)@(-?\d+|\*)")
LAST_KEY = re.compile(r"(.*)\[([^\[\]]+)\]")
# A pair of a layer and a head, as `layer_name` writes it.
HEAD = re.compile(r"""\((?:'[^']*'|"[^"]*"), \d+\)""")


class Name(NamedTuple):
    """The parts of a name such as "blocks.2@0[1]". A pattern has stars in them."""

    module: str  # or a hidden state
    call: str | None = None  # None if the module runs only once
    path: tuple[str, ...] = ()  # the indices and keys that lead to a tensor
    side: str = "output"  # or "input"
    head: int | None = None

    @property
    def key(self) -> str | tuple[str, int]:
        """The name under which a user gets the layer."""
        text = self.module + ("" if self.call is None else f"@{self.call}")
        text += "".join(f"[{key}]" for key in self.path)
        text += INPUT_SUFFIX if self.side == "input" else ""
        return text if self.head is None else (text, self.head)

    @property
    def text(self) -> str:
        """The same as text."""
        return layer_name(self.key)

    @property
    def place(self) -> Place:
        """The place in a pass, of a name that has no star."""
        return Place(self.module, self.side, int(self.call or 0), path=self.path)


def result_name(layer: str, *parts: Any) -> Any:
    """Return what a user gets a layer under: its name, with any head and position."""
    names = (*(literal_eval(layer) if HEAD.fullmatch(layer) else [layer]), *parts)
    return names if len(names) > 1 else layer


def parse(text: str, modules: Collection[str]) -> Name:
    """Split a name or pattern. A module's own name may hold any of the signs."""
    if text in modules:
        return Name(text)
    if HEAD.fullmatch(text):
        layer, head = literal_eval(text)
        return parse(layer, modules)._replace(head=head)

    side = "input" if text.endswith(INPUT_SUFFIX) else "output"
    readings = [Name(text.removesuffix(INPUT_SUFFIX), side=side)]
    if readings[0].module in modules:
        return readings[0]
    while found := LAST_KEY.fullmatch(readings[-1].module):
        readings.append(Name(found[1], None, (found[2], *readings[-1].path), side))
    if found := CALL.fullmatch(readings[-1].module):
        readings.append(readings[-1]._replace(module=found[1], call=found[2]))
    # Brackets after something that is no module are a set, as in "layer[12]".
    fitting = (
        name
        for name in reversed(readings)
        if any(_fits(module, name.module) for module in modules)
    )
    return next(fitting, readings[-1])


def as_patterns(layers: Any) -> list[str]:
    """Return a ``layers`` argument as a list of texts; None stands for all."""
    is_single = isinstance(layers, str) or not isinstance(layers, Iterable)
    if is_single or _is_head(layers):
        patterns = [EVERY if layers is None else layers]
    else:
        patterns = list(layers)
    if not patterns or not all(isinstance(p, str) or _is_head(p) for p in patterns):
        raise ValueError(
            "layers must be a name, a pattern, a pair of a name and a head, or a list "
            f"of them, got {layers!r}."
        )
    return [layer_name(pattern) for pattern in patterns]


def _is_head(layer: Any) -> bool:
    is_pair = isinstance(layer, tuple) and len(layer) == 2
    return is_pair and isinstance(layer[0], str) and isinstance(layer[1], Integral)


def select_layers(layers: Any, known: Sequence[str]) -> list[str]:
    """Return the known names that `layers` asks for, in the order asked."""
    chosen = []
    for pattern in as_patterns(layers):
        found = (
            [pattern] if pattern in known else [n for n in known if _fits(n, pattern)]
        )
        if not found:
            near = get_close_matches(pattern, known, n=5, cutoff=0)
            raise ValueError(
                f"No layer matches {pattern!r}. The nearest names are {near}."
            )
        chosen += found
    return list(dict.fromkeys(chosen))


def with_each_module(pattern: Name, modules: Collection[str]) -> list[Name]:
    """Return a pattern once for each module that it matches."""
    if pattern.path and pattern.side == "input":
        raise ValueError(
            f"In {pattern.text!r}, brackets choose among what a module returns. Of "
            "what it takes, only the first tensor can be named."
        )
    found = select_layers(pattern.module, list(modules))
    return [pattern._replace(module=module) for module in found]


def with_each_call(pattern: Name, n_calls: int) -> list[Name]:
    """Return the name of each call that is meant, of a module that runs so often."""
    name = pattern.text
    if not n_calls:
        raise ValueError(
            f"Layer {name!r} is called 0 times in a forward pass; choose a module "
            "around it or inside it. A call of its forward method does not count, "
            "since that passes by all hooks."
        )
    if pattern.call == EVERY:
        return [pattern._replace(call=str(call)) for call in range(n_calls)]
    if pattern.call is None and n_calls > 1:
        raise ValueError(several_calls(pattern, n_calls))
    if not -n_calls <= int(pattern.call or 0) < n_calls:
        raise ValueError(
            f"There is no layer {name!r}, since its module is called {n_calls} times "
            "in a forward pass. Calls count from 0."
        )
    return [pattern]


def several_calls(name: Name, n_calls: Any) -> str:
    """Say how to name the calls of a module that runs more than once."""
    first, last, every = (name._replace(call=call).key for call in ("0", "-1", EVERY))
    return (
        f"Layer {name.key!r} is called {n_calls} times in a forward pass. Name one "
        f"call, as {first!r} or {last!r}, or all of them, as {every!r}."
    )


def matches(name: str, pattern: str, modules: Collection[str]) -> bool:
    """Tell whether a name or pattern stands for a layer."""
    found, wanted = parse(name, modules), parse(pattern, modules)
    return name == pattern or (
        (found.module == wanted.module or _fits(found.module, wanted.module))
        and wanted.call in (found.call, EVERY)
        and (wanted.path in (found.path, (EVERY,)))
        and (found.side, found.head) == (wanted.side, wanted.head)
    )


def _fits(name: str, pattern: str) -> bool:
    """Match part by part, so that a star never crosses a dot or takes the root."""
    parts, wanted = name.split("."), pattern.split(".")
    return (
        bool(name)
        and len(parts) == len(wanted)
        and all(map(fnmatchcase, parts, wanted))
    )
