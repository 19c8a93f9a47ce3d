"""Untrained twins."""

from typing import Any

from .._math._types import Seed
from .._validation import check_rng
from ._sklearn import untrained_copy


def random_twin(model: Any, *, random_state: Seed = None) -> Any:
    """Return the same architecture, freshly initialised in its own way.

    The steps before the network in a Pipeline are copied as fitted, so that the twin
    sees the inputs that the model saw.

    Parameters
    ----------
    model : estimator
        Anything that `extract_layers` takes. It is left unchanged.
    random_state : int, Generator or RandomState, default=None
        The source of the new weights.

    Returns
    -------
    estimator
        A network of the same class, ready for `extract_layers`.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import RandomReLUFeatures, random_twin
    >>> net = RandomReLUFeatures(8, random_state=0).fit(np.eye(5))
    >>> twin = random_twin(net, random_state=0)
    >>> np.allclose(twin.weights_[0], net.weights_[0])
    False
    """
    return untrained_copy(model, check_rng(random_state))
