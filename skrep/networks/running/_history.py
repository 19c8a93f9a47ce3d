"""Keep track of a text while a model reads it in several passes.

A pass with a cache sees only the new tokens, and often no mask. So skrep notes what
``generate`` was given, and what the earlier passes held.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._core._types import Array
from ..._inputs._arrays import is_tensor, unwrap
from ..._inputs._labels import as_array
from ..._inputs._torch import outermost_hugging_face, shared_change
from ._batch import Batch
from ._call import UNKNOWN_LENGTH, Call
from ._tokens import UNKNOWN_ID, Tokens


class Generation(NamedTuple):
    """What a call of ``generate`` was given."""

    ids: Array | None  # of the prompts, if the decoder reads them
    is_real: Array | None
    knows_padding: bool
    end_ids: Array  # a row is finished once it has generated one of these
    is_plain: bool  # whether each row is one text, which grows by a token in each pass


_generation: ContextVar[Generation | None] = ContextVar("generation", default=None)


@contextmanager
def noting_generations(model: Any) -> Iterator[None]:
    """Wrap the ``generate`` of the Hugging Face models in `model`, for a block."""
    with ExitStack() as stack:
        for inner in outermost_hugging_face(model):
            if hasattr(inner, "generate"):
                wrap = partial(_wrap_generate, inner)
                stack.enter_context(shared_change(("generate", id(inner)), wrap))
        yield


def _wrap_generate(model: Any, undo: ExitStack) -> None:
    attributes = vars(model)
    if "generate" in attributes:
        undo.callback(attributes.update, generate=model.generate)
    else:
        undo.callback(attributes.pop, "generate", None)
    attributes["generate"] = partial(_generate, model, model.generate)


def _generate(
    model: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    token = _generation.set(_read_generation(model, args, kwargs))
    try:
        return generate(*args, **kwargs)
    finally:
        _generation.reset(token)


def _read_generation(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Generation:
    given = dict(zip(["inputs", "generation_config"], args, strict=False)) | dict(
        kwargs
    )

    def option(name: str) -> Any:
        configs = (given.get("generation_config"), model.generation_config)
        values = (getattr(config, name, None) for config in configs)
        return given.get(name, next((own for own in values if own is not None), None))

    def ids_of(name: str) -> Array:
        return (
            np.empty(0, int) if option(name) is None else as_array(option(name)).ravel()
        )

    end_ids = ids_of("eos_token_id")
    if option("stop_strings") or option("stopping_criteria"):
        end_ids = np.append(end_ids, ids_of("pad_token_id"))
    drafts = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
    is_plain = all(option(name) is None for name in drafts) and all(
        option(name) in (None, 1) for name in ("num_beams", "guidance_scale")
    )
    if model.config.is_encoder_decoder:
        knows_padding = "decoder_attention_mask" not in given
        return Generation(None, None, knows_padding, end_ids, is_plain)

    ids, mask = (
        unwrap(own) if getattr(own, "ndim", 0) == 2 else None
        for own in (
            given.get("input_ids", given.get("inputs")),
            given.get("attention_mask"),
        )
    )
    may_be_padded = ids is not None and np.isin(ids, ids_of("pad_token_id")).any()
    knows_padding = mask is not None or not may_be_padded
    return Generation(
        ids, None if mask is None else mask != 0, knows_padding, end_ids, is_plain
    )


class Step(NamedTuple):
    """One pass over some texts."""

    batch: Batch  # its mask marks the real tokens, and its tokens cover all so far
    texts: object  # the same object in all the passes over them
    n_seen: int  # the places that a cache or an earlier pass has had
    knows_padding: bool = True
    is_plain: bool = True  # as in `Generation`
    # For each row, whether the pass ends at a real token, and not within the prompt.
    is_predicting: Array | bool = True


class History:
    """The texts that one part of a model is reading, in one thread."""

    def __init__(self, n_virtual: int, *, is_encoder: bool, is_decoder: bool) -> None:
        self.n_virtual = n_virtual
        # These two tell the halves of an encoder-decoder.
        self.is_encoder = is_encoder
        self.is_decoder = is_decoder
        # The ids that the whole model was called with. A part may get only embeddings.
        self.outer_ids: Any = None
        self._generation: Generation | None = None
        self._tokens: Tokens | None = None
        self._texts = object()

    def advance(self, call: Call) -> Step:
        """Return what is known of the texts once a call has been added to them."""
        if call.ids is None:
            return Step(call.batch, object(), 0)
        generation = None if self.is_encoder else _generation.get()
        new = call.batch.tokens[call.mask]
        earlier = self._continued_by(call, new, generation)
        if earlier is None:
            self._texts = object()
        tokens = self._joined(earlier, call, new, generation)
        self._tokens, self._generation = tokens, generation

        mask = call.batch.tensors[call.mask].new_tensor(
            tokens.is_real[:, tokens.n_cached :]
        )
        batch = Batch(
            call.batch.tensors | {call.mask: mask},
            {**call.batch.tokens, call.mask: tokens},
        )
        return Step(
            batch,
            self._texts,
            tokens.n_cached if earlier is None else earlier.n_places,
            call.knows_padding or (generation is not None and generation.knows_padding),
            generation is None or generation.is_plain,
            tokens.is_real[:, -1:] & (tokens.n_generated >= 0),
        )

    def _continued_by(
        self, call: Call, new: Tokens, generation: Generation | None
    ) -> Tokens | None:
        """Return the tokens of the last pass, if this call goes on from them."""
        earlier = self._tokens
        if earlier is None or generation is not self._generation:
            return None
        if len(earlier.is_real) != len(new.is_real):
            return None
        if generation is None:
            goes_on = call.n_cached in (earlier.n_places, UNKNOWN_LENGTH)
        else:
            goes_on = call.n_cached > 0 or new.n_places == earlier.n_places + 1
        return earlier if goes_on else None

    def _joined(
        self,
        earlier: Tokens | None,
        call: Call,
        new: Tokens,
        generation: Generation | None,
    ) -> Tokens:
        """Lay what each source knows over the texts, with the surest source last."""
        n_cached, n_unseen = call.n_cached, 0 if earlier is None else earlier.n_unseen
        if n_cached == UNKNOWN_LENGTH:
            n_cached = 0 if earlier is None else earlier.n_places
            if earlier is None and generation is None:
                n_unseen = UNKNOWN_LENGTH
        n_places = n_cached + new.n_places
        is_real = np.ones((len(new.is_real), n_places), dtype=bool)
        ids = np.full(is_real.shape, UNKNOWN_ID)

        if earlier is None:
            # Prompt tuning passes its tokens as embeddings, and prefix tuning as a
            # cache.
            n_virtual = self.n_virtual if new.ids is None or n_cached else 0
            n_prompt = n_places
        else:
            n_virtual, n_prompt = earlier.n_virtual, earlier.prompt.stop
            _paste(is_real, earlier.is_real, 0)
            _paste(ids, earlier.ids, 0)
        if generation is not None:
            _paste(is_real, generation.is_real, n_virtual)
            _paste(ids, generation.ids, n_virtual)
            if generation.ids is not None and generation.ids.size:
                n_prompt = n_virtual + generation.ids.shape[1]
        elif n_virtual and is_tensor(self.outer_ids):
            _paste(ids, unwrap(self.outer_ids), max(n_virtual, n_cached))
        if call.given_mask is not None:
            own = call.given_mask[:, -n_places:]
            _paste(is_real, own, n_places - own.shape[1])
        _paste(ids, new.ids, n_cached)

        is_real[:, :n_virtual] = False
        if generation is not None and generation.is_plain:
            is_end = np.isin(ids[:, n_prompt:], generation.end_ids)
            is_real[:, n_prompt:] &= ~np.logical_or.accumulate(is_end, axis=1)
        return Tokens(
            is_real,
            ids,
            marks={} if n_cached else new.marks,
            is_of_decoder=self.is_decoder or new.is_of_decoder,
            n_virtual=n_virtual,
            n_generated=n_places - n_prompt,
            n_cached=n_cached,
            n_unseen=n_unseen,
            is_open=call.has_cache or generation is not None,
        )


def _paste(whole: Array, part: Array | None, start: int) -> None:
    """Write as much of a part as fits. ``generate`` may have repeated each row."""
    if part is not None and len(whole) % len(part) == 0:
        room = whole[:, start : start + part.shape[1]]
        room[:] = part[:, : room.shape[1]].repeat(len(whole) // len(part), axis=0)
