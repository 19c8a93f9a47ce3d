"""Untrained twins of torch modules."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from itertools import chain
from operator import attrgetter
from tempfile import TemporaryDirectory
from typing import Any

from ..._core._device import is_tensor
from ..._inputs._torch import is_hugging_face, outermost_hugging_face, uncompiled
from ...exceptions import Caution, warn_of
from ..running._feed import Feed
from ..running._hooks import Hooks, experimenting
from ..running._places import Runner
from ._precision import build_in

# Marks a twin's batch norms until they have seen inputs.
UNCALIBRATED = "_skrep_uncalibrated"
CALIBRATION_ROWS = 64


# As many as torch itself runs when it adds a spectral norm.
N_POWER_ITERATIONS = 15

# In a matrix that was drawn, nearly all entries differ from those of its first row.
MIN_SHARE_UNLIKE = 0.8

# What adapters and the compiler put into the name of a parameter that they wrap.
WRAPPERS = ("base_layer.", "original_module.", "_orig_mod.")

# New weights are drawn from torch's global generators.
_drawing = threading.Lock()


def untrained_module(model: Any, seed: int) -> Any:
    """Return the module with new weights, in eval mode, where the model is."""
    import torch

    model = uncompiled(model)
    device = _device_to_build_on(model)
    with _drawing, torch.inference_mode(False), _seeded(device, seed), torch.no_grad():
        with device:
            twin = (
                _from_config(model) if is_hugging_face(model) else _reinitialised(model)
            )
        for module in twin.modules():
            if getattr(module, "running_var", None) is not None:
                setattr(module, UNCALIBRATED, True)
        return _placed_like(twin, model).eval()


def _is_spread(model: Any) -> bool:
    """Tell whether Accelerate has put a model on several devices, or on the disk."""
    places = getattr(model, "hf_device_map", {})
    is_offloaded = any(p.is_meta for p in model.parameters())
    return len(set(places.values())) > 1 or bool(places and is_offloaded)


def _device_to_build_on(model: Any) -> Any:
    """Return the model's device, or the host for a model that is not all on one."""
    import torch

    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1 or _is_spread(model) or torch.device("meta") in devices:
        return torch.device("cpu")
    return devices.pop()


@contextmanager
def _seeded(device: Any, seed: int) -> Iterator[None]:
    """Seed the generators of the host and of one device, and put them back after."""
    import torch

    is_host = device.type == "cpu"
    forked = (
        {"devices": []}
        if is_host
        else {"devices": [device], "device_type": device.type}
    )
    with torch.random.fork_rng(**forked):
        torch.default_generator.manual_seed(seed)
        if not is_host:
            state = torch.Generator(device).manual_seed(seed).get_state()
            getattr(torch, device.type).set_rng_state(state, device)
        yield


def _placed_like(twin: Any, model: Any) -> Any:
    """Put a twin on the model's device, or spread it over its devices."""
    first = next((p for p in model.parameters() if not p.is_meta), None)
    if _is_spread(model):
        from accelerate import dispatch_model

        for inner in outermost_hugging_face(twin):
            folder = TemporaryDirectory(prefix="skrep-", ignore_cleanup_errors=True)
            weakref.finalize(inner, folder.cleanup)
            dispatch_model(inner, model.hf_device_map, offload_dir=folder.name)
        return twin
    return twin if first is None else twin.to(first.device)


def _from_config(model: Any) -> Any:
    """Return the base architecture, without adapters and with plain weights."""
    import torch

    config = deepcopy(model.config)
    is_quantised = vars(config).pop("quantization_config", None) is not None
    # A model in half precision may keep some tensors, such as frequencies, in float32.
    originals = _base_tensors(model, model.named_parameters(remove_duplicate=False))
    buffers = _base_tensors(model, model.named_buffers())
    plain = {
        name: tensor
        for name, tensor in (originals | buffers).items()
        if _is_plain(tensor)
    }
    weights = [plain[name] for name in originals if name in plain]
    dtypes = [torch.float32, *(weight.dtype for weight in weights)]
    narrowest = min(dtypes, key=attrgetter("itemsize"))
    wider_shapes = {weight.shape for weight in weights if weight.dtype != narrowest}

    # init_weights() would skip every parameter that was loaded from a checkpoint.
    twin = build_in(narrowest, lambda: type(model)(config), wider_shapes)
    new = dict(twin.named_parameters(remove_duplicate=False))
    sizes: Counter[Any] = Counter({torch.float32: 0})
    for name in plain.keys() & new.keys():
        sizes[plain[name].dtype] += plain[name].numel()
    for name, tensor in chain(twin.named_parameters(), twin.named_buffers()):
        if name in plain:
            tensor.data = tensor.data.to(plain[name].dtype)
        elif name in new and tensor.is_floating_point():
            tensor.data = tensor.data.to(sizes.most_common(1)[0][0])

    for name, old in originals.items():
        if is_quantised or name not in plain:  # its weights are packed, beside scales
            continue
        if name not in new or new[name].shape != old.shape:
            raise ValueError(
                f"The model's config does not describe its parameter {name!r}, so no "
                "twin can be built from it. Build an untrained model as you built "
                "this one."
            )
        if old.is_meta:  # offloaded
            continue
        is_drawn = new[name].requires_grad and _is_irregular_matrix(old)
        if is_drawn and new[name].equal(old.to(new[name])):
            raise ValueError(
                f"Building the model from its config did not redraw {name!r}."
            )
    return twin


