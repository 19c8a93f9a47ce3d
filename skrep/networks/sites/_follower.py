"""Follow some layers through every call that a user makes to a model.

No inputs are known beforehand. The layers' sites are therefore found at the first call,
by experiments on two of that call's rows. A call is left whole if a layout makes them
needless, or if it has no rows that could be taken.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from ..._inputs._torch import (
    count_virtual_tokens,
    evaluating,
    is_hugging_face,
    outermost_hugging_face,
    running_eagerly,
)
from ...exceptions import warn_of
from ..running._call import Call, CallRunner
from ..running._generation import Pace, noting_generations, present_generation
from ..running._history import History, Step
from ..running._hooks import Hooks, experimenting
from ..running._markers import MarkerSearch
from ..running._nested import map_tensors, unpack
from ..running._padding import PaddingIds
from ..running._places import CallCounts, Place, Runner, is_sequence_first
from ..running._shortcuts import COUPLING_SLACK, are_close
from ..running._trace import body_of, towers_of
from ._axis_survey import AxisSurvey
from ._choose import choose_sites, is_state
from ._names import EVERY, Name, as_patterns, parse, with_each_call, with_each_module
from ._positions import ALL, Index, Position, Role, Selection
from ._site import Site
from ._whole_call import whole_call_writers
from ._writer import SurveyedWriter, Writer, counted_from_last


class ModelPart(NamedTuple):
    """A module that has inputs of its own."""

    name: str
    prefix: str = ""  # of its hidden states
    is_encoder: bool = False  # of an encoder-decoder
    is_for_media: bool = False  # whether it prepares images or sounds for a decoder

    def local_name(self, state: Name) -> Name:
        """Return a state's name in a call of this part, in which a tower is alone."""
        prefix = "" if self.prefix == "decoder_" else self.prefix
        return state._replace(module=state.module.removeprefix(prefix))

    def user_name(self, layer: str) -> str:
        """Undo `local_name`."""
        return self.prefix + layer if layer.startswith("hidden_") else layer


class Visit(NamedTuple):
    """A pass that is about to reach one layer."""

    name: str  # the layer's, as the user knows it
    writer: Writer
    hooks: Hooks  # those of this pass
    step: Step
    call: Call
    part: str  # the module that is called

    def is_on_tokens(self, site: Site) -> bool:
        """Tell whether the layer has a position for each token of the call."""
        return any(axis.mask == self.call.mask for axis in site.masked_by.values())

    def has_last_token_only(self, site: Site) -> bool:
        """Tell whether it has only the last one, as the head has in ``generate``."""
        return self.call.keeps_last_logits and not self.is_on_tokens(site)


class Block(NamedTuple):
    """What a user's ``with`` block asks for."""

    model: Any
    layers: Any
    layout: Any
    selection: Selection
    prepare: Callable[[Visit], None]  # adds a layer's hook to a pass
    is_editing: bool
    keeps_calls_whole: bool = False


def following(block: Block) -> Callable[[], AbstractContextManager[None]]:
    """Return what makes a context in which the calls of a model are followed."""
    followers = [
        Follower(block, part, layers) for part, layers in _layers_by_part(block).items()
    ]
    return partial(_with_followers, block, followers)


@contextmanager
def _with_followers(block: Block, followers: Sequence["Follower"]) -> Iterator[None]:
    with (
        running_eagerly(),
        noting_generations(block.model),
        Hooks(is_shared=True) as hooks,
    ):
        try:
            for follower in followers:
                follower.install(hooks)
            yield
        finally:
            for follower in followers:
                for thread in list(follower.threads.values()):
                    thread.end()


