"""Find the tokens of each message in a chat, whatever its template."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..._core._types import Array

# Stands in for a message, to show where a template puts it.
STAND_IN = "skrep0message0goes0here"

# Chats that show all of a template's markup, and whether each asks for a reply.
SAMPLE_CHATS = (
    (["user", "assistant", "user", "assistant"], False),
    (["user"], True),
    (["system", "user", "assistant"], False),
    (["user"], False),
)


class EncodedChat(NamedTuple):
    """A chat's token ids, and for some roles which of them hold that role's text."""

    ids: list[int]
    marks: dict[str, Array]


def is_chat(row: Any) -> bool:
    """Tell whether one input is a list of messages."""
    is_list = isinstance(row, list | tuple | np.ndarray) and len(row) > 0
    return is_list and all(isinstance(own, Mapping) and "role" in own for own in row)


def special_ids(tokenizer: Any) -> list[int]:
    """Return the ids of the tokens that stand for no text."""
    added = tokenizer.added_tokens_decoder
    ids = {
        *tokenizer.all_special_ids,
        *(i for i, token in added.items() if token.special),
    }
    if tokenizer.unk_token_id not in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        ids.discard(tokenizer.unk_token_id)
    return sorted(ids)


def require_offsets(tokenizer: Any) -> None:
    """Refuse a tokenizer that does not say which characters a token holds."""
    if not getattr(tokenizer, "is_fast", False):
        raise TypeError(
            "tokenizer must be a fast transformers tokenizer, which gives offsets."
        )


def encode_chat(
    tokenizer: Any,
    chat: Any,
    roles: Collection[str],
    name: str,
    asks_for_reply: bool | None = None,
) -> EncodedChat:
    """Apply the template. By default it asks for a reply, unless one ends the chat."""
    if not is_chat(chat):
        raise TypeError(
            f"{name} must be a list of dicts with a 'role' and a 'content', got "
            f"{chat!r:.60}."
        )
    chat = list(chat)
    if asks_for_reply is None:
        asks_for_reply = chat[-1]["role"] != "assistant"
    render = partial(
        tokenizer.apply_chat_template,
        tokenize=False,
        add_generation_prompt=asks_for_reply,
    )
    try:
        text = render(chat)
    except Exception as error:
        error.add_note(f"{name} could not be put into the tokenizer's chat template.")
        raise
    if roles:
        require_offsets(tokenizer)
    encoded = tokenizer(
        text,
        add_special_tokens=False,
        return_offsets_mapping=bool(roles),
        verbose=False,
    )

    marks = {}
    for role in roles:
        numbers = [i for i, message in enumerate(chat) if message["role"] == role]
        if not numbers:
            raise ValueError(f"{name} has no message with the role {role!r}.")
        spans = [_span_of_message(render, chat, i, text, name) for i in numbers]
        marks[role] = _overlapping(
            np.reshape(encoded["offset_mapping"], (-1, 2)), spans
        )
    return EncodedChat(encoded["input_ids"], marks)


def _span_of_message(
    render: Callable[[Any], str], chat: list[Any], number: int, text: str, name: str
) -> tuple[int, int]:
    """Return where a message lies, from what changes when it alone is replaced."""
    content = chat[number].get("content")
    if not content:
        return 0, 0
    other = chat.copy()
    other[number] = {**chat[number], "content": _with_stand_in(content)}
    before, *rest = render(other).split(STAND_IN)
    if not rest:  # the template leaves the message out
        return 0, 0
    start = _count_shared(before, text)
    stop = len(text) - _count_shared(rest[-1][::-1], text[start:][::-1])
    if len(rest) == 1 and start + len(text) - stop == len(before) + len(rest[0]):
        return start, stop
    # The markup itself depends on the message, as it may on a model's reasoning.
    if isinstance(content, str) and text[start:stop].count(content.strip()) == 1:
        start = text.index(content.strip(), start)
        return start, start + len(content.strip())
    raise ValueError(
        f"{name}: the template repeats or rewrites message {number}, so its tokens "
        "cannot be found. Pass a mask as positions."
    )


def _count_shared(a: str, b: str) -> int:
    """Return the number of characters with which two texts start alike."""
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y),
        min(len(a), len(b)),
    )


def _with_stand_in(content: Any) -> Any:
    """Return the stand-in in the form of a message, which may be a list of parts."""
    return (
        STAND_IN if isinstance(content, str) else [{"type": "text", "text": STAND_IN}]
    )


def _overlapping(offsets: Array, spans: Iterable[tuple[int, int]]) -> Array:
    """Tell which tokens hold a character of some span."""
    found = np.zeros(len(offsets), dtype=bool)
    for start, stop in spans:
        if start < stop:
            found |= (offsets[:, 0] < stop) & (offsets[:, 1] > start)
    return found


class Markup:
    """What a template puts between messages, by which they are found in bare ids."""

    def __init__(self, tokenizer: Any) -> None:
        require_offsets(tokenizer)
        self.tokenizer = tokenizer
        self.special_ids = special_ids(tokenizer)
        # For each stretch of markup, the role whose text follows it, or None.
        self.roles: dict[str, str | None] = {}
        for roles, asks_for_reply in SAMPLE_CHATS:
            try:
                self._learn(roles, asks_for_reply)
            except Exception:
                if "system" not in roles:  # some templates refuse that role
                    raise
        longest_first = sorted(self.roles, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)))
        # Each layer of a pass asks about the same rows.
        self.spoken_by = lru_cache(maxsize=256)(self._spoken_by)

    def _learn(self, roles: list[str], asks_for_reply: bool) -> None:
        chat = [{"role": role, "content": "a"} for role in roles]
        ids, marks = encode_chat(
            self.tokenizer, chat, set(roles), "A chat", asks_for_reply
        )
        markup = ""
        for i, piece in enumerate(self._pieces(ids)):
            speaker = next((role for role in marks if marks[role][i]), None)
            if speaker is None:
                markup += piece
                continue
            if markup.strip():
                self.roles.setdefault(markup, speaker)
            markup = ""
        if markup.strip():
            self.roles.setdefault(markup, "assistant" if asks_for_reply else None)

    def _pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the text that each token adds; none if it starts a split character."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self.tokenizer.backend_tokenizer, i) or "" for i in ids]

    def _spoken_by(self, role: str, data: bytes, dtype: Any) -> Array:
        """Tell which tokens are a role's. Markup or a special token ends a message."""
        ids = np.frombuffer(data, dtype)
        pieces = self._pieces(ids.tolist())
        text = "".join(pieces)
        lengths = np.array([len(piece) for piece in pieces], dtype=int)
        starts = lengths.cumsum() - lengths
        offsets = np.column_stack([starts, starts + np.maximum(lengths, 1)])
        matches = list(self.pattern.finditer(text))
        # A text that ends inside a character has a token past its end.
        ends = np.array(
            [
                *(own.start() for own in matches),
                *starts[np.isin(ids, self.special_ids)],
                len(text) + 1,
            ]
        )
        spans = [
            (own.end(), ends[ends >= own.end()].min())
            for own in matches
            if self.roles[own.group()] == role
        ]
        return _overlapping(offsets, spans)
