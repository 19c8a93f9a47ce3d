"""Run a user's torch module and leave it as it was. torch is imported only if it is."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from ._arrays import is_tensor


def is_module(model: Any) -> bool:
    """Tell whether `model` is a torch module, without importing torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_hugging_face(model: Any) -> bool:
    """Tell whether `model` is a transformers model, without importing transformers."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Switch off dropout and gradients, then give each submodule its mode back."""
    import torch

    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def as_input(values: Any, model: Any, *, as_float: bool = False) -> Any:
    """Return a copy on the model's device; floats take the model's precision."""
    import torch

    tensor = (
        values.detach() if is_tensor(values) else torch.from_numpy(np.array(values))
    )
    own = (
        t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()
    )
    like = next(own, tensor if tensor.is_floating_point() else tensor.float())
    dtype = like.dtype if as_float or tensor.is_floating_point() else tensor.dtype
    return tensor.to(like.device, dtype, copy=is_tensor(values))
