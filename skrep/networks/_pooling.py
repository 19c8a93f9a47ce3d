"""Reduce a module's output to one row for each input, leaving padding out."""

from collections.abc import Mapping
from inspect import Parameter, signature
from typing import Any

from .._inputs._arrays import is_tensor, unwrap
from .._inputs._options import check_option
from .._math._types import Array

POOLINGS = (None, "mean", "first", "last", "flatten")


def is_packed(output: Any) -> bool:
    """Tell whether a recurrent module has returned a packed sequence."""
    from torch.nn.utils.rnn import PackedSequence

    return isinstance(output, PackedSequence)


def unpack(packed: Any) -> tuple[Any, Any]:
    """Return a packed sequence as (row, position, unit), and its mask."""
    import torch

    padded, lengths = torch.nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
    return padded, (torch.arange(padded.shape[1]) < lengths[:, None]).to(padded.device)


def main_tensor(output: Any) -> Any:
    """Return the output if it is a tensor, else the first tensor in it, else None."""
    if is_packed(output):
        return output
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return next((t for t in map(main_tensor, output) if t is not None), None)
    return output if is_tensor(output) else None


class Pooling:
    """One way to pool the outputs of one model."""

    def __init__(self, how: Any, model: Any) -> None:
        from torch import nn

        self.how = how if callable(how) else check_option(how, "pooling", POOLINGS)
        parts = list(model.modules())
        self.channels = {m.out_channels for m in parts if isinstance(m, nn.Conv1d)}
        sizes = ("out_features", "embedding_dim", "hidden_size")
        self.units = [getattr(m, size, None) for m in parts for size in sizes]

    def __call__(self, output: Any, mask: Any, name: str) -> Array:
        """Return a pooled copy, which later in-place operations cannot reach."""
        import torch

        if output.dtype != torch.float64:
            output = output.float()
        if output.ndim == 1:
            output = output[:, None]
        fits = mask is not None and output.ndim > 2 and output.shape[:2] == mask.shape
        if self.how in ("mean", "first", "last") and output.ndim > 2:
            return unwrap(self._by_position(output, mask, name))
        # Both branches copy.
        output = (
            output.masked_fill(~mask.reshape(*mask.shape, *[1] * (output.ndim - 2)), 0)
            if fits
            else output.clone()
        )
        if callable(self.how):
            pooled = (
                self.how(output, mask) if _takes_mask(self.how) else self.how(output)
            )
            if len(pooled) != len(output):
                raise ValueError(
                    f"pooling gave {len(pooled)} rows for {len(output)} inputs."
                )
            return unwrap(pooled)
        return unwrap(output if self.how is None else output.flatten(1))

    def _by_position(self, output: Any, mask: Any, name: str) -> Any:
        import torch

        if output.ndim > 3 or self._has_channels_first(output, name):
            output = output.flatten(2).transpose(1, 2)
        if mask is None:
            return (
                output.mean(1)
                if self.how == "mean"
                else output[:, -(self.how == "last")].clone()
            )
        if mask.shape != output.shape[:2]:
            raise ValueError(
                f"Layer {name!r} has {output.shape[1]} positions, which a mask of "
                f"shape {tuple(mask.shape)} does not describe. Pass a function as "
                "pooling."
            )
        if not mask.any(dim=1).all():
            raise ValueError("A row of inputs is all padding, so it cannot be pooled.")
        mask = mask.to(output.device)
        if self.how == "mean":
            return output.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(
                1, keepdim=True
            )
        wanted = mask if self.how == "first" else mask.cumsum(1)
        return output[torch.arange(len(output)), wanted.int().argmax(1)]

    def _has_channels_first(self, output: Any, name: str) -> bool:
        """Tell a 1-D convolution's (row, channel, position) from (row, token, unit)."""
        if output.shape[1] not in self.channels:
            return False
        if output.shape[2] in self.units:
            raise ValueError(
                f"Either axis of layer {name!r}, of shape {tuple(output.shape[1:])}, "
                "may be the positions. Pass a function as pooling."
            )
        return True


def _takes_mask(function: Any) -> bool:
    later = list(signature(function).parameters.values())[1:2]
    return any(
        p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        and (p.default is Parameter.empty or "mask" in p.name)
        for p in later
    )
