"""Untrained twins."""

from typing import Any

from ..._core._types import Seed
from ..._inputs._options import check_rng, draw_seed
from ..._inputs._torch import is_module
from .._sklearn import untrained_copy
from ._torch_twin import untrained_module


def random_twin(model: Any, *, random_state: Seed = None) -> Any:
    """Return the same architecture, freshly initialised in its own way.

    A Hugging Face model is built anew from its config. In any other torch module, each
    part's ``reset_parameters`` draws its weights, and a parameter that none sets is an
    error. Batch norms take their statistics from the first inputs that
    `extract_layers` gives the twin. The steps before the network in a Pipeline are
    copied as fitted, so that the twin sees the inputs that the model saw.

    A torch twin is built on the model's device and in its precision. So one seed gives
    other weights on a GPU than on the CPU.

    Parameters
    ----------
    model : estimator or torch module
        Anything that `extract_layers` takes. It is left unchanged, as is torch's
        global random state.
    random_state : int, Generator or RandomState, default=None
        The source of the new weights.

    Returns
    -------
    estimator or torch module
        A network of the same class, ready for `extract_layers`.

    See Also
    --------
    audit_model : Makes and probes the twins for you.
    probe_layers : Takes the twins' layers as ``random_layers``.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import RandomReLUFeatures, random_twin
    >>> net = RandomReLUFeatures(8, random_state=0).fit(np.eye(5))
    >>> twin = random_twin(net, random_state=0)
    >>> np.allclose(twin.weights_[0], net.weights_[0])
    False
    """
    rng = check_rng(random_state)
    if is_module(model):
        return untrained_module(model, draw_seed(rng))
    return untrained_copy(model, rng)
