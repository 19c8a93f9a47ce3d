"""List the layers that a network has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core._types import Array
from .._inputs._torch import evaluating, is_module, uncompiled
from .._results._plots import plot_estimates
from .._results._report import Report
from .._results._tables import Table
from ._sklearn import hidden_layers, layer_names, network_inputs
from .running._feed import Feed
from .sites._choose import choose_sites
from .sites._positions import check_positions


@dataclass(frozen=True, repr=False, eq=False)
class LayerList(Report):
    """The result of `list_layers`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers,)
        The columns are ``name``, ``shape`` (of one row) and ``axes``, which gives the
        role of each axis with rows first. A "?" means that pooling needs ``layout``.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import RandomReLUFeatures, list_layers
    >>> list_layers(RandomReLUFeatures([8, 4]).fit(np.eye(5)), np.eye(5)).table["name"]
    array(['hidden_1', 'hidden_2'], dtype='<U8')
    """

    table: dict[str, Array]

    cautions = ()

    def _tables(self) -> list[Table]:
        title = f"{len(self.table['name'])} layers"
        return [Table.of(title, self.table, self._headers(self.table))]

    def _draw(self, ax: Any) -> Any:
        sizes = np.array([np.prod(shape) for shape in self.table["shape"]], dtype=float)
        label = "values in a row"
        return plot_estimates(self.table["name"].tolist(), {label: sizes}, label, ax)


def list_layers(
    model: Any,
    inputs: Any,
    *,
    tokenizer: Any = None,
    template_options: Mapping[str, Any] | None = None,
) -> LayerList:
    """List what `extract_layers` can read from a network, with shapes and axes.

    The list has the hidden states, and then every tensor that a module returns with
    one row for each input. A repeated module is listed by its first and last call. Add
    ":input" to a module's name to read what it takes instead.

    Parameters
    ----------
    model : estimator or torch module
        Anything that `extract_layers` takes.
    inputs : array-like of shape (n_samples, ...), dict of them, DataLoader, or list
        As in `extract_layers`. Only two rows are run.
    tokenizer : transformers tokenizer, default=None
        The model's own, if `inputs` holds texts or chats.
    template_options : dict, default=None
        Options of the tokenizer's chat template, as in `extract_layers`.

    Returns
    -------
    LayerList
        A row for each layer.

    See Also
    --------
    extract_layers : Read the layers.

    Examples
    --------
    >>> import torch
    >>> from skrep import list_layers
    >>> model = torch.nn.Sequential(torch.nn.Conv1d(3, 8, 1), torch.nn.GLU(1))
    >>> list_layers(model, torch.ones(10, 3, 5))
    2 layers
    name  shape   axes
    0     (8, 5)  batch,unit,position
    1     (4, 5)  batch,unit,position
    """
    if is_module(model):
        model = uncompiled(model)
        with evaluating(model):
            inputs = check_positions("all", model, tokenizer, template_options).encode(
                inputs
            )
            first = Feed(model, inputs, 2).sample(2)
            sites = choose_sites(model, first, None, everything=True).sites
        rows = [(site.name, site.shape, site.describe_axes()) for site in sites]
    else:
        net, X = network_inputs(model, inputs)
        layers = zip(layer_names(model), hidden_layers(net, X[:1]), strict=True)
        rows = [(name, layer.shape[1:], "batch,unit") for name, layer in layers]
    names, shapes, axes = zip(*rows, strict=True)
    table = {
        "name": np.array(names),
        "shape": np.fromiter(shapes, object),
        "axes": np.array(axes),
    }
    return LayerList(table)
