"""Keep track of a text while a model reads it in several passes.

A pass with a cache sees only the new tokens, and often no mask. So skrep notes what
``generate`` was given, and what the earlier passes held.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._core._device import is_tensor
from ..._core._types import Array
from ..._inputs._arrays import unwrap
from ._batch import Batch
from ._call import UNKNOWN_LENGTH, Call
from ._generation import Generation, Pace, Prompts, Texts, present_generation
from ._tokens import UNKNOWN_ID, Tokens


class Step(NamedTuple):
    """One pass over some texts."""

    batch: Batch  # its mask marks the real tokens, and its tokens cover all so far
    texts: Texts  # the same object in all the passes over them
    n_seen: int  # the places that a cache or an earlier pass has had
    knows_padding: bool = True
    pace: Pace = Pace.ONE_BY_ONE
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
        self._texts = Texts()  # those of the user's own calls

    def advance(self, call: Call) -> Step:
        """Return what is known of the texts once a call has been added to them."""
        if call.ids is None:
            return Step(call.batch, Texts(), 0)
        generation = None if self.is_encoder else present_generation()
        new = call.batch.tokens[call.mask]
        if generation is None:
            texts = self._texts if _goes_on(self._texts, call, new) else Texts()
            self._texts = texts
            n_cached = _count_cached(texts, call)
        else:
            texts, n_cached = self._find_in(generation, call, new)
        earlier = texts.tokens
        tokens = self._joined(texts, call, new, n_cached, generation is not None)
        if generation is not None:
            tokens = _in_generation(tokens, texts.prompts, generation)
        texts.tokens = tokens

        mask = call.batch.tensors[call.mask].new_tensor(tokens.is_real[:, n_cached:])
        batch = replace(
            call.batch,
            tensors=call.batch.tensors | {call.mask: mask},
            tokens={**call.batch.tokens, call.mask: tokens},
        )
        return Step(
            batch,
            texts,
            n_cached if earlier is None else earlier.n_places,
            call.knows_padding or (generation is not None and generation.knows_padding),
            Pace.ONE_BY_ONE if generation is None else generation.pace,
            tokens.is_real[:, -1:] & (tokens.n_generated >= 0),
        )

    def _find_in(
        self, generation: Generation, call: Call, new: Tokens
    ) -> tuple[Texts, int]:
        """Return the texts that a pass of ``generate`` reads, and its first place.

        The generation's pace is lowered if the pass does not just add the next token.
        """
        texts = generation.texts.get(self, Texts())
        earlier = texts.tokens
        n_cached = _count_cached(texts, call)
        if earlier is not None and call.has_cache and not n_cached:
            # Some recurrent models keep their state themselves, beside an empty cache.
            is_restart = new.n_places > 1 or _agree(earlier.ids, new.ids)
            n_cached = 0 if is_restart and texts.prompts is None else earlier.n_places
        n_places = n_cached + new.n_places

        if earlier is not None and len(earlier.is_real) == len(new.is_real):
            is_next = n_places <= max(earlier.n_places + 1, earlier.prompt.stop)
            has_beams = generation.pace >= Pace.BEAMS
            is_longer = n_places > earlier.n_places
            repeats = is_longer and (has_beams or _agree(earlier.ids, new.ids))
            if is_next and (n_cached == earlier.n_places or (repeats and not n_cached)):
                return texts, n_cached
            if texts.prompts is not None and (
                earlier.prompt.stop <= n_cached <= earlier.n_places
                or (not n_cached and _agree(texts.prompts.ids, new.ids))
            ):
                generation.slow_to(Pace.DRAFTS)
                return texts, n_cached

        prompts = self._prompts_read_by(generation, n_cached, new)
        if earlier is not None and (n_cached or generation.prompts is not None):
            generation.slow_to(Pace.UNKNOWN)
            return Texts(), n_cached
        if prompts is not None and n_places > self.n_virtual + prompts.n_places:
            generation.slow_to(Pace.DRAFTS)
        generation.texts[self] = Texts(prompts)
        return generation.texts[self], n_cached

    def _prompts_read_by(
        self, generation: Generation, n_cached: int, new: Tokens
    ) -> Prompts | None:
        """Return what ``generate`` was given, unless its first pass has other texts."""
        prompts = generation.prompts
        if prompts is None or len(new.is_real) % len(prompts.ids):
            return None
        prompts = prompts.repeated(len(new.is_real) // len(prompts.ids))
        if new.ids is None:  # a model may put an image's embeddings first
            fits = n_cached + new.n_places <= self.n_virtual + prompts.n_places
        else:
            fits = _agree(prompts.ids[:, max(n_cached - self.n_virtual, 0) :], new.ids)
        return prompts if fits else None

    def _joined(
        self, texts: Texts, call: Call, new: Tokens, n_cached: int, is_generating: bool
    ) -> Tokens:
        """Lay what each source knows over the texts, with the surest source last."""
        earlier, prompts = texts.tokens, texts.prompts
        n_unseen = 0 if earlier is None else earlier.n_unseen
        if call.n_cached == UNKNOWN_LENGTH and earlier is None and not is_generating:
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
            # The places past the cache held drafts, or are read again.
            _paste(is_real, earlier.is_real[:, : n_cached or n_prompt], 0)
            _paste(ids, earlier.ids, 0)
        if prompts is not None:
            _paste(is_real, prompts.is_real, n_virtual)
            _paste(ids, prompts.ids, n_virtual)
            n_prompt = n_virtual + prompts.n_places
        elif n_virtual and is_tensor(self.outer_ids) and not is_generating:
            _paste(ids, unwrap(self.outer_ids), max(n_virtual, n_cached))
        if call.given_mask is not None:
            mask = call.given_mask[:, -n_places:]
            _paste(is_real, mask, n_places - mask.shape[1])
        _paste(ids, new.ids, n_cached)

        is_real[:, :n_virtual] = False
        return Tokens(
            is_real,
            ids,
            marks={} if n_cached else new.marks,
            is_of_decoder=self.is_decoder or new.is_of_decoder,
            n_virtual=n_virtual,
            n_generated=n_places - n_prompt,
            n_cached=n_cached,
            n_unseen=n_unseen,
            is_open=call.has_cache or is_generating,
        )


def _goes_on(texts: Texts, call: Call, new: Tokens) -> bool:
    """Tell whether a user's own call has the cache that the last one left."""
    earlier = texts.tokens
    if earlier is None or len(earlier.is_real) != len(new.is_real):
        return False
    return call.n_cached in (earlier.n_places, UNKNOWN_LENGTH)


