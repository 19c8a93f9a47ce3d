"""Notice inputs that a model would misread: unmarked padding, and too many pieces."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._inputs._torch import outermost_hugging_face
from ...exceptions import Caution
from ._batch import MARKS_PADDING_BY_TRUE, Batch


def padding_cautions(model: Any, batch: Batch) -> Iterator[Caution]:
    """Yield a caution if a batch seems to have padding that no mask marks."""
    from torch import nn

    tensors = batch.tensors
    pads = {m.padding_idx for m in model.modules() if isinstance(m, nn.Embedding)}
    pads.add(getattr(getattr(model, "config", None), "pad_token_id", None))
    pad_ids = [pad for pad in pads if isinstance(pad, int)]
    if not tensors.keys() & MARKS_PADDING_BY_TRUE.keys():
        ids = tensors.get("input_ids", next(iter(tensors.values())))
        has_other_mask = any("mask" in key for key in tensors)
        if has_other_mask or any(_is_padded(ids, pad) for pad in pad_ids):
            yield (
                Caution(
                    "unmarked_padding",
                    "inputs seems to be padded, and the padding will count as tokens. "
                    "Pass a dict with an attention_mask that is 1 for real tokens.",
                )
            )
    if "decoder_input_ids" in tensors and "decoder_attention_mask" not in tensors:
        ids = tensors["decoder_input_ids"][:, 1:]  # a decoder may start with the pad
        if any(_is_padded(ids, pad) for pad in pad_ids):
            yield (
                Caution(
                    "unmarked_decoder_padding",
                    "decoder_input_ids seems to be padded, and the padding will count "
                    "as tokens. Add a decoder_attention_mask that is 1 for real "
                    "tokens.",
                )
            )


def _is_padded(ids: Any, pad: int) -> bool:
    """Tell whether `pad` occurs, and only at the rows' ends or only at their starts."""
    if ids.ndim != 2 or ids.is_floating_point():
        return False
    steps = (ids == pad).int().diff(dim=1)
    return bool((steps > 0).any() != (steps < 0).any())


def length_limit(model: Any) -> float:
    """Return the most pieces that a Hugging Face model takes, or infinity."""
    found = outermost_hugging_face(model)
    config = found[0].config.get_text_config() if len(found) == 1 else None
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or limit < 0:
        return np.inf
    # A table of positions that has a padding entry, as RoBERTa's, counts on from it.
    for name, module in model.named_modules():
        pad = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and pad is not None:
            return limit - pad - 1
    return limit


def check_length(model: Any, batch: Batch, error: Exception) -> None:
    """If a forward pass failed on more pieces than the model takes, say so."""
    ids = batch.tensors.get("input_ids", batch.tensors.get(""))
    if (
        ids is not None
        and ids.ndim == 2
        and not ids.is_floating_point()
        and ids.shape[1] > (limit := length_limit(model))
    ):
        raise ValueError(
            f"inputs has {ids.shape[1]} pieces in a row, and the model takes {limit}. "
            "Truncate them, or use extract_words or extract_spans with a stride."
        ) from error
