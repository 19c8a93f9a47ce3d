"""The rate reduction as a loss for torch."""

from typing import Any

import numpy as np

from .._core._device import is_tensor
from .._core._memory import check_memory, float64_bytes
from .._inputs._arrays import check_n_rows
from .._inputs._labels import as_array, check_labels
from .._inputs._options import check_real
from .._inputs._torch import widest_float
from ._coding import BITS


def rate_reduction_loss(Z: Any, y: Any = None, *, eps: float = 0.5) -> Any:
    """Return −ΔR in bits as a differentiable torch scalar, or −R without `y`.

    Rows are taken as given, as in `rate_reduction`. Longer rows always lower the loss,
    so scale them to unit length first. The loss is computed in float64 on the device of
    Z, whatever autocast does; Apple's GPUs use float32.

    Parameters
    ----------
    Z : Tensor of shape (n_samples, ...)
        The representation.
    y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
        Each row's class, or its memberships, which are at least 0 and add up to 1.
        Gradients flow to memberships too.
    eps : float, default=0.5
        The distortion allowed, as in `coding_rate`.

    Returns
    -------
    Tensor of shape ()
        The loss: float64 if Z is, and else float32.

    See Also
    --------
    MCR2Embedding : A small network that is trained on this objective, without torch.

    References
    ----------
    Yu, Chan, You, Song and Ma (2020). Learning Diverse and Discriminative
    Representations via the Principle of Maximal Coding Rate Reduction. NeurIPS.

    Examples
    --------
    >>> import torch
    >>> from skrep import rate_reduction_loss
    >>> Z = torch.eye(3, requires_grad=True)
    >>> loss = rate_reduction_loss(torch.nn.functional.normalize(Z), [0, 1, 2])
    >>> loss.backward()
    >>> round(loss.item(), 3)
    -1.633
    """
    if not (is_tensor(Z) and Z.is_floating_point()):
        raise TypeError(
            "Z must be a torch tensor of floats; for arrays, use rate_reduction."
        )
    if Z.ndim < 2 or not Z.numel():
        raise ValueError(f"Z has shape {tuple(Z.shape)}; expected rows and columns.")
    import torch

    eps = check_real(eps, "eps")
    with torch.autocast(Z.device.type, enabled=False):
        rows = Z.flatten(1).to(widest_float(Z.device))
        if not rows.isfinite().all():
            raise ValueError("Z contains NaN or infinity; expected finite numbers.")
        loss = -_mean_rate(rows, rows.new_ones((len(rows), 1)), eps)
        if y is not None:
            loss = loss + _mean_rate(rows, _memberships(y, rows), eps)
    return loss.to(torch.promote_types(Z.dtype, torch.float32))


def _mean_rate(rows: Any, memberships: Any, eps: float) -> Any:
    """Return the classes' coding rates, averaged with their sizes as weights."""
    import torch

    n_rows, width = rows.shape
    n_classes = memberships.shape[1]
    size = min(n_rows, width)
    n_copies = 4  # with those that the gradient needs
    check_memory(
        float64_bytes(n_classes * n_rows * size, n_copies),
        f"The loss of {n_classes:,} classes in {n_rows:,} rows",
        "Use smaller batches",
    )
    totals = memberships.sum(0)
    # A class without members adds nothing, and must not divide by 0.
    weights = (memberships / torch.where(totals > 0, totals, 1)).T[:, :, None]
    # det(I + ZᵀWZ) is det(I + WZZᵀ), so the smaller matrix is used.
    grams = rows.T @ (weights * rows) if width <= n_rows else weights * (rows @ rows.T)
    identity = torch.eye(size, dtype=rows.dtype, device=rows.device)
    log_dets = torch.linalg.slogdet(identity + width / eps**2 * grams).logabsdet
    return BITS * (totals * log_dets).sum() / n_rows


def _memberships(y: Any, rows: Any) -> Any:
    """Return labels or memberships as a matrix like `rows`, with a column a class."""
    import torch

    shape = np.shape(y)
    if len(shape) == 2 and shape[1] > 1:
        check_n_rows(shape[0], len(rows), "y")
        soft = (y if is_tensor(y) else torch.tensor(as_array(y))).to(rows)
        # Memberships in half precision add up to 1 only roughly.
        if not ((soft >= 0).all() and ((soft.sum(1) - 1).abs() < 0.02).all()):
            raise ValueError(
                "Each row of a 2-D y must be memberships that are at least 0 and add "
                "up to 1. For logits, apply softmax."
            )
        return soft
    classes, codes = check_labels(y, "y", len(rows))
    if classes.dtype.kind == "f" and (classes % 1).any():
        raise ValueError(
            "y holds continuous values; expected labels or 2-D memberships."
        )
    return torch.nn.functional.one_hot(torch.tensor(codes)).to(rows)
