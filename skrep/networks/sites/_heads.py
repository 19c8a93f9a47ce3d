"""Find how many attention heads lie side by side in a layer's units."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..._inputs._options import check_int, check_option
from ..running._hooks import experimenting
from ..running._places import Place
from ..running._trace import Trace
from ._site import Site

# What attention modules call the width of a head, and the number of their heads.
WIDTH_NAMES = (
    "v_head_dim",
    "head_dim",
    "attention_head_size",
    "head_size",
    "key_value_proj_dim",
)
COUNT_NAMES = ("num_heads", "n_heads", "n_head", "num_attention_heads")

# Queries, keys, values and the output. With fewer, some are fused into one.
N_SEPARATE_PROJECTIONS = 4

# The class of an attention module, and not that of a block which also has an MLP.
ATTENTION = re.compile(r"attention(?!.*(layer|block|model)$)", re.IGNORECASE)

# A head whose change is at most this share of the largest one is not fed by a part.
MAX_LEAK = 0.01


def check_split(split: Any) -> str | int | None:
    """Validate a ``split`` argument."""
    if split is None or isinstance(split, str):
        return check_option(split, "split", (None, "heads"))
    return check_int(split, "split")


class Splitter:
    """Counts the equal parts that the last axis of a layer is split into."""

    def __init__(self, split: str | int) -> None:
        self.split = split
        # The blocks of a model repeat, so each kind of projection is tried only once.
        self._tried: dict[tuple[Any, ...], int | None] = {}

    def count_parts(self, site: Site, trace: Trace) -> int:
        """Return the number of parts of one layer."""
        if site.head_units is not None:
            raise ValueError(f"Layer {site.name} is one head, so leave split out.")
        width = site.shape[-1] if site.shape else 0
        split = self.split
        n_parts = split if isinstance(split, int) else self._count_heads(site, trace)
        if n_parts is None:
            raise ValueError(
                f"The units of layer {site.name!r} are not known to be attention "
                "heads. Name the input of the attention's last projection in layers, "
                "as 'transformer.h.*.attn.c_proj:input' does in GPT2LMHeadModel; "
                "list_layers shows the names. Or pass the number of heads as split."
            )
        if not width or len(site.shape) in site.position_axes() or width % n_parts:
            raise ValueError(
                f"Layer {site.name!r}, whose rows have the shape {site.shape}, does "
                f"not end in units that split into {n_parts} equal parts."
            )
        return n_parts

    def one_head(self, site: Site, trace: Trace, head: int) -> Site:
        """Return the site of one of a layer's parts."""
        n_parts = self.count_parts(site, trace)
        if head >= n_parts:
            raise ValueError(
                f"There is no head {site.name}, since that layer has {n_parts}. Heads "
                "count from 0."
            )
        width = site.shape[-1] // n_parts
        units = slice(head * width, (head + 1) * width)
        return replace(site, shape=(*site.shape[:-1], width), head_units=units)

    def _count_heads(self, site: Site, trace: Trace) -> int | None:
        attention = _attention_around(site.place, trace)
        if attention is None or not site.shape:
            return None
        *firsts, last = attention.projections
        place, width = site.place._replace(call=0), site.shape[-1]
        if place == Place(last, "input") or _returns_heads(place, attention, trace):
            return attention.n_heads
        is_separate = len(attention.projections) >= N_SEPARATE_PROJECTIONS
        if not (is_separate and place.module in firsts and place.side == "output"):
            return None
        kind = (place.module.removeprefix(attention.name), width, *attention[2:])
        if kind not in self._tried:
            self._tried[kind] = _count_by_experiment(place, width, attention, trace)
        return self._tried[kind]


class Attention(NamedTuple):
    """An attention module, and the heads that its last projection takes."""

    name: str
    projections: list[str]  # in the order in which they run
    n_heads: int
    head_width: int


def _attention_around(place: Place, trace: Trace) -> Attention | None:
    modules = trace.runner.modules
    parts = place.module.split(".")
    around = [".".join(parts[:i]) for i in range(len(parts) + 1)]
    by_name = [n for n in around[1:] if ATTENTION.search(type(modules[n]).__name__)]
    by_size = [n for n in around if _size(modules[n], WIDTH_NAMES + COUNT_NAMES)]
    name = next(iter(by_name[:1] + by_size[-1:]), None)
    if name is None:
        return None
    inside = [
        module
        for module, side in trace.n_calls
        if side == "input"
        and f"{module}.".startswith(f"{name}." if name else "")
        and _input_width(modules[module])
    ]
    # An adapter's own maps lie inside the projection that it wraps.
    wrappers = tuple(f"{module}." for module in inside)
    projections = [module for module in inside if not module.startswith(wrappers)]
    if not projections:
        return None
    width = _input_width(modules[projections[-1]])
    holders = list(modules[name].modules())
    holders += [holder.config for holder in holders if hasattr(holder, "config")]
    for holder in holders:
        head_width, count = _size(holder, WIDTH_NAMES), _size(holder, COUNT_NAMES)
        if head_width or count:
            count = count or width // (head_width or 1)
            head_width = head_width or width // count
            fits = count * head_width == width
            return Attention(name, projections, count, head_width) if fits else None
    return None


@experimenting()
def _count_by_experiment(
    place: Place, width: int, attention: Attention, trace: Trace
) -> int | None:
    """Return the number of a projection's parts, of which each feeds its own heads.

    Shared keys and values feed several heads each. A latent vector feeds all of them.
    """
    heads = Place(attention.projections[-1], "input")

    def heads_after_reversing(n_units: int) -> Any:
        found = []

        def visit(at: Place, tensor: Any) -> None:
            if at == heads:
                found.append(tensor.reshape(-1, tensor.shape[-1]).float().clone())
            else:  # a norm over all heads does not notice this change
                tensor[..., :n_units] = tensor[..., :n_units].flip(-1)

        trace.runner.visit(trace.batch, [place, heads], visit)
        return found[0].unflatten(1, (attention.n_heads, -1))

    before = heads_after_reversing(0)
    for count in (attention.n_heads, width // attention.head_width):
        is_lone_latent = (
            count == 1 < attention.n_heads and width != attention.head_width
        )
        if not count or width % count or attention.n_heads % count or is_lone_latent:
            continue
        changes = (heads_after_reversing(width // count) - before).norm(dim=(0, 2))
        n_fed = attention.n_heads // count
        if changes.any() and (changes[n_fed:] <= MAX_LEAK * changes.max()).all():
            return count
    return None


def _size(holder: Any, names: Sequence[str]) -> int | None:
    sizes = (getattr(holder, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int)), None)


def _input_width(module: Any) -> int:
    """Return the units that a linear map takes, be it torch's or GPT-2's; else 0."""
    return _size(module, ["in_features", "nx"]) or 0


def _returns_heads(place: Place, attention: Attention, trace: Trace) -> bool:
    """Tell whether a module holds all projections but the last, as in BERT."""
    *firsts, last = attention.projections
    order = list(trace.n_calls)
    return (
        bool(firsts)
        and firsts[-1].startswith(f"{place.module}.")
        and place.side == "output"
        and order.index((place.module, "output")) < order.index((last, "input"))
    )
