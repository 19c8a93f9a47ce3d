"""Read a torch model's layers batch by batch, and select, split and pool them."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._core._progress import progress
from .._core._types import Array
from .._inputs._arrays import unwrap
from .._study.reports._tables import listing
from ..exceptions import Caution, warn_of
from ._store import Part
from .running._batch import Batch
from .running._feed import Feed
from .running._limits import padding_cautions
from .sites._heads import count_parts
from .sites._pooling import (
    by_position,
    pool,
    positions_by_site,
    real_places,
    selected,
    widened,
)
from .sites._positions import Position, Selection
from .sites._reader import Reader, SiteValues
from .twins._torch_twin import calibrate

# A first token that is this many times as long as the usual one outweighs it in a mean.
MAX_FIRST_TOKEN_LENGTH = 5


class TorchLayers:
    """One extraction. It must be used inside `evaluating`."""

    def __init__(
        self,
        model: Any,
        layers: Any,
        layout: Any,
        selection: Selection,
        pooling: Any,
        split: str | int | None,
    ) -> None:
        self.model = model
        self.layers = layers
        self.layout = layout
        self.selection = selection
        self.pooling = pooling
        self.split = split
        # With "tokens", the number of rows from each input.
        self.n_tokens: list[int] = []
        self._positions: Mapping[str, Mapping[Any, Position]] = {}
        self._n_parts: dict[str, int] = {}
        self._first_tokens = FirstTokens()

    def parts(self, feed: Feed, verbose: bool) -> Iterator[Part]:
        """Yield the rows of the result."""
        self.selection.check_rows(feed.n_rows)
        calibrate(self.model, feed)
        reader = None
        given: set[str] = set()
        for start, batch in progress(feed, verbose, "Extracting", feed.n_batches):
            cautions = [
                *padding_cautions(self.model, batch),
                *self.selection.cautions(batch),
            ]
            warn_of([own for own in cautions if own.code not in given], stacklevel=6)
            given.update(own.code for own in cautions)
            if reader is None or reader.is_outgrown_by(batch):
                reader = self._open_reader(batch)
            parts = [
                (rows, dict(ChainMap(*reversed(by_site.values()))))
                for rows, by_site in reader.read(batch, partial(self._pool, batch))
            ]
            if self.pooling == "tokens":
                yield None, self._tokens_in_order(parts)
            else:
                yield from ((start + rows, found) for rows, found in parts)
        warn_of(self._first_tokens.cautions(), stacklevel=6)

    def _open_reader(self, batch: Batch) -> Reader:
        reader = Reader(self.model, batch, self.layers, self.layout)
        self._positions = self._positions or positions_by_site(
            reader, batch, self.selection
        )
        if self.split is not None:
            self._n_parts = {
                site.name: count_parts(site, reader.choice.trace, self.split)
                for site in reader.sites
            }
        return reader

    def _pool(self, batch: Batch, reading: SiteValues) -> dict[Any, Any]:
        """Return each result of one site under its name."""
        layer = reading.site.name
        reading = reading._replace(tensor=widened(reading.tensor))
        found: dict[Any, Any] = {}
        for name, position in self._positions[layer].items():
            chosen = selected(reading, [position])
            how = self.pooling
            if position.is_single and how in (None, "flatten", "mean"):
                how = "first"
            elif how == "mean":
                self._first_tokens.look_at(reading, chosen)
            names = (name,) if self.selection.has_names else ()
            if self.split is None:
                found[(layer, *names) if names else layer] = pool(chosen, batch, how)
                continue
            for head, units in enumerate(chosen.tensor.chunk(self._n_parts[layer], -1)):
                found[layer, head, *names] = pool(
                    chosen._replace(tensor=units), batch, how
                )
        return found

    def _tokens_in_order(
        self, parts: Sequence[tuple[Array, dict[Any, list[Any]]]]
    ) -> dict[Any, Any]:
        """Join a batch's tokens, input by input, and note their counts."""
        import torch

        order = np.concatenate([rows for rows, _ in parts]).argsort()
        layers = {}
        counts = {}
        for name in parts[0][1]:
            by_input = [tokens for _, found in parts for tokens in found[name]]
            layers[name] = torch.cat([by_input[i] for i in order])
            counts[name] = [len(by_input[i]) for i in order]
        first, *others = counts
        for name in others:
            if counts[name] != counts[first]:
                raise ValueError(
                    f"Layers {first!r} and {name!r} have different numbers of "
                    "positions, so their rows would not line up. Extract them one "
                    "after the other."
                )
        self.n_tokens += counts[first]
        return layers


class FirstTokens:
    """Notices when a long first token makes a mean over tokens measure the length."""

    def __init__(self) -> None:
        # For each layer, the first token's length over that of the others.
        self.ratios: dict[str, float] = {}
        self.counts: set[int] = set()  # of the tokens that rows are the means of

    def look_at(self, reading: SiteValues, chosen: SiteValues) -> None:
        """Note what the means of the chosen tokens of some rows are made of."""
        site = reading.site
        if len(self.counts) > 1 and site.name in self.ratios:
            return
        is_chosen = real_places(site, chosen.tensor, chosen.mask)
        tokens = site.tokens_in(
            reading.batch, real_places(site, reading.tensor, reading.mask)
        )
        if tokens is None or tokens.ids is None:
            self.ratios[site.name] = 0.0
            return
        self.counts.update(is_chosen.sum(axis=1).tolist())
        if site.name not in self.ratios and is_chosen[:, 1:].any():
            lengths = unwrap(by_position(reading)[0].norm(dim=-1))
            usual = np.median(lengths[:, 1:][is_chosen[:, 1:]])
            first = np.median(lengths[:, 0] * is_chosen[:, 0])
            self.ratios[site.name] = float(first / usual) if usual else 0.0

    def cautions(self) -> Iterator[Caution]:
        """Yield a caution if means over different numbers of tokens hold a long one."""
        names = [
            name
            for name, ratio in self.ratios.items()
            if ratio > MAX_FIRST_TOKEN_LENGTH
        ]
        if names and len(self.counts) > 1:
            yield Caution(
                "long_first_token",
                f"In {listing(names)}, the first token (token 0) is up to "
                f"{max(self.ratios.values()):.0f} times as long as the others. A mean "
                "over tokens then mostly measures the text's length. Leave it out with "
                "positions='content'.",
            )
