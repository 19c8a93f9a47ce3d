"""Cut a torch model's inputs into batches whose rows keep their order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np

from ..._core._device import is_tensor
from ..._core._types import Array
from ..._inputs._arrays import as_numbers
from ..._inputs._torch import as_input
from ._batch import WHOLE_BATCHES, Batch
from ._markers import MarkerSearch
from ._padding import PaddingIds
from ._places import Runner
from ._tokens import MARKS

# So many rows, at even steps, are looked at for signs of padding.
N_GLIMPSED_ROWS = 32


class Feed:
    """An array, a tensor, a dict of them or a DataLoader, as batches for one model."""

    def __init__(
        self,
        model: Any,
        inputs: Any,
        batch_size: int,
        markers: MarkerSearch | None = None,
    ) -> None:
        import torch

        self.model = model
        self.markers = markers or MarkerSearch()
        self.shared: dict[str, Any] = {}  # the arguments that go to every batch
        self.batch_size = batch_size
        self.takes_ids = any(
            isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag)
            for part in model.modules()
        )
        self._padding = PaddingIds(model)
        self.loader = (
            inputs if isinstance(inputs, torch.utils.data.DataLoader) else None
        )
        if self.loader is not None:
            batches = _loader_batches(self.loader)
            self.order = [row for batch in batches for row in batch]
            self.n_rows, self.n_batches = len(self.order), len(batches)
            self._first_rows = list(range(len(batches[0]) if batches else 0))
        else:
            named = isinstance(inputs, Mapping)
            columns = inputs.items() if named else [("", inputs)]
            self.shared = {key: v for key, v in columns if key and is_shared(v)}
            self.columns = {
                key: _column(v, f"inputs[{key!r}]" if named else "inputs")
                for key, v in columns
                if key not in self.shared
            }
            self.n_rows = len(next(iter(self.columns.values()), []))
            self.n_batches = -(-self.n_rows // batch_size)
            for key, column in self.columns.items():
                if len(column) != self.n_rows:
                    raise ValueError(
                        f"inputs[{key!r}] has {len(column)} rows; expected "
                        f"{self.n_rows}, one for each sample. {WHOLE_BATCHES}"
                    )
        if not self.n_rows:
            raise ValueError("inputs has no rows; expected at least one.")
        self.glimpse = self._find_markers()
        if self.loader is None:
            masks = self._padding.missing_masks(self.columns, self.glimpse.found)
            if masks:
                self.columns |= masks
                self.glimpse = self._find_markers()

    def _find_markers(self) -> Batch:
        """Find what marks the padding, and return some rows that show it."""
        if self.loader is None:
            glimpse = self.sample(N_GLIMPSED_ROWS)
        else:  # its rows may only fit together as it batches them
            glimpse = self.take(self._first_rows)
        if self.markers.open_keys(glimpse):
            for _, batch in self:
                if not self.markers.open_keys(batch):
                    break
        return self.markers.marked(glimpse)

    def __iter__(self) -> Iterator[tuple[int, Batch]]:
        """Yield each batch after the number of its first row."""
        starts = range(0, self.n_rows, self.batch_size)
        stop = 0
        batches = (
            self._take(slice(start, start + self.batch_size)) for start in starts
        )
        for batch in batches if self.loader is None else self.loader:
            checked = self._as_batch(batch)
            if self.loader is not None:
                self._padding.require_masks(checked.tensors, checked.found)
            checked = replace(checked, numbers=stop + checked.rows)
            stop += checked.n_rows
            if stop > self.n_rows:
                break
            yield stop - checked.n_rows, checked
        if stop != self.n_rows:
            raise ValueError(
                f"The DataLoader's batches do not hold one row for each of its "
                f"{self.n_rows} samples; check its collate_fn. {WHOLE_BATCHES}"
            )

    def sample(self, size: int) -> Batch:
        """Return one batch of up to `size` rows at even steps, however batched."""
        return self.take(spread_rows(self.n_rows, size).tolist())

    def take(self, rows: list[int]) -> Batch:
        """Return one batch of any rows."""
        if self.loader is None:
            batch = self._take(rows)
        else:
            samples = [self.loader.dataset[self.order[row]] for row in rows]
            batch = self.loader.collate_fn(samples)
        return replace(self._as_batch(batch), numbers=np.array(rows))

    def _take(self, rows: Any) -> Any:
        batch = {key: column[rows] for key, column in self.columns.items()}
        batch |= self.shared
        return batch[""] if list(batch) == [""] else batch

    @property
    def holds_only_tokens(self) -> bool:
        """Whether all the inputs are at hand, and are ids and what goes with those."""
        if self.loader is not None or not self.takes_ids:
            return False
        first = self.take([0])
        return len(first.tokens) == 1 and all(
            tensor.ndim == 2 and ("mask" in key or not tensor.is_floating_point())
            for key, tensor in first.tensors.items()
        )

    def longest_row(self) -> tuple[int, int]:
        """Return the row of ids with the most real tokens, and their number."""
        counts = [
            tokens.is_real.sum(axis=1)
            for _, batch in self
            for tokens in batch.tokens.values()
        ]
        lengths = np.concatenate(counts)
        return int(lengths.argmax()), int(lengths.max())

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.model)

    def _as_batch(self, batch: Any) -> Batch:
        if isinstance(batch, list | tuple):
            batch = batch[0]  # a loader's (inputs, labels)
        named = isinstance(batch, Mapping)
        tensors, shared = {}, {}
        for key, value in batch.items() if named else [("", batch)]:
            if key in ("label", "labels", *MARKS):
                continue
            if named and is_shared(value):
                is_array = hasattr(value, "ndim")
                shared[key] = as_input(value, self.model) if is_array else value
                continue
            as_float = not (named or self.takes_ids)
            tensors[key] = as_input(value, self.model, as_float=as_float)
            if not (tensors[key].isfinite().all() or _is_additive(key, tensors[key])):
                raise ValueError(
                    "inputs contains NaN or infinity; expected finite numbers."
                )
        unmarked = Batch(tensors, shared=shared)
        if self.markers.open_keys(unmarked):
            self.markers.examine(unmarked, self._runner)
        return self.markers.marked(unmarked).with_tokens(batch if named else {})


def is_shared(value: Any) -> bool:
    """Tell whether an argument has no rows, as one number or flag has none."""
    return value is None or isinstance(value, Number) or getattr(value, "ndim", 1) == 0


def _is_additive(key: str, tensor: Any) -> bool:
    """Tell whether an input is a mask that is added to the attention's scores."""
    return "mask" in key or bool(key and (tensor.isneginf() | (tensor == 0)).all())