def _count_cached(texts: Texts, call: Call) -> int:
    if call.n_cached != UNKNOWN_LENGTH:
        return call.n_cached
    return 0 if texts.tokens is None else texts.tokens.n_places


def _agree(known: Array | None, new: Array | None) -> bool:
    """Tell whether two sets of texts start alike, as far as their ids are known."""
    if known is None or new is None:
        return True
    known, new = known[:, : new.shape[1]], new[:, : known.shape[1]]
    return bool(((known == new) | (known == UNKNOWN_ID)).all())


def _in_generation(
    tokens: Tokens, prompts: Prompts | None, generation: Generation
) -> Tokens:
    """End each row at its end token, and count the real tokens of its whole prompt."""
    is_real = tokens.is_real.copy()
    generated = slice(tokens.prompt.stop, None)
    if generation.pace < Pace.BEAMS and tokens.ids is not None:
        is_end = np.isin(tokens.ids[:, generated], generation.end_ids)
        is_real[:, generated] &= ~np.logical_or.accumulate(is_end, axis=1)
    lengths = is_real[:, tokens.prompt].sum(axis=1, keepdims=True)
    if prompts is not None and tokens.n_generated < 0:  # it is read in chunks
        lengths += prompts.is_real[:, tokens.n_generated :].sum(axis=1, keepdims=True)
    return replace(tokens, is_real=is_real, prompt_lengths=lengths)


def _paste(whole: Array, part: Array | None, start: int) -> None:
    """Write as much of a part as fits."""
    if part is not None and len(whole) == len(part):
        room = whole[:, start : start + part.shape[1]]
        room[:] = part[:, : room.shape[1]]
