"""The forward passes of the causal tests.

Rows run without padding, so that an output's last position is its last real token. A
pass holds rows of one length, each with its own edit. It replays what that edit cannot
change, wherever a check shows that this gives what a full pass does.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import copy
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from .._core._device import is_tensor
from .._core._types import Array
from .._core._wording import listing
from .._inputs._arrays import unwrap
from .._inputs._labels import as_array
from .._inputs._options import check_int, takes_second_argument
from .._inputs._torch import evaluating, is_hugging_face, is_module, uncompiled
from ..exceptions import Caution
from ..networks.running._batch import Batch, InputAxis
from ..networks.running._feed import Feed
from ..networks.running._hooks import Hooks, users_hooks
from ..networks.running._places import (
    Runner,
    are_close,
    main_tensor,
    tensors_in,
)
from ..networks.running._trace import body_of
from ..networks.sites._choose import explain
from ..networks.sites._positions import (
    ALL,
    LAST_TOKEN,
    Position,
    Selection,
    check_positions,
)
from ..networks.sites._reader import Batching, Reader, SiteValues
from ..networks.sites._site import Site
from ..networks.sites._writer import Change, SurveyedWriter, on_units
from ..networks.twins._torch_twin import calibrate_on_rows
from ._answers import as_predictions
from ._replay import LastLogits, Record, Replayable, rows_of

# Rows are sorted by length within this many batches at a time.
BATCHES_AT_A_TIME = 16
DEFAULT_BATCH_SIZE = 32

# For each layer, a function of its tensor of shape (row, position, unit).
Edits = Mapping[str, Callable[[Any], Any]]


class Experiment(NamedTuple):
    """The checked arguments that every causal test of a torch model takes."""

    model: Any
    feed: Feed
    output: Callable[..., Any]
    selection: Selection
    batch_size: int

    def feed_of(self, inputs: Any) -> Feed:
        """Return other inputs, cut into batches in the same way."""
        return Feed(self.model, self.selection.encode(inputs), self.feed.batch_size)


def check_experiment(
    model: Any,
    inputs: Any,
    output: Any,
    positions: Any,
    tokenizer: Any,
    template_options: Any,
    batch_size: int | None,
) -> Experiment:
    """Validate a model with its inputs, and what is read from it."""
    if not is_module(model):
        raise TypeError(
            f"model must be a torch module, got {type(model).__name__}. For any other "
            "model, pass a layer and the rest of the network to erasure_test."
        )
    if not callable(output):
        raise TypeError(
            f"output must be a function of the model's output, got {output!r}."
        )
    model = uncompiled(model)
    size = check_int(
        DEFAULT_BATCH_SIZE if batch_size is None else batch_size, "batch_size"
    )
    selection = check_positions(positions, model, tokenizer, template_options)
    feed = Feed(model, selection.encode(inputs), BATCHES_AT_A_TIME * size)
    selection.check_inputs(feed)
    return Experiment(model, feed, output, selection, size)


class Result(NamedTuple):
    """One pass over some rows."""

    batch: Batch
    returned: Any  # by the model; of logits, perhaps only the last position
    answer: Any  # what the user's ``output`` makes of that
    record: Record | None = None  # of an unedited pass, for edited ones to replay

    @property
    def predictions(self) -> Array:
        """The answer as an array."""
        return as_array(self.answer)

    @property
    def numbers(self) -> Array:
        """The same, which must be one finite number for each row."""
        return as_numbers_by_row(self.answer, self.batch.rows)


def as_numbers_by_row(answer: Any, rows: Array) -> Array:
    """Validate what ``output`` gives, where that must be a number for each row."""
    found = as_array(answer)
    if found.size != len(rows) or found.dtype.kind not in "biuf":
        raise ValueError(
            f"output must give one number for each of {len(rows)} rows, such as a "
            f"difference of two logits; got the shape {found.shape} of {found.dtype}."
        )
    if not (is_finite := np.isfinite(found.ravel())).all():
        raise ValueError(f"output gave NaN or infinity for row {rows[~is_finite][0]}.")
    return found.ravel().astype(float)


@contextmanager
def running(experiment: Experiment, layers: Any, layout: Any) -> Iterator["Passes"]:
    """Give the passes of an experiment, and leave its model as it was."""
    with evaluating(experiment.model), ExitStack() as stack:
        passes = Passes(experiment, layers, layout)
        stack.enter_context(passes.replayable.installed())
        passes.check_shortcuts()
        yield passes


class Passes:
    """An experiment with its layers found. `running` makes one."""

    def __init__(self, experiment: Experiment, layers: Any, layout: Any) -> None:
        model, self.feed, output, self.selection, self.batch_size = experiment
        self.output = output
        if not takes_second_argument(output, "rows"):
            self.output = lambda returned, rows: output(returned)
        self._takes_rows = self.output is output
        calibrate_on_rows(model, self.feed)
        _, self.first = next(iter(self.feed))
        self.reader = Reader(model, self.first, layers, layout)
        self.runner = Runner(model)
        self.reader.keep_padding_needed_by(self.runner)
        self.writers = {
            site.name: SurveyedWriter(self.reader.choice, site)
            for site in self.reader.sites
        }
        places = [writer.place for writer in self.writers.values()]
        self.replayable = Replayable(self.reader.choice.trace, places)
        self._pair = self.first.take([0, self.first.n_rows - 1])
        try:
            with self.replayable.finding_tokenwise():
                self._of_pair = self.runner.run(self._pair)
        except Exception as error:
            explain(error, self.reader.choice.trace)
        self._replays = True
        self._keeps_last_logits = self._can_keep_last_logits()
        # Whether the blocks before some layers can be skipped, for inputs of a shape.
        self._can_skip: dict[tuple[Any, ...], bool] = {}

    def _can_keep_last_logits(self) -> bool:
        model, returned = self.runner.model, self._of_pair
        if not (is_hugging_face(model) and "logits_to_keep" in self.runner.parameters):
            return False
        body = set(body_of(model).modules())
        are_in_body = all(
            w.modules[w.place.module] in body for w in self.writers.values()
        )
        return are_in_body and isinstance(returned, Mapping) and "logits" in returned

    def check_shortcuts(self) -> None:
        """Give up the shortcuts unless an edited pass with them equals a full one."""
        names = list(self.writers)
        edits = {names[len(names) // 2]: _scramble_last}
        rows = np.array([1, 0, 1])
        expected = self._run(self._pair.take(rows), edits, [ALL], {})
        if self._keeps_last_logits:
            expected["logits"] = expected["logits"][:, -1:]
        self._record_of_pair = Record(self.replayable, self._pair)
        with suppress(Exception):  # a refusal is the experiment's answer
            with self._record_of_pair.recording():
                unedited = self._run(self._pair)
            with self._record_of_pair.replaying(rows, ()):
                found = self._run(self._pair.take(rows), edits, [ALL])
            if _are_same(found, expected):
                self._unedited_pair = unedited
                return
        self._replays = self._keeps_last_logits = False
        self._unedited_pair = self._of_pair

    def cautions(self) -> Iterator[Caution]:
        """Yield what would make the edits or the outputs other than they seem."""
        yield from self.selection.cautions(self.first)
        yield from unread_layers([n for n in self.writers if self._is_unread(n)])
        if not self._takes_rows:
            yield from padded_outputs(self.first, self.reader.fixed, self._of_pair)
        if LAST_TOKEN in self.selection.positions.values():
            yield from corners_of_images(self.first, self.reader.sites)

    def _is_unread(self, layer: str) -> bool:
        """Tell whether a layer can be scrambled without changing what is returned."""
        record = self._record_of_pair if self._replays else None
        unedited = Result(self._pair, self._unedited_pair, None, record)
        before = tensors_in(unedited.returned)
        for scramble in (_scramble_last, _scramble):
            with self._replaying(unedited, np.arange(2), [layer]):
                after = tensors_in(self._run(self._pair, {layer: scramble}, [ALL]))
            if not all(a.equal(b) for a, b in zip(before, after, strict=False)):
                return False
        return bool(before)

    def copies(self, *others: Feed) -> Array:
        """Return a code for each row that equal inputs share, also in other feeds."""
        digests = [blake2b(digest_size=16) for _ in range(self.feed.n_rows)]
        for feed in (self.feed, *others):
            for _, padded in feed:
                for _, batch in self.reader.without_padding(padded):
                    for tensor in batch.tensors.values():
                        for row, values in zip(batch.rows, unwrap(tensor), strict=True):
                            digests[row].update(values.tobytes())
        return np.unique([each.hexdigest() for each in digests], return_inverse=True)[1]

    def batches(self, rows: Array | None = None) -> Iterator[Batch]:
        """Yield every row, or each of some, in a batch of one length."""
        for _, padded in self.feed:
            for _, batch in self.reader.without_padding(padded):
                is_wanted = np.isin(batch.rows, batch.rows if rows is None else rows)
                wanted = np.flatnonzero(is_wanted)
                yield from (batch.take(wanted[some]) for some in self.cut(len(wanted)))

    def cut(self, n_rows: int) -> list[Array]:
        """Return the rows of each pass; a lone one twice, if the model needs two."""
        size = 1 if self.reader.batching == Batching.SINGLE_ROWS else self.batch_size
        parts = np.split(np.arange(n_rows), range(size, n_rows, size)) if n_rows else []
        if self.reader.takes_one_row:
            return parts
        return [part if len(part) > 1 else part.repeat(2) for part in parts]

    def run(
        self, batch: Batch, visitor: Callable[[SiteValues], None] | None = None
    ) -> Result:
        """Run an unedited batch, and show any `visitor` each layer on the way."""
        return self._answered(batch, partial(self._run, batch, visitor=visitor))

    def run_for_edits(
        self, batch: Batch, visitor: Callable[[SiteValues], None] | None = None
    ) -> Result:
        """Do the same, and keep what edited passes over these rows can replay."""
        if not self._replays:
            return self.run(batch, visitor)
        records = []

        def run() -> Any:
            records.append(Record(self.replayable, batch))
            with records[-1].recording():
                return self._run(batch, visitor=visitor)

        return self._answered(batch, run)._replace(record=records[-1])

    def run_edited(
        self,
        unedited: Result,
        rows: Array,
        edits: Edits,
        positions: Collection[Position],
    ) -> Result:
        """Run some rows of an unedited batch again, which may repeat, after edits."""
        batch = unedited.batch.take(rows)

        def run() -> Any:
            with self._replaying(unedited, rows, list(edits)):
                return self._run(batch, edits, positions)

        return self._answered(batch, run)

    def gradients(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return each layer as (row, position, unit), and the gradients there."""
        import torch

        values, handles = {}, {}

        def add_handle(layer: str, units: Any) -> Any:
            values[layer] = units.detach()
            handles[layer] = torch.zeros_like(units, requires_grad=True)
            return units + handles[layer]

        edits = {layer: partial(add_handle, layer) for layer in self.writers}
        problem = (
            "screen needs gradients, so output must be a differentiable torch function "
            "of what the model returns, without numpy(), item() or a comparison."
        )
        with torch.enable_grad():
            try:
                result = self._answered(batch, partial(self._run, batch, edits, [ALL]))
            except RuntimeError as error:
                if "grad" not in str(error):
                    raise
                raise TypeError(problem) from error
            if not getattr(result.answer, "requires_grad", False):
                raise TypeError(problem)
            found = torch.autograd.grad(
                result.answer.sum(), list(handles.values()), materialize_grads=True
            )
        return values, dict(zip(handles, found, strict=True))

    def _replaying(self, unedited: Result, rows: Array, layers: Sequence[str]) -> Any:
        record = unedited.record
        if record is None:
            return nullcontext()
        places = [self.writers[layer].place for layer in layers]
        blocks = self.replayable.blocks_before(places)
        shapes = tuple(tensor.shape for tensor in unedited.batch.tensors.values())
        key = (*layers, shapes)
        if blocks and key not in self._can_skip:
            self._can_skip[key] = self._gives_the_same(unedited, record, blocks)
        return record.replaying(rows, blocks if self._can_skip.get(key) else ())

    def _gives_the_same(
        self, unedited: Result, record: Record, blocks: Collection[Any]
    ) -> bool:
        """Tell whether other rows, without some blocks, give what the full pass did.

        They do not if a block has side effects, or keeps its rows on another axis.
        """
        n_rows = unedited.batch.n_rows
        rows = [n_rows - 1, 0] if n_rows == 3 else [n_rows - 1, 0, n_rows - 1]
        with suppress(Exception), record.replaying(np.array(rows), blocks):
            found = self._run(unedited.batch.take(rows))
            return _are_same(found, rows_of(unedited.returned, rows, n_rows))
        return False

    def _run(
        self,
        batch: Batch,
        edits: Edits | None = None,
        positions: Collection[Position] = (),
        options: Mapping[str, Any] | None = None,
        visitor: Callable[[SiteValues], None] | None = None,
    ) -> Any:
        if options is None:
            options = {"logits_to_keep": 1} if self._keeps_last_logits else {}
        with Hooks() as hooks:
            for layer, edit in (edits or {}).items():
                change = Change(partial(on_units, edit), positions)
                writer = self.writers[layer]
                # A layer is read after a user's hooks, so it must be written there too.
                is_first = not users_hooks(writer.modules[writer.place.module])
                writer.add_edit(hooks, batch, change, is_first=is_first)
            if visitor is not None:
                for writer in self.writers.values():
                    writer.add_reader(hooks, batch, visitor)
            return self.runner.run(batch, **options)

    def _answered(self, batch: Batch, run: Callable[[], Any]) -> Result:
        """Return a pass with its answer. It runs again if that needs all the logits."""
        if self._keeps_last_logits:
            returned = run()
            guarded = copy(returned)
            guarded["logits"] = LastLogits(returned["logits"])
            with suppress(Exception):  # a true fault shows again below
                answer = self.output(guarded, batch.rows)
                if not isinstance(answer, LastLogits):
                    return Result(batch, returned, answer)
            self._keeps_last_logits = False
        returned = run()
        return Result(batch, returned, self.output(returned, batch.rows))


