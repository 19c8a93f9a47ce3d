"""Let one torch module draw its own weights again."""

from typing import Any

# As many as torch itself runs when it adds a spectral norm.
N_POWER_ITERATIONS = 15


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
            setattr(module, name, drawn)
            _settle_spectral_norms(module.parametrizations[name])
    for hook in module._forward_pre_hooks.values():
        _reset_older_wrapper(module, hook)
    if not any(resets) and getattr(module, "running_var", None) is not None:
        _reset_frozen_batch_norm(module)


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
