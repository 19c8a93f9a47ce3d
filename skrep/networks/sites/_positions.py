"""What a ``positions`` argument selects. Only real tokens count, and never padding."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from ..._core._types import Array
from ..._inputs._labels import as_array
from ..._inputs._torch import as_input, evaluating, outermost_hugging_face
from ...exceptions import Caution
from ..running._batch import Batch
from ..running._feed import Feed
from ..running._hooks import experimenting
from ..running._padding import configured_ids
from ..running._tokens import ROLES, SPECIAL_MARK, UNKNOWN_ID, Tokens
from ..running._trace import towers_of
from ..text._chats import Template
from ..text._encode import encode_texts
from ..text._markup import special_ids
from ._choose import choose_sites
from ._images import find_added_tokens, images_in
from ._site import Site

FORMS = (
    "positions must be 'all', 'first', 'last', 'content', 'user', 'assistant', "
    "'system', 'reasoning', 'tool', 'prompt', 'generated', an integer, an integer for "
    "each row, a slice, a mask, a mapping from names to those, or 'each'"
)


class Position:
    """A rule that selects some of each row's tokens."""

    name = "all"
    is_single = False  # whether it selects exactly one in a row
    is_by_row = False  # whether it was given for a certain number of rows

    def select(self, tokens: Tokens, rows: Array) -> Array:
        """Return which places are selected, given the rows' numbers."""
        chosen = tokens.is_real & self._choose(tokens, rows)
        is_empty = ~chosen.any(axis=1)
        if is_empty.any() and not self._may_come_later(tokens):
            raise ValueError(
                f"positions={self.name!r} selects no token of row "
                f"{rows[is_empty][0]}.{self._hint()}"
            )
        return chosen

    def select_without_tokens(self, is_real: Array, site: Site, batch: Batch) -> Array:
        """Do the same for a layer whose positions are not those of any input."""
        return self.select(Tokens(is_real), batch.rows)

    def check_rows(self, n_rows: int) -> None:
        """Refuse a rule that was given row by row, for another number of rows."""

    def _choose(self, tokens: Tokens, rows: Array) -> Array:
        return tokens.is_real

    def _may_come_later(self, tokens: Tokens) -> bool:
        return tokens.is_open

    def _hint(self) -> str:
        return ""


ALL = Position()


class Index(Position):
    """One token by its number, which counts from the end if it is negative.

    In ``generate`` that is the end of the prompt, and -1 also takes each new token.
    """

    is_single = True

    def __init__(self, index: Any, name: str | None = None) -> None:
        self.index = np.asarray(index, dtype=np.int64)  # for all rows, or for each
        self.name = name or ("by row" if self.index.ndim else str(index))
        self.is_by_row = self.index.ndim > 0

    def check_rows(self, n_rows: int) -> None:
        if self.index.ndim and len(self.index) != n_rows:
            raise ValueError(
                f"positions has {len(self.index)} indices for {n_rows} rows. A list "
                "holds one index for each row that the model runs, beams included. For "
                "several positions of every row, pass a mapping such as "
                "{'a': 1, 'b': 2}."
            )

    def _choose(self, tokens: Tokens, rows: Array) -> Array:
        numbers, lengths = tokens.numbers()
        given = self.index[rows] if self.index.ndim else self.index.repeat(len(rows))
        wanted = np.where(given < 0, given + tokens.ends()[:, 0], given)
        is_outside = wanted < 0
        if not tokens.is_open:
            is_outside |= wanted >= lengths[:, 0]
        if is_outside.any():
            i = is_outside.argmax()
            raise ValueError(
                f"positions asks for the index {given[i]}, but row {rows[i]} has only "
                f"{lengths[i, 0]} real positions."
            )
        is_later = (given == -1)[:, None] & (numbers > wanted[:, None])
        return (numbers == wanted[:, None]) | is_later


FIRST_TOKEN = Index(0, "first")
LAST_TOKEN = Index(-1, "last")


class OneOfEach(Index):
    """One of the positions of "each", in rows that must be equally long."""

    def __init__(self, index: int, length: int) -> None:
        super().__init__(index)
        self.length = length

    def _choose(self, tokens: Tokens, rows: Array) -> Array:
        lengths = tokens.is_real.sum(axis=1)
        if (differs := lengths != self.length).any():
            i = differs.argmax()
            raise ValueError(
                f"positions='each' needs rows of one length, but row 0 has "
                f"{self.length} real positions and row {rows[i]} has {lengths[i]}. "
                "Name the positions in a mapping, such as {'second': 1, 'last': -1}."
            )
        return super()._choose(tokens, rows)