def _scramble(units: Any) -> Any:
    return 1 - units.roll(1, -1)


def _scramble_last(units: Any) -> Any:
    units[:, -1] = _scramble(units[:, -1])
    return units


def _are_same(found: Any, expected: Any) -> bool:
    """Tell whether two passes have returned tensors, and equal ones up to rounding."""
    ours, theirs = tensors_in(found), tensors_in(expected)
    return 0 < len(ours) == len(theirs) and all(
        are_close(a, b) for a, b in zip(ours, theirs, strict=True)
    )


def unedited_predictions(
    model: Any, inputs: Any, output: Callable[..., Any], layers: Any
) -> tuple[Array, int]:
    """Return what `output` makes of each row, and how many columns it gives."""
    experiment = check_experiment(model, inputs, output, "all", None, None, None)
    found: dict[int, Any] = {}
    with running(experiment, layers, None) as passes:
        for batch in passes.batches():
            raw = passes.run(batch).predictions
            found.update(zip(batch.rows, as_predictions(raw), strict=True))
    return np.array([found[row] for row in range(len(found))]), np.size(raw[0])


def unread_layers(names: Sequence[str]) -> Iterator[Caution]:
    """Yield a caution for the layers that the model's output does not depend on."""
    if names:
        yield Caution(
            "unread_layer",
            f"Overwriting {listing(names)} changes nothing that the model returns, so "
            "no edit there can have an effect. Of a module that returns several "
            "tensors, only the first is edited; name the input of the module that "
            "reads the other one.",
        )


def padded_outputs(
    batch: Batch, fixed: Collection[InputAxis], returned: Any
) -> Iterator[Caution]:
    """Yield a caution if what `output` gets has positions that are padding."""
    tensor = main_tensor(returned)
    sizes = tensor.shape[1:] if is_tensor(tensor) else ()
    if any(batch.size(a) in sizes and not batch.is_real(a).all() for a in fixed):
        yield (
            Caution(
                "padded_output",
                "The model takes only one length, so its rows keep their padding, and "
                "position -1 of its output may be padding. Give output a second "
                "argument, which gets the rows' numbers, and pick each row's own "
                "position.",
            )
        )


def corners_of_images(batch: Batch, sites: Sequence[Site]) -> Iterator[Caution]:
    """Yield a caution for layers whose last position is only a corner of an image."""
    is_image = all(tensor.ndim > 3 for tensor in batch.tensors.values())
    if names := [site.name for site in sites if is_image and site.position_axes()]:
        yield (
            Caution(
                "image_corner",
                f"In {listing(names)}, positions='last' edits only one corner of the "
                "image. To edit all of it, pass positions='all'.",
            )
        )
