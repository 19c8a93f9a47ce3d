"""Find padding that no input marks, and mark it or refuse it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._core._types import Array
from ..._inputs._arrays import unwrap
from ..._inputs._torch import outermost_hugging_face
from ._batch import DECLARED_MASK, Batch, InputAxis, input_axes, is_declared


def configured_ids(model: Any, *kinds: str) -> list[int]:
    """Return the ids of some kinds, such as "eos", by a model's own configs."""
    ids = []
    for inner in outermost_hugging_face(model):
        configs = [inner.config, inner.config.get_text_config()]
        for config in (*configs, getattr(inner, "generation_config", None)):
            for kind in kinds:
                ids += np.ravel(getattr(config, f"{kind}_token_id", [])).tolist()
    return [i for i in ids if i is not None]


class PaddingIds:
    """The ids with which the inputs of one model may be padded."""

    def __init__(self, model: Any) -> None:
        from torch import nn

        tables = (part for part in model.modules() if isinstance(part, nn.Embedding))
        self.declared = {table.padding_idx for table in tables} - {None}
        self.declared |= set(configured_ids(model, "pad"))
        # A model without a padding id is usually padded with one of these.
        self.of_real_tokens = set(configured_ids(model, "bos", "eos"))

    def missing_masks(
        self, inputs: Mapping[str, Any], found: Iterable[InputAxis] = ()
    ) -> dict[str, Array]:
        """Return the masks that some inputs need and lack, or refuse if in doubt."""
        masks = {}
        marked = {key for axis in found for key in axis.inputs}
        key = "input_ids" if "input_ids" in inputs else next(iter(inputs))
        has_mask = any(is_declared(name) and "decoder" not in name for name in inputs)
        if not has_mask and key not in marked:
            for is_real in self._real_tokens(inputs[key], DECLARED_MASK):
                masks[DECLARED_MASK] = is_real
        if "decoder_input_ids" in inputs and "decoder_attention_mask" not in inputs:
            ids = inputs["decoder_input_ids"][:, 1:]  # a decoder may start with the pad
            for is_real in self._real_tokens(ids, "decoder_attention_mask"):
                masks["decoder_attention_mask"] = np.insert(is_real, 0, 1, axis=1)
        return masks

    def require_masks(
        self, inputs: Mapping[str, Any], found: Iterable[InputAxis] = ()
    ) -> None:
        """Refuse padded inputs to which no mask can be added."""
        if missing := list(self.missing_masks(inputs, found)):
            raise ValueError(f"The inputs are padded. {way_out(missing[0])}")

    def _real_tokens(self, ids: Any, mask_name: str) -> Iterator[Array]:
        """Yield the mask of ids that are padded with an id of its own."""
        if not _is_table_of_integers(ids):
            return
        ids = unwrap(ids)
        for pad in sorted(self.declared | self.of_real_tokens):
            is_pad = ids == pad
            at_start = np.logical_and.accumulate(is_pad, axis=1)
            at_end = np.logical_and.accumulate(is_pad[:, ::-1], axis=1)[:, ::-1]
            for is_run in (at_end, at_start):
                counts = is_run.sum(axis=1)
                looks_padded = pad in self.declared and (is_run == is_pad).all()
                if not counts.any():
                    continue
                if pad not in self.of_real_tokens:
                    if looks_padded:
                        yield (~is_run).astype(int)
                        return
                elif counts.max() > 2 or (
                    np.ptp(counts) and (looks_padded or counts.max() > 1)
                ):
                    raise ValueError(
                        f"The inputs seem to be padded with the id {pad}, which is "
                        f"also a real token. {way_out(mask_name)}"
                    )


def _is_table_of_integers(values: Any) -> bool:
    return getattr(values, "ndim", 0) == 2 and "int" in str(values.dtype)


class Runs(NamedTuple):
    """The longest stretches of true values in any of some rows."""

    at_start: int
    inside: int
    at_end: int


def longest_runs(flags: Array) -> Runs:
    """Return the longest stretches of a matrix of flags, by where they lie."""
    edges = np.diff(np.pad(flags, [(0, 0), (1, 1)]).astype(np.int8), axis=1)
    starts, stops = (np.nonzero(edges == step)[1] for step in (1, -1))
    is_first, is_last = starts == 0, stops == flags.shape[1]
    kinds = (is_first, ~is_first & ~is_last, is_last)
    return Runs(*(int((stops - starts)[kind].max(initial=0)) for kind in kinds))


def axes_padded_with_zeros(batch: Batch) -> Iterator[InputAxis]:
    """Yield the axes without a marker on which rows end, or start, in runs of zeros."""
    for axis in input_axes(batch):
        key, dim = axis.members[0]
        tensor = batch.tensors[key]
        if axis.markers or tensor.ndim > 3:  # an image may have a blank margin
            continue
        is_zero = (tensor == 0).movedim(dim, 1)
        is_zero = unwrap(is_zero if is_zero.ndim == 2 else is_zero.all(2))
        runs = longest_runs(is_zero)
        *_, second, longest = sorted(runs)
        is_at_one_end = longest > 2 * second + 2 and longest != runs.inside
        if is_at_one_end and np.ptp(is_zero.sum(axis=1)) > 1:
            yield axis


def way_out(mask_name: str = DECLARED_MASK) -> str:
    """Say how to declare padding."""
    return (
        f"Add an input {mask_name!r} that is 1 for real tokens, and 1 everywhere if "
        "there is no padding."
    )
