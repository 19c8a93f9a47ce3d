"""Record layers while a user calls a model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core._memory import check_memory
from .._core._types import Array
from .._inputs._arrays import unwrap
from .._inputs._torch import is_module, uncompiled
from ..exceptions import Caution, warn_of
from .running._generation import Texts
from .running._tokens import Tokens
from .sites._follower import Block, Visit, following
from .sites._names import result_name
from .sites._pooling import by_position, real_places, selected
from .sites._positions import Position, Role, Selection, check_positions
from .sites._reader import SiteValues

# Stands for the place of a position that is no token.
NO_PLACE = -1


@contextmanager
def watch(
    model: Any,
    layers: Any = None,
    *,
    positions: Any = "all",
    tokenizer: Any = None,
    template_options: Mapping[str, Any] | None = None,
    layout: str | Mapping[str, str] | None = None,
) -> Iterator[Mapping[Any, list[Array]]]:
    """Record layers in every forward pass inside a ``with`` block.

    In ``generate`` each token is recorded once, with a cache or without. The last new
    token has no activations, since the model never reads it. Nor are there any for a
    token that ends a row, or for the padding after it.

    Parameters
    ----------
    model : torch module
        Call it, or its ``generate``, inside the block.
    layers : str or list of str, default=None
        As in `extract_layers`.
    positions : str, int, array, slice or mapping, default="all"
        As in `extract_layers`. "generated" gives the new tokens, and "prompt" the
        others. "last" gives the last token of the prompt and then each new one.
    tokenizer : transformers tokenizer, default=None
        Tells which ids are special, and where the messages of a chat are.
    template_options : dict, default=None
        Options of the tokenizer's chat template, as in `extract_layers`.
    layout : str or mapping of layer to str, default=None
        As in `extract_layers`. With it, no trial pass takes your call apart.

    Yields
    ------
    mapping of name to list of ndarray of shape (n_tokens, n_units)
        For each layer, an array for each row; the rows of later calls follow. It can
        also be read inside the block, and while ``generate`` runs.

    See Also
    --------
    extract_layers : Runs the model for you, and checks each row against itself alone.
    intervene : Edits a layer in the same way.

    Examples
    --------
    >>> import torch
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> from skrep import watch
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=2)).eval()
    >>> prompt = torch.tensor([[5, 6]])
    >>> with watch(model, "hidden_1", positions="generated") as seen:
    ...     _ = model.generate(prompt, min_new_tokens=4, max_new_tokens=4)
    >>> [row.shape for row in seen["hidden_1"]]
    [(3, 12)]
    """
    if not is_module(model):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}.")
    model = uncompiled(model)
    selection = check_positions(positions, model, tokenizer, template_options)
    seen = Recording(selection)
    block = Block(model, layers, layout, selection, seen._prepare, is_editing=False)
    with following(block)():
        yield seen
    if not seen:
        caution = Caution(
            "never_watched",
            "No layer was recorded. Inside the block, call model(...) or its generate, "
            "and not its forward.",
        )
        warn_of([caution], stacklevel=3)


class Piece(NamedTuple):
    """What one pass has given of one row."""

    values: Array  # (n_tokens, n_units)
    places: Array  # of those tokens in their text


def _kept_places(texts: Texts, position: Position | None) -> Array | None:
    """Return the places that still count, now that more of some texts is known."""
    if texts.were_changed:
        raise ValueError(
            "generate returned other texts than its passes read, so watch cannot tell "
            "their tokens. Generate first, and then watch the model read the result."
        )
    tokens = texts.tokens
    if tokens is None or not tokens.is_open:
        return None
    is_kept = np.ones_like(tokens.is_real)
    if isinstance(position, Role):  # the first tokens of markup look like text
        is_kept = position.select(tokens, np.arange(len(is_kept)))
    is_kept[:, -1] &= not texts.has_spare_pass
    return is_kept


class Recording(Mapping[Any, list[Array]]):
    """The activations that `watch` has seen so far."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        # For each layer, the number of rows in each set of texts that has reached it.
        self._n_rows: dict[str, dict[Texts, int]] = defaultdict(dict)
        # For each result, the pieces of each row, by its set of texts and its number.
        self._pieces: dict[Any, dict[tuple[Texts, int], list[Piece]]] = {}
        self._origins: dict[Any, tuple[str, Any]] = {}  # each one's layer and position
        self._n_bytes = 0

    def __getitem__(self, name: Any) -> list[Array]:
        pieces = self._pieces[name]
        first = next(iter(pieces.values()))[0]
        nothing = [Piece(first.values[:0], first.places[:0])]
        layer, position = self._origins[name]
        rows = []
        for texts, n_rows in self._n_rows[layer].copy().items():
            is_kept = _kept_places(texts, self._selection.positions.get(position))
            for row in range(n_rows):
                columns = zip(*pieces.get((texts, row), nothing), strict=True)
                values, places = map(np.concatenate, columns)
                if is_kept is not None and (places != NO_PLACE).all():
                    values = values[is_kept[row, places]]
                rows.append(values)
        return rows

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._pieces))

    def __len__(self) -> int:
        return len(self._pieces)

    def __repr__(self) -> str:
        return f"Recording of {list(self)}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _prepare(self, visit: Visit) -> None:
        visit.writer.add_reader(
            visit.hooks, visit.step.batch, partial(self._record, visit)
        )

    def _record(self, visit: Visit, reading: SiteValues) -> None:
        texts = visit.step.texts
        self._n_rows[visit.name][texts] = len(reading.tensor)
        values, _ = by_position(reading)
        site = reading.site
        is_real = real_places(site, reading.tensor, reading.mask)
        tokens = None
        places = np.full(is_real.shape, NO_PLACE)
        if visit.is_on_tokens(site) and (
            tokens := site.tokens_in(reading.batch, is_real)
        ):
            places = tokens.placed(np.indices(tokens.is_real.shape)[1], is_real)
        elif visit.has_last_token_only(site) and texts.tokens is not None:
            places[:] = texts.tokens.n_places - 1
        for position, is_chosen in self._chosen(visit, reading, is_real, tokens):
            name = result_name(visit.name, *[position] * self._selection.has_names)
            self._origins[name] = visit.name, position
            found = unwrap(values[values.new_tensor(is_chosen).bool()])
            self._n_bytes += found.nbytes
            check_memory(
                self._n_bytes,
                "Keeping what watch has seen",
                "Watch fewer layers or positions",
            )
            by_row = np.split(found, is_chosen.sum(axis=1).cumsum()[:-1])
            pieces = self._pieces.setdefault(name, {})
            for row, of_row in enumerate(by_row):
                piece = Piece(of_row, places[row, is_chosen[row]])
                pieces.setdefault((texts, row), []).append(piece)

    def _chosen(
        self, visit: Visit, reading: SiteValues, is_real: Array, tokens: Tokens | None
    ) -> Iterator[tuple[Any, Array]]:
        """Yield each position's name, and its places that no earlier pass has had."""
        site = reading.site
        n_seen = 0 if tokens is None else visit.step.n_seen
        tokens = tokens or Tokens(is_real)
        is_new = tokens.placed(
            tokens.is_real & (np.arange(tokens.n_places) >= n_seen), is_real
        )
        if visit.has_last_token_only(site):
            is_new &= visit.step.is_predicting
        elif site.one_to_one and not visit.is_on_tokens(site) and visit.step.n_seen:
            return  # without a cache, each pass repeats the encoder's positions
        if self._selection.is_each:
            numbers = tokens.placed(tokens.numbers()[0], is_real)
            for number in np.unique(numbers[is_new]).tolist():
                yield number, is_new & (numbers == number)
            return
        for name, position in self._selection.positions.items():
            yield (
                name,
                is_new
                & real_places(site, reading.tensor, selected(reading, [position]).mask),
            )
