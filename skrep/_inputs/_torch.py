"""Run a user's torch module and leave it as it was. torch is imported only if it is."""

import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np

from .._core._device import is_tensor

LOWEST_VERSIONS = {"torch": (2, 6), "transformers": (4, 57)}

_lock = threading.RLock()
# For each change that is in force, how to undo it and who still needs it.
_changes: dict[Any, tuple[ExitStack, set[object]]] = {}


def is_module(model: Any) -> bool:
    """Tell whether `model` is a torch module, without importing torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_device(place: Any) -> bool:
    """Tell whether `place` is a torch device, without importing torch."""
    return "torch" in sys.modules and isinstance(place, sys.modules["torch"].device)


def is_hugging_face(model: Any) -> bool:
    """Tell whether `model` is a transformers model, without importing transformers."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


@contextmanager
def shared_change(key: Any, change: Callable[[ExitStack], Any]) -> Iterator[None]:
    """Keep a change in force while any thread needs it.

    The first to come calls `change`, which says on the stack how it is undone. The last
    to leave undoes it.
    """
    holder = object()
    try:
        with _lock:
            undo, holders = _changes.setdefault(key, (ExitStack(), set()))
            holders.add(holder)
            if len(holders) == 1:
                change(undo)
        yield
    finally:
        with _lock:
            undo, holders = _changes.get(key, (ExitStack(), set()))
            holders.discard(holder)
            if not holders:
                _changes.pop(key, None)
                undo.close()


@contextmanager
def running_eagerly() -> Iterator[None]:
    """Switch off compiled and fused code, in which no hook sees a layer as it is."""
    _check_versions()
    with (
        shared_change(("thread", threading.get_ident()), lambda undo: None),
        shared_change("fused attention", _switch_off_fused_attention),
        # Nothing can be compiled before this module is imported, which is slow.
        shared_change("compiler", _switch_off_compiler)
        if "torch._dynamo" in sys.modules
        else nullcontext(),
    ):
        yield


def has_work_of_its_own() -> bool:
    """Tell whether skrep is running or following a model for the present thread."""
    return ("thread", threading.get_ident()) in _changes


def _check_versions() -> None:
    for name, lowest in LOWEST_VERSIONS.items():
        version = str(getattr(sys.modules.get(name), "__version__", ""))
        numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if numbers and numbers < lowest:
            raise ImportError(
                f"To run a model, skrep needs {name} {lowest[0]}.{lowest[1]} or later. "
                f"Version {version} is installed."
            )


def _switch_off_fused_attention(undo: ExitStack) -> None:
    import torch

    attention = torch.backends.mha
    undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
    attention.set_fastpath_enabled(False)


def _switch_off_compiler(undo: ExitStack) -> None:
    import torch

    undo.enter_context(torch.compiler.set_stance("force_eager"))


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Switch off dropout and gradients, then give each submodule its mode back."""
    import torch

    def set_to_eval(undo: ExitStack) -> None:
        undo.callback(
            _set_modes, [(module, module.training) for module in model.modules()]
        )
        model.eval()

    with (
        running_eagerly(),
        torch.inference_mode(False),
        torch.no_grad(),
        shared_change(("mode", id(model)), set_to_eval),
    ):
        yield


def _set_modes(modes: Sequence[tuple[Any, bool]]) -> None:
    # A module may do more in train() than set a flag. Parents come first, since their
    # train() also sets their children.
    for module, training in modes:
        if module.training != training:
            module.train(training)


def count_virtual_tokens(model: Any) -> int:
    """Return how many learned tokens PEFT's prompt or prefix tuning puts first."""
    if "peft" not in sys.modules:
        return 0
    tuned = (
        module
        for module in model.modules()
        if isinstance(module, sys.modules["peft"].PeftModel)
    )
    return max(
        (
            getattr(module.active_peft_config, "num_virtual_tokens", 0)
            for module in tuned
        ),
        default=0,
    )


def uncompiled(model: Any) -> Any:
    """Return the module that ``torch.compile`` wraps, which hooks can be added to."""
    return getattr(model, "_orig_mod", model)


def as_input(values: Any, model: Any, *, as_float: bool = False) -> Any:
    """Return a copy on the model's device; floats take the model's precision."""
    import torch

    tensor = (
        values.detach() if is_tensor(values) else torch.from_numpy(np.array(values))
    )
    model_tensors = (
        t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()
    )
    like = next(model_tensors, tensor if tensor.is_floating_point() else tensor.float())
    dtype = like.dtype if as_float or tensor.is_floating_point() else tensor.dtype
    # Offloaded weights are placeholders, and the model moves its inputs itself.
    device = "cpu" if like.is_meta else like.device
    return tensor.to(device, dtype, copy=is_tensor(values))


def device_of(model: Any) -> Any:
    """Return where a model takes its inputs. An offloaded one moves them itself."""
    first = next(chain(model.parameters(), model.buffers()), None)
    return "cpu" if first is None or first.is_meta else first.device


def outermost_hugging_face(model: Any) -> list[Any]:
    """Return the Hugging Face models that `model` is or holds, less those in them."""
    if is_hugging_face(model):
        return [model]
    return [
        inner for child in model.children() for inner in outermost_hugging_face(child)
    ]


def widest_float(device: Any) -> Any:
    """Return float64, or float32 on Apple's GPUs, which lack it."""
    import torch

    return torch.float32 if device.type == "mps" else torch.float64
