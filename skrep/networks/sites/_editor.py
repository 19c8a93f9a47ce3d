"""Edit one layer in every call that a user makes to a model.

No inputs are known beforehand. The layer's site is therefore found at the first call,
by experiments on two of that call's rows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ..._inputs._torch import evaluating, outermost_hugging_face, without_fast_path
from ..running._call import Call, CallRunner
from ..running._places import (
    COUPLING_SLACK,
    Place,
    Runner,
    add_hook,
    are_close,
    experimenting,
    is_sequence_first,
    map_tensors,
)
from ..running._trace import body_of, towers_of
from ._axis_survey import AxisSurvey
from ._choose import INPUT_SUFFIX, choose_sites, is_state, select_layers
from ._positions import Index
from ._site import Site
from ._writer import Change, Writer


class Editor:
    """The hooks of one intervention."""

    def __init__(
        self,
        model: Any,
        layer: str,
        function: Callable[[Site, Any], Any],
        indices: Sequence[Index],
        layout: str | None,
    ) -> None:
        self.model = model
        self.function = function
        self.indices = indices
        self.layout = layout
        runner = Runner(model)
        self.modules = runner.modules
        # The module that is edited, which for a hidden state is not known yet.
        self.module_name: str | None = None
        # `part` is the module whose calls are watched. generate calls an encoder
        # without the model around it, and gives a decoder a mask of its own.
        if is_state(layer, runner):
            self.part, self.layer = _part_with_state(runner, layer)
        else:
            name = _only(
                select_layers(layer.removesuffix(INPUT_SUFFIX), list(self.modules))
            )
            self.module_name = name
            self.layer = name + INPUT_SUFFIX if layer.endswith(INPUT_SUFFIX) else name
            around = [p for p in _parts(runner).values() if name.startswith(f"{p}.")]
            self.part = max(around, key=len, default="")
        self.positions_first = is_sequence_first(self.modules[self.part])
        # Calls with other arguments may take another way through the model.
        self._writers: dict[frozenset[str], Writer] = {}
        self._pass = ExitStack()
        self._is_running = False
        self._must_visit: tuple[Writer, int] | None = None

    @property
    def has_written(self) -> bool:
        """Whether any value has been edited so far."""
        return any(writer.has_written for writer in self._writers.values())

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Return the context in which calls are edited."""
        part = self.modules[self.part]
        with ExitStack() as hooks:
            hooks.enter_context(without_fast_path())
            hooks.callback(self._pass.close)
            hooks.enter_context(add_hook(part, "input", self._start))
            hooks.enter_context(add_hook(part, "output", self._check_visit))
            hooks.enter_context(add_hook(part, "output", self._end, always_call=True))
            if self.module_name:
                edited = self.modules[self.module_name]
                hooks.enter_context(add_hook(edited, "input", self._check_running))
            yield

    def _start(self, args: Any, kwargs: Any) -> Any:
        self._pass.close()  # an interrupt skips the end of a pass
        call = Call(self.modules[self.part], args, kwargs, self.positions_first)
        if frozenset(call.batch.tensors) not in self._writers:
            call, writer = self._find_writer(args, kwargs)
            self.positions_first = call.positions_first
            self._writers[frozenset(call.batch.tensors)] = writer
        writer = self._writers[frozenset(call.batch.tensors)]
        is_on_tokens = any(a.mask == call.mask for a in writer.site.masked_by.values())
        self._check_positions_can_be_counted(call, is_on_tokens)
        change = Change(partial(self.function, writer.site), self.indices)
        if is_on_tokens and call.has_cache:
            change = change._replace(n_cached=call.n_before)
        self._pass.enter_context(writer.editing(call.batch, change))
        self._is_running = True
        # With a cache, a model need not repeat what depends only on earlier tokens.
        self._must_visit = None if call.is_continued else (writer, writer.n_visits)
        if writer.is_in_place:  # the state may be one of the user's own tensors
            return map_tensors((args, kwargs), lambda key, tensor: tensor.clone())
        return None

    def _check_positions_can_be_counted(self, call: Call, is_on_tokens: bool) -> None:
        indices = [index for index in self.indices if index is not None]
        if indices and not call.knows_padding:
            raise ValueError(
                "positions cannot be counted under an attention mask that is not 2-D. "
                "Pass a 2-D mask, and let generate use its default cache."
            )
        is_head = not is_on_tokens and call.keeps_last_logits
        if is_head and any((index != -1).any() for index in indices):
            raise ValueError(
                f"In this call, layer {self.layer!r} runs only on the last tokens, as "
                "it does in generate. Use positions='last', or edit the last hidden "
                "state."
            )

    def _check_visit(self, output: Any) -> None:
        if self._must_visit is not None:
            writer, n_visits = self._must_visit
            if writer.n_visits == n_visits:
                raise ValueError(f"This call does not reach layer {self.layer!r}.")

    def _end(self, output: Any) -> None:
        self._pass.close()
        self._is_running = False

    def _check_running(self, args: Any, kwargs: Any) -> None:
        if not self._is_running:
            raise ValueError(
                f"Layer {self.layer!r} runs outside a call of the model, so its rows "
                "and padding are unknown. Call model(...) and not one of its methods, "
                "or pass the part that you call as the model. Gradient checkpointing "
                "must be off."
            )

    def _find_writer(self, args: Any, kwargs: Any) -> tuple[Call, Writer]:
        """Try the inputs with rows first, and then with positions first."""
        import torch

        errors = []
        with experimenting(), evaluating(self.model), torch.random.fork_rng(devices=[]):
            for positions_first in (self.positions_first, not self.positions_first):
                call = Call(self.modules[self.part], args, kwargs, positions_first)
                runner = CallRunner(self.model, self.part, call)
                try:
                    choice = choose_sites(
                        self.model,
                        call.sample(),
                        self.layer,
                        self.layout,
                        runner=runner,
                    )
                    _check_rows_are_apart(choice.survey, Place(self.part))
                except Exception as error:
                    errors.append(error)
                else:
                    _only([site.name for site in choice.sites])
                    return call, Writer(choice, choice.sites[0])
        errors[0].add_note(
            "intervene was finding the layer's axes, by running two of the rows of "
            "this call in eval mode."
        )
        raise errors[0]