class ThreadState:
    """What one thread is doing in a part of a model."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.hooks = Hooks()
        self.is_running = False
        self.unreached: set[str] = set()
        # For calls that are read with their rows first, and with their positions first.
        self.searches = [MarkerSearch(), MarkerSearch()]

    def end(self) -> None:
        """End the present pass."""
        self.hooks.remove()
        self.is_running = False


class Follower:
    """The hooks on one part of a model: the module whose calls are followed.

    generate calls an encoder without the model around it, and gives a decoder a mask of
    its own. So each of them is a part.
    """

    def __init__(
        self, block: Block, part: ModelPart, layers: list[Name] | None
    ) -> None:
        self.block = block
        self.part = part
        self.layers = layers
        self.modules = dict(block.model.named_modules(remove_duplicate=False))
        self.module = self.modules[part.name]
        self.positions_first = is_sequence_first(self.module)
        self.threads: dict[int, ThreadState] = {}
        # Calls with other arguments may take another way through the model.
        self._writers: dict[tuple[Any, ...], list[Writer]] = {}
        self._are_calls_whole = block.keeps_calls_whole or block.layout is not None
        self._padding = PaddingIds(block.model)

    def install(self, hooks: Hooks) -> None:
        """Add the hooks that last for the whole block."""
        hooks.add(self.block.model, "input", self._note_ids)
        hooks.add(self.module, "input", self._start)
        for layer in self.layers or ():
            if layer.module in self.modules:
                check = partial(self._check_running, layer.text)
                hooks.add(self.modules[layer.module], "input", check)

    def _thread(self) -> ThreadState:
        if threading.get_ident() not in self.threads:
            history = History(
                count_virtual_tokens(self.block.model),
                is_encoder=self.part.is_encoder or self.part.is_for_media,
                is_decoder=self.part.prefix == "decoder_",
            )
            self.threads[threading.get_ident()] = ThreadState(history)
        return self.threads[threading.get_ident()]

    def _note_ids(self, args: Any, kwargs: Any) -> None:
        self._thread().history.outer_ids = args[0] if args else kwargs.get("input_ids")

    def _start(self, args: Any, kwargs: Any) -> Any:
        thread = self._thread()
        thread.end()  # an interrupt skips the end of a pass
        call = self._read_call(args, kwargs, self.positions_first)
        call, writers = self._writers_for(call, args, kwargs)
        step = thread.history.advance(call)
        self._check_tokens_are_known(call, step)

        names = [self.part.user_name(writer.name) for writer in writers]
        # With a cache, a model need not repeat what depends only on earlier tokens.
        thread.unreached = set() if step.n_seen else set(names)
        for name, writer in zip(names, writers, strict=True):
            visit = Visit(name, writer, thread.hooks, step, call, self.part.name)
            self.block.prepare(visit)
            arrive = partial(self._arrive, thread, visit)
            writer.add_hook(thread.hooks, arrive, prepend=True)
        thread.hooks.add(self.module, "output", self._check_visits)
        thread.hooks.add(
            self.module, "output", lambda _: thread.end(), always_call=True
        )
        thread.is_running = True
        # The state that is edited may be one of the user's own tensors.
        if self.block.is_editing and any(writer.is_in_place for writer in writers):
            return map_tensors((args, kwargs), lambda key, tensor: tensor.clone())
        return None

    def _read_call(self, args: Any, kwargs: Any, positions_first: bool) -> Call:
        """Return a call, with what marks its padding."""
        call = Call(self.module, args, kwargs, positions_first)
        if self._are_calls_whole and call.ids is None and not call.is_packed:
            # No experiment will tell the order, but a mask has the rows of its inputs.
            other = Call(self.module, args, kwargs, not positions_first)
            call = max(call, other, key=lambda each: len(each.batch.tensors))
        search = self._thread().searches[call.positions_first]
        if not call.is_packed and search.open_keys(call.batch):
            runner = CallRunner(self.block.model, self.part.name, call)
            search.examine(call.batch, runner, keeps_rows=self._are_calls_whole)
        call.mark_padding(search)
        return call

    def _writers_for(
        self, call: Call, args: Any, kwargs: Any
    ) -> tuple[Call, list[Writer]]:
        """Return a call as it is best read, and the layers that it reaches."""
        self._are_calls_whole |= call.is_packed
        layers = self._layers_of(call)
        if self._key(call, layers) not in self._writers:
            call, writers = self._find_writers(call, args, kwargs, layers)
            self.positions_first = call.positions_first
            self._writers[self._key(call, layers)] = writers
            warn_of(self.block.selection.cautions(call.batch))
        writers = self._writers[self._key(call, layers)]
        counts = self._count_calls(call, counted_from_last(writers))
        return call, [writer.in_pass(counts) for writer in writers]

    def _key(self, call: Call, layers: Sequence[str] | None) -> tuple[Any, ...]:
        arguments = frozenset(() if self._are_calls_whole else call.batch.tensors)
        return arguments, call.batch.found, *(layers or ())

    def _layers_of(self, call: Call) -> list[str] | None:
        """Return the layers of a call, whose loops may differ from the last one's."""
        if self.layers is None:
            return None
        points = {(n.module, n.side) for n in self.layers if n.call == EVERY}
        counts = self._count_calls(call, points)
        names = []
        for name in self.layers:
            n_calls = counts[name.module, name.side]
            names += with_each_call(name, n_calls) if name.call == EVERY else [name]
        return [name.text for name in names]

    def _count_calls(
        self, call: Call, points: Collection[tuple[str, str]]
    ) -> CallCounts:
        if not points:
            return Counter()
        with self._trying():
            runner = CallRunner(self.block.model, self.part.name, call)
            return runner.count_calls(call.batch, points)

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Run trial passes, which leave no trace in the user's own."""
        import torch

        model = self.block.model
        with experimenting(), evaluating(model), torch.random.fork_rng(devices=[]):
            yield

    @property
    def _counted_positions(self) -> list[Position]:
        """The positions for which it matters which tokens are real."""
        positions = self.block.selection.positions.values()
        # It does no harm to edit padding.
        return [p for p in positions if p is not ALL or not self.block.is_editing]

    def _check_tokens_are_known(self, call: Call, step: Step) -> None:
        if not (positions := self._counted_positions):
            return
        if not step.knows_padding:
            raise ValueError(
                "positions cannot be counted under an attention mask that is not 2-D. "
                "Pass a 2-D attention_mask, to generate too."
            )
        if not (call.has_given_mask or step.n_seen or present_generation()):
            self._padding.require_masks(
                {str(call.ids): call.batch.tensors[str(call.ids)]}
            )
        is_head = not self.part.name
        has_roles = any(isinstance(position, Role) for position in positions)
        if (
            step.pace == Pace.UNKNOWN
            or (step.pace == Pace.DRAFTS and is_head)
            or (step.pace == Pace.BEAMS and has_roles and call.has_cache)
            or (step.pace != Pace.ONE_BY_ONE and not self.block.is_editing)
        ):
            way_out = (
                "Generate plainly, or edit at positions='all'."
                if self.block.is_editing
                else "Generate first, and then watch the model read the result."
            )
            raise ValueError(
                "These positions cannot be followed, since generate does not add one "
                "token to each text in each pass. That is so with beams, drafted "
                f"tokens and guidance. {way_out}"
            )

    def _arrive(self, thread: ThreadState, visit: Visit, value: Any) -> None:
        """Note that a pass has reached a layer, and check the positions against it."""
        thread.unreached.discard(visit.name)
        tensor, _ = unpack(visit.writer.place.tensor_in(value))
        if tensor is None:
            raise ValueError(f"Layer {visit.name!r} has no tensor.")
        site, batch = visit.writer.locate(tensor, visit.step.batch)
        self.block.selection.check_rows(batch.n_rows)
        are_last = all(
            isinstance(position, Index) and (position.index == -1).all()
            for position in self._counted_positions
        )
        if visit.has_last_token_only(site) and not are_last:
            raise ValueError(
                f"In this call, layer {visit.name!r} runs only on the last tokens, as "
                "it does in generate. Use positions='last', or name the last hidden "
                "state."
            )

    def _check_visits(self, output: Any) -> None:
        if unreached := list(self._thread().unreached):
            raise ValueError(f"This call does not reach layer {unreached[0]!r}.")

    def _check_running(self, layer: str, args: Any, kwargs: Any) -> None:
        if not self._thread().is_running:
            raise ValueError(
                f"Layer {layer!r} runs outside a call of the model, so its rows "
                "and padding are unknown. Call model(...) and not one of its methods, "
                "or pass the part that you call as the model. Gradient checkpointing "
                "must be off."
            )

    def _find_writers(
        self, call: Call, args: Any, kwargs: Any, layers: Sequence[str] | None
    ) -> tuple[Call, list[Writer]]:
        model = self.block.model
        with self._trying():
            if not self._are_calls_whole:
                try:
                    return self._find_by_experiments(args, kwargs, layers)
                except Exception:
                    # The rows of a user's own model may belong together.
                    if is_hugging_face(self.module):
                        raise
                    self._are_calls_whole = True
            runner = CallRunner(model, self.part.name, call)
            return call, whole_call_writers(runner, layers, self.block.layout)

    def _find_by_experiments(
        self, args: Any, kwargs: Any, layers: Sequence[str] | None
    ) -> tuple[Call, list[Writer]]:
        """Try the inputs with rows first, and then with positions first."""
        model = self.block.model
        errors = []
        for positions_first in (self.positions_first, not self.positions_first):
            call = self._read_call(args, kwargs, positions_first)
            runner = CallRunner(model, self.part.name, call)
            try:
                choice = choose_sites(model, call.sample(), layers, runner=runner)
                _check_rows_are_apart(choice.survey, Place(self.part.name))
            except Exception as error:
                errors.append(error)
            else:
                warn_of(choice.cautions)
                return call, [SurveyedWriter(choice, site) for site in choice.sites]
        errors[0].add_note(
            "skrep was finding the layer's axes, by running two of the rows of this "
            "call in eval mode. With layout=, it leaves the call whole."
        )
        raise errors[0]


