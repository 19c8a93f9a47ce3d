"""Read a call that a user makes to a model, so that experiments can repeat it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import signature
from typing import Any

from ..._core._device import is_tensor
from ..._core._types import Array
from ..._inputs._torch import is_hugging_face
from ._batch import Batch, input_axes, is_declared
from ._markers import MarkerSearch
from ._nested import main_tensor, map_tensors
from ._places import Runner, has_two_orders
from ._tokens import MARKS

# Arguments of Hugging Face models that only make sense beside a cache.
POSITION_ARGUMENTS = ("position_ids", "cache_position")
RECURRENT_STATES = ("state", "mems", "cache_params")

# Masks between pairs of positions, which have no rows even if they are as long.
PAIR_MASKS = ("mask", "attn_mask", "src_mask", "tgt_mask", "memory_mask")

# Stands for the length of a recurrent state, which does not say how much it has read.
UNKNOWN_LENGTH = 2**40

# Experiments shorten an input, so they need a few tokens.
MIN_TOKENS = 4


class Call:
    """The arguments of one forward pass, with those that have rows as a batch."""

    def __init__(
        self, module: Any, args: Any, kwargs: Any, positions_first: bool
    ) -> None:
        names = [
            parameter.name
            for parameter in signature(module.forward).parameters.values()
            if parameter.kind != parameter.VAR_POSITIONAL
        ]
        keys = [*names, *(f"argument {i}" for i in range(len(args)))][: len(args)]
        self.positional = keys
        self.arguments = dict(zip(keys, args, strict=True)) | dict(kwargs)
        self.positions_first = positions_first
        # The keys of the token ids and their mask, for a Hugging Face text model.
        self.ids: str | None = None
        self.mask = "attention_mask"
        self.has_cache = False
        self.n_cached = 0  # the places in that cache
        self.given_mask: Array | None = None  # it may cover those places too
        self._marks = {key: self.arguments.pop(key) for key in MARKS if key in kwargs}
        n_logits = self.arguments.get("logits_to_keep")
        self.keeps_last_logits = isinstance(n_logits, int) and n_logits > 0
        self.knows_padding = True
        self.has_given_mask = True
        if is_hugging_face(module):
            self._set_cache_aside()

        tensors = {
            key: tensor.detach()
            for key, tensor in self._named_tensors().items()
            if tensor.ndim and not (key in PAIR_MASKS and _is_square(tensor))
        }
        self.transposed = _with_positions_first(tensors) if positions_first else set()
        tensors |= {key: tensors[key].transpose(0, 1) for key in self.transposed}
        masks = [key for key in tensors if is_declared(key)]
        first = self.ids or next(iter([*masks, *tensors]), None)
        rows = {k: t for k, t in tensors.items() if len(t) == len(tensors[str(first)])}
        others = [tensor for key, tensor in tensors.items() if key not in rows]
        # Whether its rows cannot be told from its tensors' first axes.
        self.is_packed = self._has_media(module) or (
            not masks and _is_graph(list(rows.values()), others)
        )
        self.batch = Batch(rows).with_tokens(self._marks)

    def mark_padding(self, search: MarkerSearch) -> None:
        """Let the batch know which of its inputs mark padding."""
        if not self.is_packed and (found := search.marked(self.batch).found):
            self.batch = replace(self.batch, found=found).with_tokens(self._marks)

    def _has_media(self, module: Any) -> bool:
        """Tell whether a decoder gets images or sounds in the place of some tokens."""
        if self.ids is None or module.config.is_encoder_decoder:
            return False
        if module.config.get_text_config() is module.config:
            return False
        return any(
            isinstance(value, Mapping)
            or (is_tensor(tensor := main_tensor(value)) and tensor.is_floating_point())
            for key, value in self.arguments.items()
            if key not in (self.ids, self.mask)
        )

    def _set_cache_aside(self) -> None:
        """Describe the new tokens alone, and count those that came before."""
        import torch

        for key, value in self.arguments.items():
            if hasattr(value, "get_seq_length"):
                self.has_cache = True
                self.n_cached = int(value.get_seq_length())
            elif key == "past_key_values" and isinstance(value, tuple) and value:
                self.has_cache = True
                self.n_cached = value[0][0].shape[-2]
            elif key in RECURRENT_STATES and value is not None:
                self.has_cache = True
                self.n_cached = UNKNOWN_LENGTH
            elif key not in POSITION_ARGUMENTS:
                continue
            self.arguments[key] = None

        for key in ("decoder_input_ids", "input_ids", "inputs_embeds"):
            if self.ids is None and is_tensor(self.arguments.get(key)):
                self.ids = key
        if self.ids is None:
            return
        if self.ids == "decoder_input_ids":
            self.mask = "decoder_attention_mask"
        ids = self.arguments[self.ids]
        mask: Any = self.arguments.get(self.mask)
        if not (is_tensor(mask) and mask.ndim == 2):
            self.has_given_mask = mask is not None
            self.knows_padding = mask is None
            mask = ids.new_ones(ids.shape[:2], dtype=torch.long)
        else:
            n_places = self.n_cached + ids.shape[1]
            if not mask[:, n_places:].any():  # it may be as long as a static cache
                mask = mask[:, :n_places]
            self.given_mask = mask.numpy(force=True) != 0
            if self.n_cached and mask.shape[1] > ids.shape[1]:
                self.n_cached = mask.shape[1] - ids.shape[1]
                mask = mask[:, -ids.shape[1] :]
        self.arguments[self.mask] = mask

    def _named_tensors(self) -> dict[str, Any]:
        tensors: dict[str, Any] = {}

        def keep(key: str, tensor: Any) -> Any:
            tensors[_unused(key, tensors)] = tensor
            return tensor

        map_tensors(self.arguments, keep)
        return tensors

    def with_tensors(self, new: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the call's args and kwargs, with some of their tensors replaced."""
        used: dict[str, Any] = {}

        def swap(key: str, tensor: Any) -> Any:
            key = _unused(key, used)
            used[key] = new.get(key, tensor)
            return used[key]

        kwargs = map_tensors(self.arguments, swap)
        args = [kwargs.pop(key) for key in self.positional]
        return args, kwargs

    def sample(self) -> Batch:
        """Return the batch, with too few tokens repeated."""
        for axis in input_axes(self.batch):
            is_text = self.ids is not None and axis.mask == self.mask
            if is_text and self.batch.size(axis) < MIN_TOKENS:
                return self.batch.changed(
                    axis, lambda tensor, dim: tensor.repeat_interleave(MIN_TOKENS, dim)
                )
        return self.batch