def _is_irregular_matrix(weights: Any) -> bool:
    """Tell whether weights look drawn or learned, and not set by a formula.

    A formula gives vectors, equal rows or a diagonal, as Mamba's and RWKV's do.
    """
    matrix = weights.squeeze()
    if matrix.ndim < 2 or not matrix.numel():
        return False
    return bool((matrix != matrix[0]).sum() > matrix[1:].numel() * MIN_SHARE_UNLIKE)


def _base_tensors(model: Any, named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return tensors by their names in the base architecture, less adapters' own."""
    wrapping = tuple(
        f"{name}."
        for name, module in model.named_modules(remove_duplicate=False)
        if any(f"{child}." in WRAPPERS for child, _ in module.named_children())
    )
    found = {}
    for name, tensor in named:
        innermost = max(
            (prefix for prefix in wrapping if name.startswith(prefix)),
            key=len,
            default=None,
        )
        if innermost is None or name.removeprefix(innermost).startswith(WRAPPERS):
            for wrapper in WRAPPERS:
                name = name.replace(f".{wrapper}", ".")
            found[name] = tensor
    return found


def _is_plain(tensor: Any) -> bool:
    """Tell whether a tensor holds floats that a model can compute with."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def _reinitialised(model: Any) -> Any:
    """Wipe every parameter, let each module draw its own, and see what is left."""
    built: dict[int, Any] = {}
    _build_nested(model, built)
    fresh = {id(module) for twin in built.values() for module in twin.modules()}
    for module in model.modules():
        # weight_norm leaves a computed weight, which cannot be copied as it is.
        for value in vars(module).values():
            if is_tensor(value) and not value.is_leaf:
                built[id(value)] = value.detach().clone()
    twin = deepcopy(model, built).to(_device_to_build_on(model))
    modules = [module for module in twin.modules() if id(module) not in fresh]
    for module in modules:
        for name, value in vars(module).items():
            if is_tensor(value) and f"{name}_v" in chain(
                module._parameters, module._buffers
            ):
                value.fill_(float("nan"))  # the weight that a wrapper has computed
        for parameter in module.parameters(recurse=False):
            parameter.grad = None
            if parameter.is_floating_point() or parameter.is_complex():
                parameter.fill_(float("nan"))
    versions: list[tuple[Any, int]] = []
    for module in reversed(modules):  # children first, as when it was built
        # A buffer that its module resets is written to, which moves its version.
        versions += [(b, b._version) for b in module.buffers(recurse=False)]
        reset_module(module)
    kept = [id(b) for b, version in versions if b._version == version]

    stale = [
        name
        for name, p in twin.named_parameters()
        if p.isnan().any() or not (p.is_floating_point() or p.is_complex())
    ]
    if stale:
        raise ValueError(
            f"Cannot redraw {stale}: no reset_parameters() sets them. Give their "
            "module such a method, or build a new instance of the model as its twin."
        )
    saved = twin.state_dict(keep_vars=True).items()
    if copied := [name for name, b in saved if id(b) in kept and b.is_floating_point()]:
        caution = Caution(
            "buffers_kept",
            f"The twin keeps the buffers {copied}, which no reset_parameters() sets. "
            "That is right for fixed tables, and wrong if they were learned.",
        )
        warn_of([caution], stacklevel=4)
    return twin


def _build_nested(module: Any, built: dict[int, Any]) -> None:
    """Record, by id, a twin for each Hugging Face model inside `module`."""
    for child in module.children():
        if is_hugging_face(child):
            built[id(child)] = _from_config(child)
        else:
            _build_nested(child, built)


def uncalibrated_norms(model: Any) -> list[Any]:
    """Return the batch norms of a twin that has not yet seen inputs."""
    return [
        module for module in model.modules() if getattr(module, UNCALIBRATED, False)
    ]


def calibrate_on_rows(model: Any, feed: Feed) -> None:
    """Calibrate a new twin on evenly spaced rows of its inputs."""
    if uncalibrated_norms(model) and feed.n_rows < 2:
        raise ValueError(
            "A twin's batch norms need at least 2 rows of inputs at first."
        )
    calibrate(model, lambda: Runner(model).run(feed.sample(CALIBRATION_ROWS)))


@experimenting()
def calibrate(model: Any, run: Callable[[], Any]) -> None:
    """Give a new twin's batch norms the statistics of one pass, once.

    With means of 0 and variances of 1 they would do nothing, and the activations of a
    deep network would vanish or explode. The model must be in eval mode.
    """
    if not (norms := uncalibrated_norms(model)):
        return
    with Hooks() as hooks:
        for norm in norms:
            hooks.add(norm, "input", partial(_take_statistics, norm))
        try:
            run()
        except Exception:
            # A later part of the model may need inputs that its encoder does not.
            if uncalibrated_norms(model) == norms:
                raise
    for norm in norms:
        vars(norm).pop(UNCALIBRATED, None)


def _take_statistics(norm: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    by_channel = args[0].transpose(0, 1).flatten(1).float()
    norm.running_mean.copy_(by_channel.mean(1))
    norm.running_var.copy_(by_channel.var(1))
    vars(norm).pop(UNCALIBRATED, None)


def reset_module(module: Any) -> None:
    """Run the module's own initialisation, through any wrappers around its weights."""
    from torch.nn.utils import parametrize

    # A wrapped weight is computed anew each time. Caching it gives the module one
    # tensor to draw into, from which the wrapper's own parameters are then found.
    with parametrize.cached():
        wrapped = {
            name: getattr(module, name)
            for name in getattr(module, "parametrizations", ())
        }
        resets = [
            getattr(module, name, None)
            for name in ("reset_parameters", "_reset_parameters")
        ]
        for reset in filter(callable, resets):
            reset()
    for name, drawn in wrapped.items():
        if not drawn.isnan().any():
            _set_originals(module.parametrizations[name], drawn)
            _settle_spectral_norms(module.parametrizations[name])
    for hook in module._forward_pre_hooks.values():
        _reset_older_wrapper(module, hook)
    if not any(resets) and getattr(module, "running_var", None) is not None:
        _reset_frozen_batch_norm(module)


def _set_originals(wrappers: Any, drawn: Any) -> None:
    """Set a weight's own parameters as adding its wrappers to a new weight would.

    A wrapper that cannot be inverted takes the weight as it is.
    """
    for wrapper in reversed(wrappers):
        with suppress(NotImplementedError):
            drawn = getattr(wrapper, "right_inverse", lambda weight: weight)(drawn)
    if is_tensor(drawn):
        wrappers.original.copy_(drawn)
    else:
        for i, part in enumerate(drawn):
            getattr(wrappers, f"original{i}").copy_(part)


def _settle_spectral_norms(wrappers: Any) -> None:
    """Find the new weight's singular vectors, which a spectral norm keeps."""
    for wrapper in wrappers:
        if hasattr(wrapper, "_u"):
            wrapper._u.normal_()
            wrapper._v.normal_()
            wrappers.train()
            for _ in range(N_POWER_ITERATIONS):
                wrappers()


def _reset_older_wrapper(module: Any, hook: Any) -> None:
    """Do the same for the weight_norm and spectral_norm that work by a hook."""
    import torch

    name = getattr(hook, "name", None)
    if hasattr(module, f"{name}_g"):
        drawn = getattr(module, str(name))
        getattr(module, f"{name}_v").copy_(drawn)
        getattr(module, f"{name}_g").copy_(torch.norm_except_dim(drawn, 2, hook.dim))
    elif hasattr(module, f"{name}_u"):
        getattr(module, f"{name}_orig").copy_(getattr(module, str(name)))
        getattr(module, f"{name}_u").normal_()
        for _ in range(N_POWER_ITERATIONS):
            setattr(module, str(name), hook.compute_weight(module, True))


def _reset_frozen_batch_norm(module: Any) -> None:
    starts = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
    for name, value in starts.items():
        if (tensor := getattr(module, name, None)) is not None:
            tensor.fill_(value)
