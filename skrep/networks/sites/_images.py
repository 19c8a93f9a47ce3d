"""Tell the patches of an image from the class and register tokens beside them."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core._device import is_tensor
from ..._core._types import Array
from ..._inputs._torch import evaluating
from ..running._batch import Batch
from ..running._hooks import experimenting
from ..running._nested import main_tensor
from ..running._places import Runner


def images_in(batch: Batch) -> list[str]:
    """Return the names of the inputs that are images or videos."""
    tensors = batch.tensors.items()
    return [key for key, t in tensors if t.ndim > 3 and t.is_floating_point()]


@experimenting()
def find_added_tokens(model: Any, batch: Batch) -> dict[int, Array]:
    """Return which tokens are no patches, for each number of tokens that has some.

    Where a model adds such a token, it is still the same for any image.
    """
    import torch

    pair = batch.take([0, 0])
    generator = torch.Generator().manual_seed(0)
    noise = {
        key: torch.randn(pair.tensors[key].shape, generator=generator).to(
            pair.tensors[key]
        )
        for key in images_in(pair)
    }
    found: dict[int, Array] = {}

    def look(name: str, side: str, value: Any) -> None:
        tokens = main_tensor(value)
        if not (is_tensor(tokens) and tokens.ndim == 3 and 2 in tokens.shape[:2]):
            return
        first, second = tokens.unbind(tokens.shape.index(2))
        is_same = (first == second).all(1).numpy(force=True)
        # Dead channels are also the same, but they lie anywhere.
        if 0 < np.count_nonzero(np.diff(is_same)) <= 2:
            found.setdefault(len(is_same), is_same)

    runner = Runner(model)
    points = [(name, side) for name in runner.modules for side in ("input", "output")]
    # A model may fail after its images are done, as for want of a text.
    with evaluating(model), runner.watching(points, look), suppress(Exception):
        runner.run(replace(pair, tensors=pair.tensors | noise))
    return found