def _only(names: Sequence[str]) -> str:
    if len(names) > 1:
        raise ValueError(
            f"layer must be one layer, but it matches {list(names)}. For several, "
            "enter one intervene for each."
        )
    return names[0]


def _parts(runner: Runner) -> dict[str, str]:
    """Return the Hugging Face parts with inputs of their own, by state prefix."""
    names = {id(module): name for name, module in reversed(runner.modules.items())}
    parts = {}
    for number, inner in enumerate(outermost_hugging_face(runner.model)):
        towers = towers_of(inner.base_model)
        if inner.config.is_encoder_decoder:
            own = {"": inner.get_encoder(), "decoder_": inner.get_decoder()}
        elif len(towers) > 1:
            own = {f"{kind}_": tower for kind, tower in towers.items()}
        else:
            own = {"": body_of(inner)}
        for prefix, part in own.items():
            parts[f"{number}:{prefix}" if number else prefix] = names[id(part)]
    return parts


def _part_with_state(runner: Runner, layer: str) -> tuple[str, str]:
    """Return the part that has a hidden state, and the state's name for that part."""
    prefix = layer.partition("hidden_")[0]
    parts = _parts(runner)
    if len(outermost_hugging_face(runner.model)) > 1:
        raise ValueError(
            f"The model holds several transformers models, so {layer!r} is ambiguous. "
            "Pass one of them as the model, or name a module."
        )
    if prefix not in parts:
        starts = [f"{own}hidden_" for own in parts]
        raise ValueError(f"This model's states start with {starts}; got {layer!r}.")
    return parts[prefix], layer if prefix == "decoder_" else layer.removeprefix(prefix)


def _check_rows_are_apart(survey: AxisSurvey, output: Place) -> None:
    """Refuse an order of the inputs' axes in which the "rows" affect each other."""
    places = {*survey.places, output}
    order = [1, 0, 1]
    two = survey.read(survey.pair, places)
    again = survey.read(survey.pair, places)
    three = survey.read(survey.pair.take(order), places)
    for place, value in two.items():
        is_repeatable = are_close(again[place], value, COUPLING_SLACK)
        sizes = list(zip(value.shape, three[place].shape, strict=False))
        if is_repeatable and (2, 3) in sizes:
            axis = sizes.index((2, 3))
            found = three[place].movedim(axis, 0)
            if not are_close(found, value.movedim(axis, 0)[order], COUPLING_SLACK):
                raise ValueError(
                    "The model's rows depend on each other in eval mode, so its rows "
                    "cannot be told from its positions."
                )
