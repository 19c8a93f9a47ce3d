"""Note what each call of a Hugging Face model's ``generate`` is given, and returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._core._device import is_tensor
from ..._core._types import Array
from ..._inputs._arrays import unwrap
from ..._inputs._labels import as_array
from ..._inputs._torch import outermost_hugging_face, shared_change
from ._tokens import UNKNOWN_ID, Tokens


class Pace(IntEnum):
    """How the passes of a generation go through its texts, from the plainest way."""

    ONE_BY_ONE = 0  # after the prompt, each pass adds the next token of each row
    DRAFTS = 1  # a pass may add several tokens, and a later one may take them back
    BEAMS = 2  # rows change their texts between passes
    UNKNOWN = 3  # a pass does not go on from the last one


class Prompts(NamedTuple):
    """The prompts that a decoder is to continue, with those in a given cache."""

    ids: Array
    is_real: Array

    @property
    def n_places(self) -> int:
        """The number of places in a row."""
        return self.ids.shape[1]

    def repeated(self, n_times: int) -> "Prompts":
        """Return each row several times, as for several samples or beams."""
        return Prompts(*(part.repeat(n_times, axis=0) for part in self))


@dataclass(eq=False)
class Texts:
    """Some texts, which a model may read in several passes."""

    prompts: Prompts | None = None
    tokens: Tokens | None = None  # as of the latest pass
    # Once generate has returned: whether it took back its last pass, and whether it
    # gave other texts than it read.
    has_spare_pass: bool = False
    were_changed: bool = False


@dataclass(eq=False)
class Generation:
    """One call of ``generate``."""

    prompts: Prompts | None
    n_given: int | None  # the ids with which the result starts; None if not known
    knows_padding: bool
    end_ids: Array  # a row is finished once it has generated one of these
    pace: Pace
    # What each part of the model that is followed has read.
    texts: dict[Any, Texts] = field(default_factory=dict)

    def slow_to(self, pace: Pace) -> None:
        """Note that a pass has gone through the texts in a less plain way."""
        self.pace = max(self.pace, pace)

    def compare_with(self, result: Any) -> None:
        """Note where the texts that were returned are not those that were read."""
        sequences = getattr(result, "sequences", result)
        if not is_tensor(sequences) or sequences.ndim != 2:
            return
        for texts in self.texts.values():
            tokens = texts.tokens
            if tokens is None or tokens.ids is None or tokens.n_generated < 1:
                continue
            n_given = tokens.prompt.stop if self.n_given is None else self.n_given
            returned = unwrap(sequences[:, n_given:])
            read = tokens.ids[:, tokens.prompt.stop :]
            is_checked = tokens.is_real[:, tokens.prompt.stop :] & (read != UNKNOWN_ID)
            start = returned[:, : read.shape[1]]
            agree = start.shape == read.shape and (start == read)[is_checked].all()
            # Some devices hear of the end one pass late.
            texts.has_spare_pass = agree and returned.shape == read.shape
            texts.were_changed = texts.prompts is not None and not agree


_generation: ContextVar[Generation | None] = ContextVar("generation", default=None)


def present_generation() -> Generation | None:
    """Return the call of ``generate`` that is running, if any."""
    return _generation.get()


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
    generation = _read_generation(model, args, kwargs)
    if _generation.get() is not None:  # the model drafts for another, or for itself
        generation.slow_to(Pace.DRAFTS)
    token = _generation.set(generation)
    try:
        result = generate(*args, **kwargs)
    finally:
        _generation.reset(token)
    generation.compare_with(result)
    return result


def _read_generation(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Generation:
    given = dict(zip(["inputs", "generation_config"], args, strict=False))
    given |= kwargs

    def option(name: str) -> Any:
        configs = (given.get("generation_config"), model.generation_config)
        values = (getattr(config, name, None) for config in configs)
        return given.get(name, next((v for v in values if v is not None), None))

    def ids_of(name: str) -> Array:
        return as_array([] if option(name) is None else option(name)).ravel()

    end_ids = ids_of("eos_token_id")
    if option("stop_strings") or option("stopping_criteria"):
        end_ids = np.append(end_ids, ids_of("pad_token_id"))
    # Beams are reordered inside the cache, which no pass shows.
    pace = Pace.ONE_BY_ONE if option("num_beams") in (None, 1) else Pace.BEAMS
    if model.config.is_encoder_decoder:
        knows_padding = "decoder_attention_mask" not in given
        return Generation(None, None, knows_padding, end_ids, pace)

    ids, mask = (
        unwrap(table) if getattr(table, "ndim", 0) == 2 else None
        for table in (
            given.get("input_ids", given.get("inputs")),
            given.get("attention_mask"),
        )
    )
    may_be_padded = ids is not None and np.isin(ids, ids_of("pad_token_id")).any()
    knows_padding = mask is not None or not may_be_padded
    prompts = _prompts(ids, given.get("inputs_embeds"), mask)
    n_given = 0 if ids is None else ids.shape[1]
    return Generation(prompts, n_given, knows_padding, end_ids, pace)


def _prompts(ids: Array | None, embeddings: Any, mask: Array | None) -> Prompts | None:
    if embeddings is not None:
        ids = np.full(embeddings.shape[:2], UNKNOWN_ID)
    if ids is None or not ids.size:
        return None
    # Beside a cache the ids may be only the new ones, but the mask covers all.
    is_real = np.ones(ids.shape, dtype=bool) if mask is None else mask != 0
    n_cached = len(is_real[0]) - len(ids[0])
    if n_cached < 0:
        return None
    ids = np.pad(ids, [(0, 0), (n_cached, 0)], constant_values=UNKNOWN_ID)
    return Prompts(ids, is_real)
