"""Tell rounding from a real difference between two runs of a model."""

from typing import Any

# Batches of other sizes take other kernels, whose rounding a deep network amplifies.
# Rows that really depend on each other differ by far more than this many tolerances.
COUPLING_SLACK = 10


def are_close(found: Any, expected: Any, slack: float = 1) -> bool:
    """Tell whether two tensors differ by no more than their precision explains."""
    import torch

    if found.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return bool((found == expected).all())
    eps = torch.finfo(expected.dtype).eps
    if expected.dtype == torch.float32 and expected.is_cuda:
        eps = torch.finfo(torch.float16).eps  # convolutions there default to TF32
    # Half precision has too few digits to spare many of them.
    tolerance = min(200 * eps * slack, max(4 * eps, 2e-3 * slack), 0.05)
    found, expected = (t.cpu().double().nan_to_num(0, 0, 0) for t in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())