def _layers_by_part(block: Block) -> dict[ModelPart, list[Name] | None]:
    """Return the layers that lie in each part. None stands for the default ones."""
    runner = Runner(block.model)
    if block.layers is None and not is_hugging_face(block.model):
        return {ModelPart(""): None}
    parts = _parts(runner)
    found: dict[ModelPart, Any] = defaultdict(list)
    for text in as_patterns("hidden_*" if block.layers is None else block.layers):
        pattern = parse(text, runner.modules)
        if is_state(text, runner):
            part = _part_with_state(runner, parts, pattern.module)
            found[part].append(part.local_name(pattern))
            continue
        for name in with_each_module(pattern, runner.modules):
            around = [
                part
                for part in parts
                if name.module.startswith(f"{part.name}.")
                or (
                    part.is_for_media
                    and (name.module, name.side) == (part.name, "output")
                )
            ]
            part = max(
                around, key=lambda candidate: len(candidate.name), default=ModelPart("")
            )
            found[part].append(name)
    return found


def _parts(runner: Runner) -> list[ModelPart]:
    """Return the parts of the Hugging Face models in a model."""
    names = {id(module): name for name, module in reversed(runner.modules.items())}
    parts = []
    for inner in outermost_hugging_face(runner.model):
        towers = towers_of(inner.base_model)
        if inner.config.is_encoder_decoder:
            parts.append(ModelPart(names[id(inner.get_encoder())], is_encoder=True))
            parts.append(ModelPart(names[id(inner.get_decoder())], "decoder_"))
        elif len(towers) > 1:
            parts += [
                ModelPart(names[id(tower)], f"{kind}_")
                for kind, tower in towers.items()
            ]
        else:
            parts.append(ModelPart(names[id(body_of(inner))]))
            parts += [
                ModelPart(names[id(module)], is_for_media=True)
                for module in _media_modules(inner)
            ]
    return parts


def _media_modules(model: Any) -> list[Any]:
    """Return the modules beside a decoder, which ``generate`` may call alone."""
    if model.config.get_text_config() is model.config:
        return []
    modules = list(body_of(model).children())
    decoder = model.get_decoder()
    return [m for m in modules if m is not decoder] if decoder in modules else []


def _part_with_state(
    runner: Runner, parts: Sequence[ModelPart], layer: str
) -> ModelPart:
    if len(outermost_hugging_face(runner.model)) > 1:
        raise ValueError(
            f"The model holds several transformers models, so {layer!r} is ambiguous. "
            "Pass one of them as the model, or name a module."
        )
    for part in parts:
        if part.prefix == layer.partition("hidden_")[0]:
            return part
    starts = [f"{part.prefix}hidden_" for part in parts]
    raise ValueError(f"This model's states start with {starts}; got {layer!r}.")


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
