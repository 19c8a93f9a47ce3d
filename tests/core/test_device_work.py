"""How much a device is asked to do, counted on the CPU, and what it is left with."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import skrep

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


def test_wide_cka_takes_few_operations_and_copies(rng):
    layers = list(rng.standard_normal((4, 2000, 2048), dtype=np.float32))
    with skrep.config_context(device="cpu"), Counting() as mode:
        found = skrep.cka_matrix(layers).values
    # Each copy to the device makes a fresh tensor, and each copy back detaches one.
    assert mode.counts.total() < 1680
    assert mode.counts["lift_fresh"] + mode.counts["detach"] < 155
    with skrep.config_context(device="numpy"):
        np.testing.assert_allclose(found, skrep.cka_matrix(layers).values, atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch < 2.9")
def test_inherited_precisions_are_still_inherited_after_a_call():
    code = """
import numpy as np, torch, skrep
backends = torch.backends
def after_a_call():
    with skrep.config_context(device="cpu"):
        skrep.linear_cka(*np.random.default_rng(0).normal(size=(2, 30, 3)))
    backends.fp32_precision = "ieee"
    return backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision
backends.fp32_precision = "tf32"
assert after_a_call() == ("ieee", "ieee")
backends.fp32_precision = backends.cuda.matmul.fp32_precision = "tf32"
assert after_a_call() == ("tf32", "ieee")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
