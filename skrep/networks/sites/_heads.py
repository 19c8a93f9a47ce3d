"""Find how many attention heads lie side by side in a layer's units."""

from collections.abc import Sequence
from typing import Any

from ..._inputs._options import check_int, check_option
from ..running._places import Place
from ..running._trace import Trace
from ._site import Site

# What attention modules call the width of a head, and the number of their heads.
WIDTH_NAMES = ("head_dim", "attention_head_size", "head_size", "key_value_proj_dim")
COUNT_NAMES = ("num_heads", "n_heads", "n_head", "num_attention_heads")

# Queries, keys, values and the output. With fewer, some are fused into one.
N_SEPARATE_PROJECTIONS = 4


def check_split(split: Any) -> str | int | None:
    """Validate a ``split`` argument."""
    if split is None or isinstance(split, str):
        return check_option(split, "split", (None, "heads"))
    return check_int(split, "split")


def count_parts(site: Site, trace: Trace, split: str | int) -> int:
    """Return the number of equal parts that a layer's last axis is split into."""
    width = site.shape[-1] if site.shape else 0
    n_parts = split if isinstance(split, int) else _count_heads(site, trace)
    if not width or len(site.shape) in site.position_axes() or width % n_parts:
        raise ValueError(
            f"Layer {site.name!r}, whose rows have the shape {site.shape}, does not "
            f"end in units that split into {n_parts} equal parts."
        )
    return n_parts


def _count_heads(site: Site, trace: Trace) -> int:
    modules = trace.runner.modules
    parts = site.place.module.split(".")
    around = [".".join(parts[:i]) for i in range(len(parts) + 1)]
    # The whole model may have "Attention" in its name too.
    by_name = [
        name
        for name in around[1:]
        if "attention" in type(modules[name]).__name__.lower()
    ]
    by_size = [
        name for name in around if _size(modules[name], WIDTH_NAMES + COUNT_NAMES)
    ]
    for name in by_name[:1] or by_size[-1:]:
        projections = [
            own
            for own, side in trace.n_calls
            if side == "input"
            and f"{own}.".startswith(f"{name}." if name else "")
            and _is_projection(modules[own])
        ]
        if projections and _keeps_heads_apart(site.place, projections, trace):
            inside = list(modules[name].modules())
            configs = [own.config for own in inside if hasattr(own, "config")]
            for holder in [*inside, *configs]:
                if width := _size(holder, WIDTH_NAMES):
                    if site.shape[-1] % width == 0:
                        return site.shape[-1] // width
                elif count := _size(holder, COUNT_NAMES):
                    return count
    raise ValueError(
        f"The units of layer {site.name!r} are not known to be attention heads. Name "
        "the input of the attention's last projection, such as "
        "'h.*.attn.c_proj:input', or pass the number of heads as split."
    )


def _size(holder: Any, names: Sequence[str]) -> int | None:
    sizes = (getattr(holder, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int)), None)


def _is_projection(module: Any) -> bool:
    """Tell whether a module is torch's linear map, or GPT-2's."""
    return hasattr(module, "out_features") or hasattr(module, "nf")


def _keeps_heads_apart(place: Place, projections: Sequence[str], trace: Trace) -> bool:
    """Tell whether a place is a query, key or value, or the heads before they mix."""
    # An adapter's own maps lie inside the projection that it wraps.
    *firsts, last = (
        own
        for own in projections
        if not own.startswith(tuple(f"{other}." for other in projections))
    )
    if place.module in firsts:
        return place.side == "output" and len(firsts) + 1 >= N_SEPARATE_PROJECTIONS
    if place.module == last:
        return place.side == "input"
    # BERT's heads are returned by a module of their own, which holds the first three.
    order = list(trace.n_calls)
    holds_firsts = bool(firsts) and firsts[-1].startswith(f"{place.module}.")
    return (
        holds_firsts
        and place.side == "output"
        and order.index((place.module, "output")) < order.index((last, "input"))
    )
