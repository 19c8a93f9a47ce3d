"""Notice padding that would change a layer without the user's knowing."""

from typing import Any

from .._inputs._torch import is_hugging_face
from ._feed import Call


def padding_caution(model: Any, call: Call) -> str | None:
    """Return a caution if this batch is padded in a way that no mask undoes."""
    from torch import nn

    tables = {n: m for n, m in model.named_modules() if isinstance(m, nn.Embedding)}
    if call.mask is None:
        pads = {table.padding_idx for table in tables.values()}
        pads.add(getattr(getattr(model, "config", None), "pad_token_id", None))
        ids = call.kwargs.get("input_ids", call.tensors[0])
        padded = any(_is_padded(ids, pad) for pad in pads if isinstance(pad, int))
        if padded or any("mask" in key for key in call.kwargs):
            return (
                "inputs seems to be padded, and the padding will count as tokens. "
                "Pass a dict with an attention_mask that is 1 for real tokens."
            )
    elif is_hugging_face(model) and "position_ids" not in call.kwargs:
        counts_from_the_edge = any(
            name.endswith(("wpe", "position_embeddings")) and table.padding_idx is None
            for name, table in tables.items()
        )
        if counts_from_the_edge and not call.mask[:, 0].all():
            return (
                "Padding on the left shifts this model's positions, so a row depends "
                "on the length of others. Pad on the right, or pass position_ids."
            )
    return None


def _is_padded(ids: Any, pad: int) -> bool:
    """Tell whether `pad` occurs, and only at the rows' ends or only at their starts."""
    if ids.ndim != 2 or ids.is_floating_point():
        return False
    steps = (ids == pad).int().diff(dim=1)
    return bool((steps > 0).any() != (steps < 0).any())
