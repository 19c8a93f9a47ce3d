"""Build a Hugging Face model in half precision, with never a whole copy in float32.

Each part draws its weights in float32, since some of torch's initialisers fail in half
precision and others lose their distribution. Then it is narrowed at once.
"""

import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from typing import Any


def build_in(dtype: Any, build: Callable[[], Any], kept_shapes: Collection[Any]) -> Any:
    """Return ``build()``, with all parameters but those of `kept_shapes` in `dtype`."""
    import torch

    if dtype.itemsize >= 4:
        return build()
    thread = threading.get_ident()
    models = []

    def narrow(parameters: Iterable[Any]) -> None:
        for parameter in parameters:
            if parameter.is_floating_point() and parameter.shape not in kept_shapes:
                parameter.data = parameter.data.to(dtype)

    def draw_in_float32(initialise: Callable[[Any], None], module: Any) -> None:
        near = chain([module], module.children())
        own = [p for part in near for p in part.parameters(recurse=False)]
        for parameter in own:
            if parameter.dtype == dtype:
                parameter.data = parameter.data.float()
        initialise(module)
        narrow(own)

    def on_new_part(parent: Any, name: str, part: Any) -> None:
        # Torch's hook sees the modules that any thread builds.
        if part is None or threading.get_ident() != thread:
            return
        narrow(part.parameters(recurse=False))
        if hasattr(parent, "post_init") and "_init_weights" not in vars(parent):
            parent._init_weights = partial(draw_in_float32, parent._init_weights)
            models.append(parent)

    with torch.nn.modules.module.register_module_module_registration_hook(on_new_part):
        built = build()
    for model in models:
        del model._init_weights
    return built