class PaddedRows:
    """Rows of unequal lengths, which are padded to the longest as they are read."""

    def __init__(
        self, rows: Sequence[Any], filler: int, *, on_the_left: bool = False
    ) -> None:
        self.rows = rows
        self.filler = filler
        self.on_the_left = on_the_left
        self.width = max(map(len, rows))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> Array:
        chosen_rows = (
            self.rows[rows] if isinstance(rows, slice) else [self.rows[i] for i in rows]
        )
        is_real = np.arange(self.width) < np.array([[len(row)] for row in chosen_rows])
        padded = np.full(is_real.shape, self.filler)
        padded[is_real[:, ::-1] if self.on_the_left else is_real] = np.concatenate(
            chosen_rows
        )
        return padded


def spread_rows(n_rows: int, size: int) -> Any:
    """Return up to `size` row numbers at even steps."""
    return np.arange(min(size, n_rows)) * n_rows // min(size, n_rows)


def _column(values: Any, name: str) -> Any:
    if is_tensor(values) or isinstance(values, PaddedRows):
        return values
    way_out = (
        "Pass a tokenizer with texts or chats, pad sequences, fill missing values, "
        "put a Dataset in a DataLoader, and pass several arguments as a dict."
    )
    try:
        array = as_numbers(values)
    except ValueError as error:
        raise ValueError(f"{name} is not one array. {way_out}") from error
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise TypeError(f"{name} is not an array of numbers. {way_out}")
    return array


def _loader_batches(loader: Any) -> list[list[int]]:
    """Return the samples of each batch, unless the rows might not match the labels."""
    import torch

    data = torch.utils.data
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(loader.dataset, data.IterableDataset) or loader.batch_sampler is None:
        problem = "does not say which samples are in each batch"
    elif isinstance(
        sampler,
        data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler,
    ):
        problem = "shuffles"
    else:
        batches = [list(batch) for batch in loader.batch_sampler]
        order = [row for batch in batches for row in batch]
        drops_last = getattr(loader.batch_sampler, "drop_last", False)
        if (np.diff(order) <= 0).any() or not getattr(loader, "in_order", True):
            problem = "shuffles"
        elif drops_last and len(order) < len(sampler):
            problem = "drops its last rows"
        else:
            return batches
    raise ValueError(
        f"The DataLoader {problem}, so its rows may not line up with labels or twins. "
        "Use an indexed dataset with a batch_size, shuffle=False and drop_last=False."
    )
