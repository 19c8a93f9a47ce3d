import os
import sys
from traceback import walk_stack

# Read when SciPy is imported. Without it scikit-learn skips its array API check.
os.environ["SCIPY_ARRAY_API"] = "1"
os.environ["MPLBACKEND"] = "Agg"
# Each core has a worker of its own, whose threads would only get in the way.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import settings
from sklearn import config_context

from skrep import RandomReLUFeatures, extract_layers
from skrep.datasets import make_damped_oscillations

settings.register_profile("skrep", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("skrep")


@pytest.fixture(autouse=True)
def tensors_as_on_a_gpu(monkeypatch):
    """Keep skrep from turning a tensor into an array by accident, as a GPU would."""
    if "torch" not in sys.modules and "SKREP_DEVICE" not in os.environ:
        return
    tensor = pytest.importorskip("torch").Tensor
    convert = tensor.__array__

    def refuse_in_skrep(self, *args, **options):
        callers = (
            frame.f_globals["__name__"] for frame, _ in walk_stack(sys._getframe())
        )
        ours = (name for name in callers if name.startswith(("skrep", "tests.")))
        if next(name for name in ours if name != __name__).startswith("skrep"):
            raise TypeError("A GPU's tensors do not become arrays by themselves.")
        return convert(self, *args, **options)

    monkeypatch.setattr(tensor, "__array__", refuse_in_skrep)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def routing():
    with config_context(enable_metadata_routing=True):
        yield


@pytest.fixture
def pyplot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    yield pyplot
    pyplot.close("all")


@pytest.fixture(scope="session")
def oscillations():
    """X, y, H1 and H2 of the reference values: 1,500 rows train and 500 test."""
    rng = np.random.default_rng(0)
    X, y = make_damped_oscillations(random_state=rng)
    net = RandomReLUFeatures(256, n_layers=2, random_state=rng).fit(X)
    return X, y, *extract_layers(net, X).values()


def _memmap(X, folder):
    np.save(path := folder / f"{len(list(folder.iterdir()))}.npy", X)
    return np.load(path, mmap_mode="r")


def _frame(X, folder):
    index = np.random.default_rng(0).permutation(len(X))
    return pytest.importorskip("pandas").DataFrame(X, index=index)


def _tensor(X, folder, dtype):
    torch = pytest.importorskip("torch")
    return torch.tensor(X, dtype=getattr(torch, dtype), requires_grad=True)


FORMS = {
    "list": lambda X, _: X.tolist(),
    "frame": _frame,
    "integer": lambda X, _: X.astype(np.int8),
    "fortran": lambda X, _: np.asfortranarray(X),
    "strided": lambda X, _: np.repeat(X, 2, axis=1)[:, ::2],
    "read-only memmap": _memmap,
    "float16": lambda X, _: X.astype(np.float16),
    "bfloat16": lambda X, folder: _tensor(X, folder, "bfloat16"),
    "requires_grad": lambda X, folder: _tensor(X, folder, "float32"),
}
SHIFTS = {
    "times 1e-6": lambda X, _: X * 1e-6,
    "times 1e6": lambda X, _: (X * 2.0**20).astype(np.float32),
    "float32 times 1e-25": lambda X, _: (X * 2.0**-83).astype(np.float32),
    "float32 plus 1e4": lambda X, _: (X + 1e4).astype(np.float32),
    "plus 1e8": lambda X, _: X + 1e8,
    "dead units": lambda X, _: np.hstack([X, np.full((len(X), 2), [0, 14.62])]),
}


@pytest.fixture(params=FORMS)
def form(request, tmp_path):
    """Store an array of small whole numbers in another form, with no loss."""
    return lambda X: FORMS[request.param](X, tmp_path)


@pytest.fixture(params=[*FORMS, *SHIFTS])
def disguise(request, tmp_path):
    """Like `form`, but it may also scale or shift the array, or add dead units."""
    return lambda X: (FORMS | SHIFTS)[request.param](X, tmp_path)
