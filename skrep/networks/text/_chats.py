"""Put chats into a tokenizer's template, and check the roles that are found in them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..._core._types import Array
from ..._inputs._texts import is_chat, with_texts_changed
from ._markup import Markup

# Is put after the last message, to show where that ends. Its space shows any trimming.
END = "skrep0end0 "
NUMBERED_TEXT = re.compile(r"skrep0text(\d+)0x")

# These would make the template give something other than the ids of one whole chat.
RESERVED_OPTIONS = {
    "tokenize",
    "return_dict",
    "return_assistant_tokens_mask",
    "truncation",
    "max_length",
    "tokenizer_kwargs",
}
# With this, a control token in a message is encoded as the text that it is.
SANITIZE = "sanitize_control_tokens"


class Template:
    """A tokenizer's chat template, with the options that a user gives it."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"template_options must be a dict, got {options!r}.")
        self.tokenizer = tokenizer
        self.options = dict(options or {})
        if reserved := sorted(self.options.keys() & RESERVED_OPTIONS):
            raise ValueError(
                f"template_options cannot set {reserved}. To cut or encode chats in "
                "your own way, pass what apply_chat_template returns as the inputs."
            )
        self._sanitizes = self.options.pop(SANITIZE, None)
        if self._sanitizes is None:
            self._sanitizes = getattr(tokenizer, SANITIZE, False)

    @cached_property
    def markup(self) -> Markup:
        """What finds the roles in ids."""
        return Markup(self.tokenizer, self.options)

    def encode(self, chat: Any, name: str) -> Array:
        """Return a chat's ids, up to the point from which the assistant goes on."""
        if not is_chat(chat):
            raise TypeError(
                f"{name} must be a list of dicts with a 'role' and a 'content', got "
                f"{chat!r:.60}."
            )
        _refuse_media(chat, name)
        try:
            ids = self._ids(list(chat))
        except Exception as error:
            error.add_note(f"{name} could not be put into the tokenizer's template.")
            raise
        return np.array(ids, dtype=int)

    def _ids(self, chat: list[Any]) -> list[int]:
        if self._sanitizes:
            encode = partial(
                self.tokenizer.apply_chat_template, chat, return_dict=False
            )
            options = self.options | {"return_tensors": None, "padding": False}
            if encode(**options, **{SANITIZE: True}) != encode(
                **options, **{SANITIZE: False}
            ):
                return encode(**self._ending(chat) | options | {SANITIZE: True})
        text = self._text(chat)
        return self.tokenizer(text, add_special_tokens=False, verbose=False)[
            "input_ids"
        ]

    def _ending(self, chat: list[Any]) -> dict[str, bool]:
        """Return the options that end a chat where the assistant goes on."""
        last = chat[-1]
        if last["role"] != "assistant":
            is_continued = self.options.get("continue_final_message")
            return {"add_generation_prompt": not is_continued}
        is_chosen = "continue_final_message" in self.options or self.options.get(
            "add_generation_prompt"
        )
        if is_chosen or last.get("tool_calls") or last.get("content") is None:
            return {}
        return {"continue_final_message": True}

    def _render(self, chat: Sequence[Any], **defaults: Any) -> str:
        options = defaults | self.options
        return self.tokenizer.apply_chat_template(chat, tokenize=False, **options)

    def _text(self, chat: list[Any]) -> str:
        if "continue_final_message" not in (options := self._ending(chat)):
            return self._render(chat, **options)
        *earlier, last = chat
        content = last["content"]
        # continue_final_message would refuse a reply whose reasoning is laid out anew.
        ending = END if isinstance(content, str) else [{"type": "text", "text": END}]
        marked = {**last, "content": content + ending}
        text, found, rest = self._render([*earlier, marked]).rpartition(END.strip())
        if not found:
            raise ValueError(
                "The template leaves out the last message, so it cannot be continued. "
                "Pass template_options={'continue_final_message': False}."
            )
        is_trimmed = not rest.startswith(" ") and content
        return text.rstrip() if is_trimmed else text

    def tokens_of(self, role: str, chat: Any, ids: Array, name: str) -> Array:
        """Tell which of a chat's ids are a role's, if they hold just its messages."""
        texts: list[tuple[str, Any]] = []

        def numbered(speaker: str, text: Any) -> str:
            texts.append((speaker, text))
            return f"skrep0text{len(texts) - 1}0x"

        outline = [with_texts_changed(message, numbered) for message in chat]
        expected = [text for speaker, text in texts if speaker == role]
        if not expected:
            raise ValueError(
                f"{name} has no message with the role {role!r}, or only empty ones."
            )
        is_spoken = self.markup.tokens_of(role, ids)
        found = self.markup.texts_of(role, ids)
        if self._are_same(found, expected):
            return is_spoken
        # Templates leave out some texts, such as the reasoning of earlier turns.
        numbers = NUMBERED_TEXT.findall(self._render(outline))
        kept = [texts[int(number)] for number in numbers]
        expected = [text for speaker, text in kept if speaker == role]
        if not expected:
            raise ValueError(f"The template leaves out the {role!r} text of {name}.")
        if self._are_same(found, expected):
            return is_spoken
        raise ValueError(
            f"In {name}, the template's markup does not show which text is {role!r}: "
            f"it gives {found!r:.120} for {expected!r:.120}. A message may hold markup "
            "itself, or the template may merge or rewrite messages. Write the chat as "
            "the model gets it, or pass a mask as positions."
        )

    def _are_same(self, found: Sequence[str], expected: Sequence[Any]) -> bool:
        """Compare texts up to spacing, JSON's escapes and the tokenizer's changes."""
        if not all(isinstance(text, str) for text in expected):
            return len(found) == len(expected)  # a tool's result may be any data
        forms = {_squeezed(found), _squeezed([_unescaped(text) for text in found])}
        return _squeezed(expected) in forms or (
            _squeezed([self.markup.as_decoded(text) for text in expected]) in forms
        )


def _refuse_media(chat: Any, name: str) -> None:
    for message in chat:
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            kind = part.get("type", "text") if isinstance(part, Mapping) else "text"
            if kind != "text" and message["role"] != "tool":
                raise ValueError(
                    f"{name} has a part of the type {kind!r}, which a tokenizer cannot "
                    "load. Make batches with the model's processor, and pass them to "
                    "extract_layers with as_given=True."
                )


def _squeezed(texts: Sequence[str]) -> str:
    return "".join("".join(texts).split())


def _unescaped(text: str) -> str:
    with suppress(ValueError):
        return json.loads(f'"{text}"')
    return text
