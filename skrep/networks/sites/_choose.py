"""Turn a ``layers`` argument into sites."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from inspect import signature
from typing import Any, NamedTuple, NoReturn

from ..._inputs._layers import layer_name
from ..._inputs._torch import is_hugging_face, outermost_hugging_face
from ...exceptions import Caution
from ..running._batch import Batch, input_axes
from ..running._hooks import experimenting
from ..running._limits import check_length
from ..running._places import Place, Runner
from ..running._trace import Trace, is_fed, towers_of
from ._axis_survey import AxisSurvey
from ._defaults import default_names, further_tensors, left_out
from ._heads import Splitter
from ._names import (
    EVERY,
    Name,
    as_patterns,
    matches,
    parse,
    select_layers,
    with_each_call,
    with_each_module,
)
from ._site import Site

STATE_PREFIXES = tuple(
    f"{p}hidden_" for p in ("", "decoder_", "text_", "vision_", "audio_")
)


class Choice(NamedTuple):
    """The sites that were asked for, and what it takes to read them."""

    runner: Runner
    sites: list[Site]
    survey: AxisSurvey
    trace: Trace
    cautions: list[Caution]


@experimenting()
def choose_sites(
    model: Any,
    batch: Batch,
    layers: Any,
    layout: Any = None,
    *,
    everything: bool = False,
    runner: Runner | None = None,
    splitter: Splitter | None = None,
) -> Choice:
    """Find the layers on two rows of a batch; with `everything`, all that there are.

    A `splitter` says into how many heads a layer is cut, where one of them is named.
    """
    pair = batch.take([0, batch.n_rows - 1])
    for axis in input_axes(pair):
        if axis.mask is not None:
            pair = pair.padded_on_the_right(axis)
    patterns = None if layers is None else as_patterns(layers)
    runner = runner or _runner_for(model, pair, patterns)
    with_states = wants_states(patterns, runner)
    trace = Trace(runner, pair, with_states=with_states or everything)
    trace.confirm_states()

    places = _all_places(trace) if everything else find_places(trace, patterns)
    survey = AxisSurvey(runner, pair, set(places.values()))
    layouts = layouts_by_layer(layout, places, runner.modules)
    splitter = splitter or Splitter("heads")
    are_defaults = patterns is None and not (everything or with_states)
    sites = []
    unread = []
    for name, place in places.items():
        is_further = are_defaults and bool(place.path)
        # One layout for all layers is that of each block's first tensor.
        has_layout = not is_further or isinstance(layout, Mapping)
        site = survey.site(
            name.text, place, trace, layouts[name] if has_layout else None
        )
        if site is None and not (are_defaults or everything):
            raise ValueError(
                f"Layer {name.key!r} does not have a tensor with one row for each "
                "input."
            )
        if site is None or (is_further and site.positions is None):
            unread += [name.text] * (are_defaults and survey.depends_on_inputs(place))
        elif name.head is not None:
            sites.append(splitter.one_head(site, trace, name.head))
        elif not is_further or survey.is_a_stream(site):
            sites.append(site)
    if not sites and with_states:
        raise ValueError(
            "This model returns no hidden states; name its modules in layers."
        )
    if not sites:
        raise ValueError(
            "Found no layer with one row for each input; name some in layers."
        )
    return Choice(runner, sites, survey, trace, list(left_out(unread)))


def find_places(trace: Trace, patterns: Sequence[str] | None) -> dict[Name, Place]:
    """Return the places that patterns match, or without any the default ones."""
    model = trace.runner.model
    if patterns is not None:
        return {
            name: place
            for pattern in patterns
            for name, place in _places_matching(pattern, trace)
        }
    if is_hugging_face(model):
        states = trace.states.items()
        places = {Name(n): p for n, p in states if not n.startswith("decoder_")}
    else:
        places = {name: name.place for name in default_names(trace)}
    if trace.error is not None and not (places and is_hugging_face(model)):
        explain(trace.error, trace)
    return places


def _all_places(trace: Trace) -> dict[Name, Place]:
    """Return the states, and each tensor of each module's first and last call."""
    places = {Name(name): place for name, place in trace.states.items()}
    for (module, side), n_calls in trace.n_calls.items():
        if side != "output" or not module:
            continue
        # After an error, the last call is not known.
        calls = [None] if n_calls == 1 else ["0"] if trace.error else ["0", "-1"]
        for first in (Name(module, call) for call in calls):
            places |= {n: n.place for n in [first, *further_tensors(first, trace)]}
    if trace.error is not None and not places:
        explain(trace.error, trace)
    return places


def wants_states(patterns: Sequence[str] | None, runner: Runner) -> bool:
    """Tell whether any of the layers are hidden states."""
    if patterns is None:
        return is_hugging_face(runner.model)
    return any(is_state(pattern, runner) for pattern in patterns)


