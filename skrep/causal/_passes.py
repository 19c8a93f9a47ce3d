"""The forward passes of the causal tests.

Rows run without padding, so that an output's last position is its last real token. A
pass holds rows of one length, each with its own edit. It replays what that edit cannot
change, as long as checks show that this gives what plain passes do.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import copy
from enum import IntEnum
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
from ..networks.running._nested import main_tensor, tensors_in
from ..networks.running._places import CallCounts, Runner
from ..networks.running._shortcuts import (
    ShortcutFailed,
    Shortcuts,
    StartOver,
    attempts,
    spots,
)
from ..networks.running._trace import body_of
from ..networks.sites._choose import explain
from ..networks.sites._positions import (
    LAST_TOKEN,
    Position,
    Selection,
    check_positions,
)
from ..networks.sites._reader import Batching, Reader, SiteValues
from ..networks.sites._site import Site
from ..networks.sites._writer import Change, SurveyedWriter, counted_from_last, on_units
from ..networks.twins._torch_twin import calibrate_on_rows
from ._answers import as_predictions
from ._plain_way import Edits, Pass, have_same_rows, row_axes
from ._replay import LastLogits, Record, Replayable

# Rows are sorted by length within this many batches at a time.
BATCHES_AT_A_TIME = 16
DEFAULT_BATCH_SIZE = 32


class Saving(IntEnum):
    """What a pass saves on. Each way also saves on all that the later ones do."""

    LOGITS = 0  # it computes only those of the last position
    TOKENS = 1  # a module that treats each by itself gets only those that have changed
    BLOCKS = 2  # those before the edit are replayed
    ROWS = 3  # they share a pass
    NOTHING = 4


class Experiment(NamedTuple):
    """The checked arguments that every causal test of a torch model takes."""

    model: Any
    feed: Feed
    output: Callable[..., Any]
    selection: Selection
    batch_size: int
    # These two outlast an attempt that has to start over.
    batching: Shortcuts[Batching]
    saving: Shortcuts[Saving]

    def feed_of(self, inputs: Any) -> Feed:
        """Return other inputs, cut into batches in the same way."""
        inputs = self.selection.encode(inputs)
        return Feed(self.model, inputs, self.feed.batch_size, self.feed.markers)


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
    return Experiment(
        model, feed, output, selection, size, Shortcuts(Batching), Shortcuts(Saving)
    )


class Result(NamedTuple):
    """One pass over some rows."""

    batch: Batch
    returned: Any  # by the model; of logits, perhaps only the last position
    answer: Any  # what the user's ``output`` makes of that
    counts: CallCounts  # of the modules whose layers are counted from the last call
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
    """Give the passes of an experiment, and leave its model as it was.

    They may raise `StartOver`, so use this in one of `attempts`.
    """
    with evaluating(experiment.model), ExitStack() as stack:
        passes = Passes(experiment, layers, layout)
        stack.enter_context(passes.replayable.installed())
        yield passes


class Passes:
    """An experiment with its layers found. `running` makes one."""

    def __init__(self, experiment: Experiment, layers: Any, layout: Any) -> None:
        model, self.feed, output, self.selection, self.batch_size, *_ = experiment
        self.saving = experiment.saving
        self.output = output
        if not takes_second_argument(output, "rows"):
            self.output = lambda returned, rows: output(returned)
        self._takes_rows = self.output is output
        calibrate_on_rows(model, self.feed)
        _, self.first = next(iter(self.feed))
        self.reader = Reader(
            model, self.first, layers, layout, batching=experiment.batching
        )
        self.reader.refuse_unmarked_padding(self.feed.glimpse)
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
        if self.saving.way == Saving.LOGITS and not self._can_keep_last_logits():
            self.saving.give_up()
        if self.saving.way == Saving.NOTHING:
            self.reader.check_rows_can_run_alone(self.first)
        self._output_needs_all_logits = False
        self._has_checked_an_edit = False
        self._telling_layers: set[str] = set()  # whose edits have changed the result

    @property
    def _keeps_last_logits(self) -> bool:
        return self.saving.way == Saving.LOGITS and not self._output_needs_all_logits

    def _can_keep_last_logits(self) -> bool:
        model, returned = self.runner.model, self._of_pair
        if not (is_hugging_face(model) and "logits_to_keep" in self.runner.parameters):
            return False
        body = set(body_of(model).modules())
        are_in_body = all(
            w.modules[w.place.module] in body for w in self.writers.values()
        )
        return are_in_body and isinstance(returned, Mapping) and "logits" in returned

    def cautions(self) -> Iterator[Caution]:
        """Yield what would make the edits or the outputs other than they seem."""
        yield from self.selection.cautions(self.first)
        if not self._takes_rows:
            yield from padded_outputs(self.first, self.reader.fixed, self._of_pair)
        if LAST_TOKEN in self.selection.positions.values():
            yield from corners_of_images(self.first, self.reader.sites)

    def unread_layers(self) -> list[Caution]:
        """After the edits, caution of the layers that nothing returned depends on."""
        silent = [name for name in self.writers if name not in self._telling_layers]
        return list(unread_layers(list(filter(self._is_unread, silent))))

    def _is_unread(self, layer: str) -> bool:
        """Tell whether a layer can be scrambled without changing what is returned."""
        before = tensors_in(self._of_pair)
        work = Pass(self._pair, self._count_calls(self._pair), {layer: _scramble})
        after = tensors_in(self._run(work))
        return bool(before) and all(
            a.equal(b) for a, b in zip(before, after, strict=False)
        )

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
        run_alone = self.reader.batching.is_plain or self.saving.is_plain
        size = 1 if run_alone else self.batch_size
        parts = np.split(np.arange(n_rows), range(size, n_rows, size)) if n_rows else []
        if self.reader.takes_one_row:
            return parts
        return [part if len(part) > 1 else part.repeat(2) for part in parts]

    def run(
        self, batch: Batch, visitor: Callable[[SiteValues], None] | None = None
    ) -> Result:
        """Run an unedited batch, and show any `visitor` each layer on the way."""
        work = Pass(batch, self._count_calls(batch), visitor=visitor)
        return self._answered(work, partial(self._run_checked, work))

    def check_batching(self, batch: Batch) -> None:
        """Run a batch only for the checks, before it goes to ``generate``."""
        self._run_checked(Pass(batch, self._count_calls(batch)))

    def run_for_edits(
        self, batch: Batch, visitor: Callable[[SiteValues], None] | None = None
    ) -> Result:
        """Do the same as `run`, and keep what edited passes of these rows replay."""
        work = Pass(batch, self._count_calls(batch), visitor=visitor)
        record = None

        def recording() -> Any:
            nonlocal record
            record = Record(self.replayable, batch)
            return record.recording()

        result = self._answered(work, partial(self._run_checked, work, recording))
        return result._replace(record=record)

    def run_edited(
        self,
        unedited: Result,
        rows: Array,
        edits: Edits,
        positions: Collection[Position],
    ) -> Result:
        """Run some rows of an unedited batch again, which may repeat, after edits."""
        work = Pass(unedited.batch.take(rows), unedited.counts, edits, positions)
        places = [self.writers[layer].place for layer in edits]

        def replaying() -> Any:
            if unedited.record is None:
                return nullcontext()
            blocks = self.replayable.blocks_before(places)
            by_token = self.saving.way <= Saving.TOKENS
            return unedited.record.replaying(rows, blocks, by_token=by_token)

        result = self._answered(work, partial(self._run_checked, work, replaying))
        if len(edits) == 1 and not self._telling_layers.issuperset(edits):
            before, after = tensors_in(unedited.returned), tensors_in(result.returned)
            axes = row_axes(before, unedited.batch.n_rows, after, len(rows))
            if not have_same_rows(before, rows.tolist(), after, axes):
                self._telling_layers.update(edits)
        return result

    def gradients(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return each layer as (row, position, unit), and the gradients there."""
        import torch

        values, handles = {}, {}

        def add_handle(layer: str, units: Any) -> Any:
            values[layer] = units.detach()
            handles[layer] = torch.zeros_like(units, requires_grad=True)
            return units + handles[layer]

        edits = {layer: partial(add_handle, layer) for layer in self.writers}
        work = Pass(batch, self._count_calls(batch), edits)
        problem = (
            "screen needs gradients, so output must be a differentiable torch function "
            "of what the model returns, without numpy(), item() or a comparison."
        )
        with torch.enable_grad():
            try:
                result = self._answered(work, partial(self._run, work, saves=True))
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

    def _count_calls(self, batch: Batch) -> CallCounts:
        return self.runner.count_calls(batch, counted_from_last(self.writers.values()))

    def _run_checked(self, work: Pass, replay: Callable[[], Any] = nullcontext) -> Any:
        """Return what the model returns, by the fastest way that passes its checks."""
        batch = work.batch

        def run(is_checked: bool) -> Any:
            way = self.saving.way
            if way == Saving.NOTHING and batch.n_rows > len(self.cut(1)[0]):
                raise StartOver  # with passes that are cut anew
            layers: list[Any] = []
            try:
                with replay() if way <= Saving.BLOCKS else nullcontext():
                    seen = work.keeping(layers) if is_checked else work
                    returned = self._run(seen, saves=True)
            except Exception:
                if way > Saving.BLOCKS:
                    raise
                self._run(work)  # a true fault shows again
                raise ShortcutFailed from None
            if is_checked and not self._is_as_plain(work, returned, layers):
                raise ShortcutFailed
            return returned

        length = max(tensor[0].numel() for tensor in batch.tensors.values())
        sizes = bool(work.edits), batch.n_rows.bit_length(), length.bit_length()
        return self.saving.take(run, [tuple(work.edits), sizes])

    def _is_as_plain(self, work: Pass, returned: Any, layers: list[Any]) -> bool:
        """Tell whether rows from a pass's start, middle and end are as without it."""
        n_rows = work.batch.n_rows
        rows = spots(n_rows)
        # Unedited rows run alone. That leaves only the replay for edited ones to show.
        together = work.edits and n_rows > len(rows) and self.saving.way < Saving.ROWS
        groups = [rows] if together else [[row] for row in rows]
        agree = all(self._are_as_plain(some, work, returned, layers) for some in groups)
        self._has_checked_an_edit |= agree and bool(work.edits)
        return agree

    def _are_as_plain(
        self, rows: list[int], work: Pass, returned: Any, layers: list[Any]
    ) -> bool:
        n_rows = work.batch.n_rows
        taken = rows
        if len(rows) == 1 and not self.reader.takes_one_row:
            taken = rows * (3 if n_rows == 2 else 2)
        # The last logits are checked on unedited passes, and on the first edited one.
        trusts_logits = bool(work.edits) and self._has_checked_an_edit

        def run(some: list[int]) -> list[Any]:
            seen: list[Any] = []
            plain = self._run(work.of_rows(some).keeping(seen), saves=trusts_logits)
            if self._keeps_last_logits:
                plain["logits"] = plain["logits"][:, -1:]
            return [*seen, *self._floats_of(plain, work.batch.rows[some])]

        found, expected = (
            [*layers, *self._floats_of(returned, work.batch.rows)],
            run(taken),
        )
        axes = row_axes(found, n_rows, expected, len(taken))
        if have_same_rows(found, rows, expected, axes):
            return True
        # A random model agrees with nothing. An untrained one can amplify the rounding
        # of another batch size's kernels, and a batch of copies takes the same ones.
        return self.saving.way == Saving.ROWS and (
            not have_same_rows(run(taken), [0], expected, axes)
            or have_same_rows(found, rows, run(rows * n_rows), axes)
        )

    def _floats_of(self, returned: Any, rows: Array) -> list[Any]:
        """Return the floats that a model returns, or else what `output` makes of it."""
        import torch

        tensor = main_tensor(returned)
        if (
            is_tensor(tensor)
            and tensor.is_floating_point()
            and len(rows) in tensor.shape
        ):
            return tensors_in(returned)
        answer = as_array(self.output(returned, rows))
        return [torch.tensor(answer).float()] if answer.dtype.kind in "biuf" else []

    def _run(self, work: Pass, *, saves: bool = False) -> Any:
        """Return what the model returns. If it `saves`, that may be the last logits."""
        options = {"logits_to_keep": 1} if saves and self._keeps_last_logits else {}
        with Hooks() as hooks:
            for layer, edit in work.edits.items():
                change = Change(partial(on_units, edit), work.positions)
                writer = self.writers[layer].in_pass(work.counts)
                # A layer is read after a user's hooks, so it must be written there too.
                is_first = not users_hooks(writer.modules[writer.place.module])
                writer.add_edit(hooks, work.batch, change, is_first=is_first)
            if work.visitor is not None:
                for writer in self.writers.values():
                    reader = writer.in_pass(work.counts)
                    reader.add_reader(hooks, work.batch, work.visitor)
            return self.runner.run(work.batch, **options)

    def _answered(self, work: Pass, run: Callable[[], Any]) -> Result:
        """Return a pass with its answer. It runs again if that needs all the logits."""
        batch = work.batch
        returned = run()
        if self._keeps_last_logits:
            guarded = copy(returned)
            guarded["logits"] = LastLogits(returned["logits"])
            with suppress(Exception):  # a true fault shows again below
                answer = self.output(guarded, batch.rows)
                if not isinstance(answer, LastLogits):
                    return Result(batch, returned, answer, work.counts)
            self._output_needs_all_logits = True
            returned = run()
        return Result(batch, returned, self.output(returned, batch.rows), work.counts)


def _scramble(units: Any) -> Any:
    return 1 - units.roll(1, -1)


def unedited_predictions(
    model: Any, inputs: Any, output: Callable[..., Any], layers: Any
) -> tuple[Array, int]:
    """Return what `output` makes of each row, and how many columns it gives."""
    experiment = check_experiment(model, inputs, output, "all", None, None, None)
    found: dict[int, Any] = {}
    for attempt in attempts():
        with attempt, running(experiment, layers, None) as passes:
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
            "tensors, a plain name stands for the first; name another as 'block[1]'.",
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
