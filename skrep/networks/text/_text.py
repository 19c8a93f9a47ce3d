"""Run a Hugging Face model on texts, and pool the pieces of each span."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._core._progress import progress
from ..._core._types import Array
from ..._inputs._options import Default, check_int, check_option
from ..._inputs._torch import (
    as_input,
    evaluating,
    is_module,
    outermost_hugging_face,
    uncompiled,
)
from ...exceptions import Caution, warn_of
from .._draft import Job, Output
from .._journal import fingerprint, fingerprint_of_model
from .._store import collect
from ..running._batch import Batch
from ..running._feed import PaddedRows
from ..running._limits import length_limit
from ..sites._names import result_name
from ..sites._pooling import by_position
from ..sites._positions import looks_only_back
from ..sites._reader import Reader, SiteValues
from ._pieces import SpannedText, Window, tokenise, windows_of


def extract_texts(
    model: Any,
    tokenizer: Any,
    texts: Iterable[SpannedText],
    unit: str,
    *,
    layers: Any,
    pooling: str,
    stride: int | None,
    batch_size: int,
    out: Any,
    dtype: Any,
    verbose: bool,
) -> dict[str, Array]:
    """Return a row for each span of the texts, which errors call a `unit`."""
    import torch

    model = uncompiled(model)
    if not is_module(model) or len(outermost_hugging_face(model)) != 1:
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}."
        )
    check_option(pooling, "pooling", ("first", "last", "mean"))
    size = check_int(batch_size, "batch_size")
    stride = None if stride is None else check_int(stride, "stride")
    layers = "hidden_*" if layers is None else layers
    all_tokenised = list(tokenise(tokenizer, texts, unit))
    if not all_tokenised:
        raise ValueError(f"There are no {unit}s; expected at least one.")
    limit = min(tokenizer.model_max_length, length_limit(model))

    def as_batch(sequences: Sequence[Sequence[int]]) -> Batch:
        masks = [np.ones(len(ids)) for ids in sequences]
        arrays = {
            "input_ids": PaddedRows(sequences, tokenizer.pad_token_id or 0)[:],
            "attention_mask": PaddedRows(masks, 0)[:],
        }
        return Batch({key: as_input(array, model) for key, array in arrays.items()})

    with evaluating(model):
        is_default = isinstance(pooling, Default)
        has_split_words = any(len(span) > 1 for t in all_tokenised for span in t.pieces)
        is_in_doubt = is_default and has_split_words
        is_decoder = (stride is not None or is_in_doubt) and looks_only_back(model)
        if is_decoder and is_in_doubt:
            caution = Caution(
                "first_piece",
                "This model looks only back, so a word's first piece has not seen the "
                "rest of the word. Pass pooling='last', or pooling='first' to confirm.",
            )
            warn_of([caution], stacklevel=3)
        windows = [
            window
            for tokenised in all_tokenised
            for window in windows_of(tokenised, limit, stride, is_decoder)
        ]
        # The longest go first, so that a batch too large for memory fails at once.
        windows.sort(key=lambda window: -len(window.ids))

        reader = Reader(model, as_batch([w.ids for w in windows[:2]]), layers)

        def run(some: Sequence[Window]) -> Output:
            reduce = partial(_pool_pieces, windows=some, pooling=pooling)
            parts = reader.read(as_batch([window.ids for window in some]), reduce)
            rows = [some[i].rows for numbers, _ in parts for i in numbers]
            joined = {
                result_name(n): torch.cat([part[n] for _, part in parts])
                for n in parts[0][1]
            }
            return Output(joined, np.concatenate(rows))

        def identify() -> str:
            spans = [(w.ids, w.rows, [p.tolist() for p in w.pieces]) for w in windows]
            return fingerprint(fingerprint_of_model(model), spans, str(pooling), size)

        def jobs() -> Iterator[Job]:
            for start in progress(range(0, len(windows), size), verbose, "Extracting"):
                yield Job(partial(run, windows[start : start + size]))

        n_rows = sum(len(window.rows) for window in windows)
        return collect(jobs, n_rows, out, dtype, identify=identify)[0]


def _pool_pieces(reading: SiteValues, windows: Sequence[Window], pooling: str) -> Any:
    """Return a row for each span of the windows that a reading covers."""
    import torch

    site = reading.site
    positions = site.position_axes()
    if len(positions) != 1 or not (
        positions[0] in site.one_to_one or reading.tensor.shape[positions[0]] == 1
    ):
        raise ValueError(
            f"Layer {site.name!r} does not have one position for each piece, so it has "
            "no row for a word. list_layers shows each layer's axes."
        )
    values, _ = by_position(reading)
    n_positions = values.shape[1]
    spans = [
        i * n_positions + pieces
        for i, row in enumerate(reading.rows)
        for pieces in windows[row].pieces
    ]
    flat = values.flatten(0, 1)
    if pooling != "mean":
        end = 0 if pooling == "first" else -1
        return flat[[int(pieces[end]) for pieces in spans]]
    lengths = torch.tensor([len(pieces) for pieces in spans], device=flat.device)
    owners = torch.repeat_interleave(lengths)
    totals = flat.new_zeros(len(spans), flat.shape[1])
    totals.index_add_(0, owners, flat[np.concatenate(spans).tolist()])
    return totals / lengths[:, None]