class Stretch(Position):
    """The tokens that a slice takes from the list of a row's real ones."""

    def __init__(self, bounds: slice) -> None:
        try:
            bounds.indices(0)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"positions={bounds!r} is no slice of integers."
            ) from error
        self.bounds = bounds
        parts = (bounds.start, bounds.stop, bounds.step)
        self.name = ":".join(
            "" if part is None else str(part) for part in parts
        ).removesuffix(":")

    def _choose(self, tokens: Tokens, rows: Array) -> Array:
        numbers, lengths = tokens.numbers()
        pairs = np.hstack([tokens.ends(), lengths]).tolist()
        ranges = [self._counted_from(end).indices(length) for end, length in pairs]
        start, stop, step = np.transpose(ranges)[..., None]
        is_inside = ((numbers - start) * step >= 0) & ((stop - numbers) * step > 0)
        return is_inside & ((numbers - start) % step == 0)

    def _counted_from(self, end: int) -> slice:
        """Return the bounds, with negative ones counted back from a row's end."""
        start, stop = (
            bound + end if bound is not None and -end <= bound < 0 else bound
            for bound in (self.bounds.start, self.bounds.stop)
        )
        if self.bounds.step is None or self.bounds.step > 0:
            start, stop = (bound and max(bound, 0) for bound in (start, stop))
        return slice(start, stop, self.bounds.step)


class Mask(Position):
    """The tokens that are marked in an array of the shape of the ids."""

    name = "mask"
    is_by_row = True

    def __init__(self, mask: Array) -> None:
        self.mask = mask

    def check_rows(self, n_rows: int) -> None:
        if len(self.mask) != n_rows:
            raise ValueError(
                f"The mask in positions has {len(self.mask)} rows and the inputs have "
                f"{n_rows}, so row {min(n_rows, len(self.mask))} is in only one of "
                "them."
            )

    def _choose(self, tokens: Tokens, rows: Array) -> Array:
        width = tokens.prompt.stop - tokens.prompt.start
        if self.mask.shape[1] != width:
            raise ValueError(
                f"The mask in positions has {self.mask.shape[1]} columns, but row "
                f"{rows[0]} has {width} positions, with its padding."
            )
        chosen = np.zeros_like(tokens.is_real)
        room = chosen[:, tokens.prompt]
        room[:] = self.mask[rows, : room.shape[1]]
        return chosen

    def _may_come_later(self, tokens: Tokens) -> bool:
        return tokens.n_generated < 0