def is_state(pattern: str, runner: Runner) -> bool:
    """Tell whether a pattern asks for hidden states, and not for modules."""
    module = parse(pattern, runner.modules).module
    return module.startswith(STATE_PREFIXES) and not (
        outermost_hugging_face(runner.model) == [] or module in runner.modules
    )


def _places_matching(text: str, trace: Trace) -> Iterator[tuple[Name, Place]]:
    """Yield the layers that one pattern stands for."""
    modules = trace.runner.modules
    pattern = parse(text, modules)
    if is_state(text, trace.runner):
        layer = pattern._replace(head=None).text
        for state in _states_matching(layer, trace):
            yield Name(state, head=pattern.head), trace.states[state]
        return
    for of_module in with_each_module(pattern, modules):
        n_calls = trace.n_calls[of_module.module, of_module.side]
        if trace.error is not None and not n_calls:
            explain(trace.error, trace)
        for of_call in with_each_call(of_module, n_calls):
            for name in _with_each_tensor(of_call, trace):
                yield name, name.place


def _with_each_tensor(pattern: Name, trace: Trace) -> list[Name]:
    """Return the name of each tensor that is meant, of those that one call returns."""
    if not pattern.path:
        return [pattern]
    names = [pattern._replace(path=path) for path in trace.paths(pattern.place)]
    if pattern.path == (EVERY,) and names:
        return names
    if trace.has_tensor(pattern.place):
        return [pattern]
    hint = ""
    if outermost_hugging_face(trace.runner.model):
        hint = " Attention patterns need a model with attn_implementation='eager'."
    raise ValueError(
        f"There is no tensor {pattern.key!r}. That module returns "
        f"{[name.key for name in names]}.{hint}"
    )


def _states_matching(pattern: str, trace: Trace) -> list[str]:
    prefix = pattern.partition("hidden_")[0] + "hidden_"
    if not any(name.startswith(prefix) for name in trace.states):
        if trace.error is not None:
            explain(trace.error, trace)
        if not trace.states:
            raise ValueError(
                "This model returns no hidden states; name its modules in layers."
            )
    return select_layers(pattern, list(trace.states))


def layouts_by_layer(
    layout: Any, names: Collection[Name], modules: Collection[str]
) -> dict[Name, Any]:
    """Return each layer's layout, or None, from a ``layout`` argument."""
    if not isinstance(layout, Mapping):
        return dict.fromkeys(names, layout)
    layouts = dict.fromkeys(names)
    by_text = {name.text: name for name in names}
    for pattern, of_pattern in zip(
        map(layer_name, layout), layout.values(), strict=True
    ):
        found = [text for text in by_text if matches(text, pattern, modules)]
        for text in found or select_layers(pattern, list(by_text)):
            layouts[by_text[text]] = of_pattern
    return layouts


def _runner_for(model: Any, batch: Batch, patterns: Sequence[str] | None) -> Runner:
    """Return a runner for the one tower that holds all the layers, or for the model."""
    whole = Runner(model)
    towers = towers_of(model.base_model) if is_hugging_face(model) else {}
    # Only in a model that compares its towers' outputs does neither feed the other.
    if len(towers) < 2 or not hasattr(model.base_model, "logit_scale"):
        return whole
    names = {id(module): name for name, module in whole.modules.items()}
    fed = {
        kind: names[id(tower)] for kind, tower in towers.items() if is_fed(tower, batch)
    }
    for kind, name in fed.items():
        starts = (f"{name}.", f"{kind}_hidden_", "hidden_")
        if patterns is None:
            holds_all = len(fed) == 1
        else:
            modules = (parse(pattern, whole.modules).module for pattern in patterns)
            holds_all = all(f"{module}.".startswith(starts) for module in modules)
        if holds_all:
            return Runner(model, name)
    return whole


def explain(error: Exception, trace: Trace) -> NoReturn:
    """Raise the error of a forward pass, with what to pass if that can be told."""
    runner = trace.runner
    batch = trace.batch
    check_length(runner.model, batch, error)
    if "" not in batch.tensors:
        arguments = {key: None for key in batch.tensors if runner.takes(key)}
        try:
            signature(runner.entry.forward).bind(**arguments)
        except TypeError:
            raise TypeError(
                f"The model takes {list(runner.parameters)}, but inputs has "
                f"{list(batch.tensors)}. Use those names as keys. If the model wraps a "
                "transformers model, as SentenceTransformer does, pass that inner one."
            ) from error
    if "decoder_input_ids" not in batch.tensors and _is_past_the_encoder(trace):
        error.add_note(
            "A decoder's layers and outputs need decoder_input_ids among the inputs."
        )
    raise error


def _is_past_the_encoder(trace: Trace) -> bool:
    """Tell whether a pass of an encoder-decoder got to the end of its encoder."""
    model = trace.runner.model
    if not (is_hugging_face(model) and model.config.is_encoder_decoder):
        return False
    return any(
        module is model.get_encoder() and trace.n_calls[name, "output"]
        for name, module in trace.runner.modules.items()
    )
