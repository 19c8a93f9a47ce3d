"""Edit a layer while a torch model runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._core._device import is_tensor
from .._inputs._arrays import check_matrix
from .._inputs._layers import layer_name
from .._inputs._options import check_option
from .._inputs._torch import is_module, uncompiled
from ..exceptions import Caution, warn_of
from ..networks.sites._follower import Block, Visit, following
from ..networks.sites._names import as_patterns, matches
from ..networks.sites._positions import Selection, check_positions
from ..networks.sites._site import Site
from ..networks.sites._writer import Change, on_units
from ..probing._eraser import ConceptEraser
from ._edits import MODES, Edit, apply_checked, moved


@contextmanager
def intervene(
    model: Any,
    layer: Any,
    edit: Any = None,
    *,
    mode: str = "add",
    positions: Any = "all",
    tokenizer: Any = None,
    template_options: Mapping[str, Any] | None = None,
    layout: str | Mapping[str, str] | None = None,
) -> Iterator[None]:
    """Edit some layers in every forward pass inside a ``with`` block.

    The edit reaches everything that comes after its layer, and gradients flow through
    it. The model is as it was afterwards, even after an error. At the first call, all
    the layers' axes are found by a few passes of two of that call's rows.

    Parameters
    ----------
    model : torch module
        Call it, or its ``generate``, inside the block.
    layer : str, list of str or mapping
        Names or patterns, as in `extract_layers`. A mapping gives each its own edit,
        and `edit` is then left out.
    edit : array-like of shape (n_units,), ConceptEraser, Edit or callable, default=None
        A vector is added to the units at each position, and a fitted eraser or `Edit`
        is applied to them. A function gets a copy of the whole layer as a tensor with
        its rows first, and returns one of that shape, which is used at `positions`.
    mode : {"add", "remove"}, default="add"
        What is done with a vector. "remove" projects its direction out.
    positions : str, int, array, slice or mapping, default="all"
        Where to edit, as in `extract_layers`; a mapping stands for all of its values.
        "generated" gives the new tokens of ``generate``, and "prompt" the others. While
        generating with a cache, "last" is the last token of the prompt and then each
        new one.
    tokenizer : transformers tokenizer, default=None
        Tells which ids are special, and where the messages of a chat are.
    template_options : dict, default=None
        Options of the tokenizer's chat template, as in `extract_layers`.
    layout : str or mapping of layer to str, default=None
        The role of each axis, as in `extract_layers`, where no experiment settles it.

    See Also
    --------
    intervention_test : Fits the edits, and compares them with random ones.
    MassMeanProbe : Its ``direction_`` is a vector to add.

    Examples
    --------
    >>> import torch
    >>> from skrep import intervene
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    >>> with intervene(model, "0", [-100, -100]):
    ...     model(torch.ones(1, 2)).tolist()
    [[0.0, 0.0]]
    """
    if not is_module(model):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}.")
    mode = check_option(mode, "mode", MODES)
    model = uncompiled(model)
    selection = check_positions(positions, model, tokenizer, template_options)
    edits = _edits_by_pattern(layer, edit)
    is_shared = not (edit is None or isinstance(edit, Mapping))
    with editing(
        model, edits, selection, layout, mode, is_shared=is_shared
    ) as unedited:
        yield
    if unedited:
        caution = Caution(
            "never_edited",
            f"Layer {unedited[0]!r} was never edited. Inside the block, call "
            "model(...) or its generate, and not its forward. A position must be "
            "one that the text reaches.",
        )
        warn_of([caution], stacklevel=3)


@contextmanager
def editing(
    model: Any,
    edits: Mapping[str, Any],
    selection: Selection,
    layout: Any,
    mode: str = "add",
    *,
    is_shared: bool = False,
) -> Iterator[list[str]]:
    """Do what `intervene` does, and at the end list the patterns that were not edited.

    Patterns may overlap only if one edit `is_shared` by all of them.
    """
    functions = {pattern: _as_function(edit, mode) for pattern, edit in edits.items()}
    modules = dict(model.named_modules(remove_duplicate=False))
    edited: set[str] = set()

    @cache
    def patterns_of(layer: str) -> list[str]:
        return [pattern for pattern in functions if matches(layer, pattern, modules)]

    def prepare(visit: Visit) -> None:
        patterns = patterns_of(visit.name)
        if len(patterns) > 1 and not is_shared:
            raise ValueError(f"Layer {visit.name!r} has several edits: {patterns}.")
        change = Change(
            functions[patterns[0]],
            selection.positions.values(),
            partial(edited.update, patterns),
        )
        visit.writer.add_edit(visit.hooks, visit.step.batch, change)

    block = Block(model, list(functions), layout, selection, prepare, is_editing=True)
    unedited: list[str] = []
    with following(block)():
        yield unedited
    unedited += [pattern for pattern in edits if pattern not in edited]


def _edits_by_pattern(layer: Any, edit: Any) -> Mapping[str, Any]:
    if isinstance(layer, Mapping) == (edit is not None) or layer is None:
        raise TypeError(
            "Pass layers and an edit, or only a mapping from layers to their edits."
        )
    patterns = as_patterns(layer)
    edits = layer if edit is None else edit
    if not isinstance(edits, Mapping):
        return dict.fromkeys(patterns, edit)
    edits = {layer_name(name): of_layer for name, of_layer in edits.items()}
    if set(edits) != set(patterns):
        raise ValueError(f"edit is for {list(edits)}, but the layers are {patterns}.")
    return edits


def _as_function(edit: Any, mode: str) -> Callable[[Site, Any], Any]:
    """Return an edit as a function of a site and its values."""
    if mode == "remove" and (callable(edit) or hasattr(edit, "fit")):
        raise TypeError(f"mode='remove' needs a vector, got {type(edit).__name__}.")
    if isinstance(edit, ConceptEraser):
        check_is_fitted(edit)
        return partial(_on_rows_of_width, edit.erase, edit.n_features_in_)
    if isinstance(edit, Edit):
        return lambda site, values: on_units(
            partial(apply_checked, edit, rows=np.arange(len(values))), site, values
        )
    if callable(edit):
        return lambda site, values: edit(values)
    if hasattr(edit, "fit"):
        raise TypeError(
            "edit must be a vector, a fitted ConceptEraser or a function, got "
            f"{type(edit).__name__}. Of a MassMeanProbe, pass direction_."
        )
    shape = tuple(np.shape(edit))
    if not shape or shape[:-1] not in ((), (1,)):
        raise ValueError(
            f"edit must be one vector, got the shape {shape}. To add another vector to "
            "each row, pass a function."
        )
    vector = check_matrix(edit, "edit").ravel()
    if mode == "remove" and not vector.any():
        raise ValueError("edit is all 0, so it has no direction to remove.")
    # A tensor is kept as it is, so that it can be trained.
    return partial(
        _on_rows_of_width,
        partial(_move, edit if is_tensor(edit) else vector, mode),
        len(vector),
    )


def _move(vector: Any, mode: str, units: Any) -> Any:
    import torch

    if not is_tensor(vector):
        vector = torch.from_numpy(np.array(vector, dtype=float))
    dtype = torch.promote_types(units.dtype, torch.float32)
    return moved(units.to(dtype), vector.to(dtype).to(units.device), mode)


def _on_rows_of_width(
    function: Callable[[Any], Any], width: int, site: Site, values: Any
) -> Any:
    """Apply a function to each position's units, or to each whole row, flattened."""
    row_size = values.shape[1:].numel()
    if width == row_size:
        return function(values.reshape(len(values), width)).reshape(values.shape)
    n_positions = np.prod([values.shape[axis] for axis in site.position_axes()])
    if width * n_positions != row_size:
        raise ValueError(
            f"edit has {width} units, but layer {site.name!r} has "
            f"{row_size // int(n_positions)}."
        )
    return on_units(function, site, values)