class CallRunner(Runner):
    """Repeats a user's call to one part of a model, for other rows."""

    def __init__(self, model: Any, part: str, call: Call) -> None:
        super().__init__(model, part)
        self.call = call

    def _has_positions_first(self, key: str, tensor: Any) -> bool:
        return key in self.call.transposed

    def takes(self, key: str) -> bool:
        """Tell whether an input is passed on, as all of the user's own are."""
        return True

    accepts = takes

    def _call(self, tensors: Mapping[str, Any]) -> Any:
        args, kwargs = self.call.with_tensors(tensors)
        return self.entry(*args, **kwargs)


def _with_positions_first(tensors: Mapping[str, Any]) -> set[str]:
    """Return the inputs that have their rows second, if the first sequence has."""
    keys = [key for key, tensor in tensors.items() if has_two_orders(key, tensor)]
    return {key for key in keys if tensors[key].shape[1] == tensors[keys[0]].shape[1]}


def _is_graph(rows: Sequence[Any], others: Sequence[Any]) -> bool:
    """Tell whether a call has no tensors, or indices that may point at its rows."""
    import torch

    if not rows or any(t.layout != torch.strided for t in (*rows, *others)):
        return True
    has_nodes = rows[0].ndim == 2 and rows[0].is_floating_point()
    return any(
        tensor.dtype in (torch.int32, torch.int64)
        and (has_nodes or (tensor.ndim == 2 and 2 in tensor.shape and len(tensor) > 1))
        for tensor in others
    )


def _is_square(tensor: Any) -> bool:
    return tensor.ndim == 2 and tensor.shape[0] == tensor.shape[1]


def _unused(key: str, taken: Mapping[str, Any]) -> str:
    return f"{key} {len(taken)}" if key in taken else key