class Phase(Position):
    """The tokens of the prompt, or those that the model has generated."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _choose(self, tokens: Tokens, rows: Array) -> Array:
        is_prompt = np.arange(tokens.n_places) < tokens.prompt.stop
        return is_prompt == (self.name == "prompt")

    def _hint(self) -> str:
        return " Tokens are generated only by generate, or in calls that get a cache."


class Content(Position):
    """The tokens that are neither special nor the first that a decoder reads.

    Of an image, they are the patches.
    """

    name = "content"

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self._added_tokens: dict[Any, dict[int, Array]] = {}  # by the images' shapes
        self.has_tokenizer = tokenizer is not None
        self.special_ids = (
            special_ids(tokenizer)
            if self.has_tokenizer
            else configured_ids(model, "bos", "eos", "pad")
        )

    @cached_property
    def is_decoder(self) -> bool:
        """Whether each token sees only those before it."""
        return looks_only_back(self.model)

    def select_without_tokens(self, is_real: Array, site: Site, batch: Batch) -> Array:
        shapes = tuple(batch.tensors[key].shape[1:] for key in images_in(batch))
        has_text = any(tokens.ids is not None for tokens in batch.tokens.values())
        is_mixed = (
            has_text and len(towers_of(getattr(self.model, "base_model", None))) < 2
        )
        if not shapes or is_mixed:
            return super().select_without_tokens(is_real, site, batch)
        if shapes not in self._added_tokens:
            self._added_tokens[shapes] = find_added_tokens(self.model, batch)
        added = self._added_tokens[shapes]
        n_positions = is_real.shape[1]
        if len(site.position_axes()) > 1:  # a grid has only patches
            return is_real
        if n_positions in added:
            return is_real & ~added[n_positions]
        if added and n_positions not in [(~each).sum() for each in added.values()]:
            raise ValueError(
                f"No experiment tells which of the {n_positions} positions of layer "
                f"{site.name!r} are patches. Pass a slice as positions."
            )
        return is_real

    def _choose(self, tokens: Tokens, rows: Array) -> Array:
        is_special = np.isin(_known_ids(tokens, self), self.special_ids)
        is_decoder = self.is_decoder or tokens.is_of_decoder
        if SPECIAL_MARK in tokens.marks:
            is_special |= tokens.marks[SPECIAL_MARK]
        elif not (self.has_tokenizer or is_decoder):
            raise ValueError(
                "positions='content' needs to know the special tokens. Pass "
                "tokenizer=, or put the tokenizer's special_tokens_mask among the "
                "inputs."
            )
        return ~is_special & (tokens.numbers()[0] >= is_decoder)


class Role(Position):
    """The text of one speaker's messages, without the template's markup."""

    def __init__(self, name: str, template: Template | None) -> None:
        self.name = name
        self.template = template

    def _choose(self, tokens: Tokens, rows: Array) -> Array:
        if f"{self.name}_masks" in tokens.marks:
            return tokens.marks[f"{self.name}_masks"]
        if self.template is None:
            raise ValueError(
                f"positions={self.name!r} needs tokenizer=, whose chat template tells "
                f"the messages apart. Or put {self.name}_masks among the inputs."
            )
        chosen = np.zeros_like(tokens.is_real)
        for row, ids, is_real in zip(
            chosen, _known_ids(tokens, self), tokens.is_real, strict=True
        ):
            row[is_real] = self.template.markup.tokens_of(self.name, ids[is_real])
        return chosen

    def _may_come_later(self, tokens: Tokens) -> bool:
        is_generated = self.name in ("assistant", "reasoning")
        return tokens.is_open and (is_generated or tokens.n_generated < 0)

    def _hint(self) -> str:
        return (
            " It has no such message with text in it, or it is not in the form of the "
            "chat template. A tokenizer's assistant_masks are empty if its template "
            "has no generation tag; pass the chats and tokenizer= in their place."
        )


def _known_ids(tokens: Tokens, position: Position) -> Array:
    if tokens.ids is None or (tokens.ids[tokens.is_real] == UNKNOWN_ID).any():
        raise ValueError(
            f"positions={position.name!r} needs a layer with one position for each "
            "token, and the ids of all the tokens. Embeddings have none, and nor has a "
            "cache that was filled earlier."
        )
    return tokens.ids


@dataclass(frozen=True)
class Selection:
    """A checked ``positions`` argument, with the tokenizer that it may need."""

    positions: Mapping[Any, Position]  # "each" has only `ALL` here
    template: Template | None = None
    has_names: bool = False  # whether each position gives a result of its own
    is_each: bool = False

    def encode(self, inputs: Any) -> Any:
        """Turn texts or chats into a model's inputs; leave others as they are."""
        if self.template is None:
            return inputs
        roles = {
            position.name
            for position in self.positions.values()
            if isinstance(position, Role)
        }
        return encode_texts(inputs, self.template, roles, has_mask=self._has(Mask))

    def check_rows(self, n_rows: int) -> None:
        """Refuse positions that were given row by row, for another number of rows."""
        for position in self.positions.values():
            position.check_rows(n_rows)

    def check_inputs(self, feed: Feed) -> None:
        """Refuse, before any pass, the positions that some row of ids does not have."""
        self.check_rows(feed.n_rows)
        positions = [
            position for position in self.positions.values() if position is not ALL
        ]
        if not (positions and feed.holds_only_tokens):
            return
        for _, batch in feed:
            for position, tokens in product(positions, batch.tokens.values()):
                position.select(tokens, batch.rows)

    def cautions(self, batch: Batch) -> Iterator[Caution]:
        """Yield a caution if a batch marks the assistant's tokens to no effect."""
        is_marked = any(
            "assistant_masks" in tokens.marks for tokens in batch.tokens.values()
        )
        if is_marked and not (self._has(Role) or self._has(Mask)):
            yield Caution(
                "unused_assistant_masks",
                "The inputs have assistant_masks, which are ignored. To select those "
                "tokens, pass positions='assistant'.",
            )

    def _has(self, kind: type) -> bool:
        return any(isinstance(position, kind) for position in self.positions.values())


def check_positions(
    positions: Any, model: Any, tokenizer: Any = None, template_options: Any = None
) -> Selection:
    """Validate a ``positions`` argument."""
    if tokenizer is not None and not hasattr(tokenizer, "all_special_ids"):
        raise TypeError(
            "tokenizer must be a transformers tokenizer, got "
            f"{type(tokenizer).__name__}."
        )
    if tokenizer is None and template_options is not None:
        raise ValueError("template_options needs tokenizer=, whose template they set.")
    template = None if tokenizer is None else Template(tokenizer, template_options)
    if isinstance(positions, str) and positions == "each":
        return Selection({"each": ALL}, template, has_names=True, is_each=True)
    if isinstance(positions, Mapping) and positions:
        if len(set(map(str, positions))) < len(positions):
            raise ValueError("positions has two keys that read the same as text.")
        named = {
            name: _position(given, model, template) for name, given in positions.items()
        }
        return Selection(named, template, has_names=True)
    position = _position(positions, model, template)
    return Selection({position.name: position}, template)


def is_all(positions: Any) -> bool:
    """Tell whether a ``positions`` argument is "all"."""
    return isinstance(positions, str) and positions == "all"


def is_auto(positions: Any) -> bool:
    """Tell whether a ``positions`` argument leaves the choice to skrep."""
    return isinstance(positions, str) and positions == "auto"


def _position(given: Any, model: Any, template: Template | None) -> Position:
    if isinstance(given, slice):
        return Stretch(given)
    if isinstance(given, str):
        fixed = [ALL, FIRST_TOKEN, LAST_TOKEN, Phase("prompt"), Phase("generated")]
        for position in [*fixed, *(Role(role, template) for role in ROLES)]:
            if given == position.name:
                return position
        if given == "content":
            return Content(model, template and template.tokenizer)
    if isinstance(given, list | tuple):
        for i, row in enumerate(given):
            if np.shape(row) != np.shape(given[0]):
                raise ValueError(
                    f"Row {i} of positions has the shape {np.shape(row)}, and row 0 "
                    f"has {np.shape(given[0])}. Pad a mask as the ids are padded."
                )
    values = as_array(given)
    if (
        values.ndim == 2
        and values.dtype.kind in "biu"
        and np.isin(values, (0, 1)).all()
    ):
        return Mask(values != 0)
    if values.ndim < 2 and values.dtype.kind in "iu":
        return Index(values)
    raise ValueError(f"{FORMS}; got {given!r:.80}. A mask has a row for each input.")


def looks_only_back(model: Any) -> bool:
    """Tell whether a model's last layer at a token is blind to the tokens after it."""
    inner = outermost_hugging_face(model)
    if len(inner) == 1:
        (model,) = inner
        if model.config.is_encoder_decoder or model.can_generate():
            return not model.config.is_encoder_decoder
    first, second = (
        Batch({"input_ids" if len(inner) == 1 else "": as_input([ids, ids], model)})
        for ids in ([3, 4, 3, 3], [3, 4, 4, 4])
    )
    with experimenting(), evaluating(model):
        try:
            choice = choose_sites(model, first, None)
            site = [site for site in choice.sites if 1 in site.one_to_one][-1]
        except Exception as error:
            raise ValueError(
                "No experiment on token ids tells whether this model is a decoder. In "
                "place of positions='content', pass a slice or a mask."
            ) from error
        a, b = (
            site.rows_first(choice.survey.read(variant)[site.place], 2)[0].float()
            for variant in (first, second)
        )
    return bool((a - b)[:2].norm() <= 1e-4 * (a - b)[2:].norm())


def is_decoder(feed: Feed) -> bool:
    """Tell whether a model reads ids, and each token only those before it."""
    first = feed.take([0])
    if not (feed.takes_ids and any(t.ids is not None for t in first.tokens.values())):
        return False
    try:
        return looks_only_back(feed.model)
    except ValueError:
        return False
