"""Time skrep beside a careful torch script, with all data on one device.

Run: python examples/benchmarks/device.py cuda [job ...]

Any torch device will do. The scripts give values alone, with no intervals or tests. The
models have the shape of GPT-2 and random weights, so nothing is downloaded. "Speed" is
the script's time over skrep's, and "Largest gap" is between their results.

The job "outside" needs no GPU. It gives the time that a sweep of CPU tensors spends
outside torch, which no GPU would remove. Let the C library keep freed memory for it, as
a GPU's allocator does: MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=9000000000.
"""

import sys
import time
import warnings
from functools import partial
from itertools import product

import numpy as np
import torch
from sklearn.model_selection import KFold
from transformers import GPT2Config, GPT2LMHeadModel

import skrep

ALPHAS = np.logspace(-4, 3, 15)
N_TARGETS = 4
N_CONTROLS = 5
BATCH_SIZE = 64


def make_layers(n_layers, n_rows, width):
    """Return ReLU features of 64 shared latent columns, and noisy targets."""
    torch.manual_seed(0)
    latent = torch.randn(n_rows, 64)
    layers = [
        (latent @ torch.randn(64, width) / 8).relu() + torch.randn(n_rows, width) / 4
        for _ in range(n_layers)
    ]
    return layers, latent[:, :N_TARGETS] + torch.randn(n_rows, N_TARGETS)


def ridge_scores(X, Y, train, test):
    """Return one fold's R², from one Gram matrix and one eigh.

    A tall layer chooses each column's alpha by GCV, and a wide one by leave-one-out.
    """
    mean, deviation = X[train].mean(0), X[train].std(0, correction=0)
    Z, held = (X[train] - mean) / deviation, (X[test] - mean) / deviation
    centred = Y[train] - Y[train].mean(0)
    n_rows = len(train)
    alphas = torch.tensor(n_rows * ALPHAS)[:, None]
    if n_rows > X.shape[1]:
        values, vectors = torch.linalg.eigh((Z.T @ Z).double())
        along = vectors.T @ (Z.T @ centred).double()
        inverse = 1 / (values + alphas)
        left = centred.square().sum(0) - (inverse * (1 + alphas * inverse)) @ along**2
        errors = left / (n_rows - 1 - (values * inverse).sum(1, keepdim=True)) ** 2
        coef = (vectors @ (along * inverse[errors.argmin(0)].T)).float()
    else:
        values, vectors = torch.linalg.eigh((Z @ Z.T).double())
        along = vectors.T @ centred.double()
        inverse = 1 / (values + alphas)
        diagonal = inverse @ vectors.square().T - 1 / (n_rows * alphas)
        duals = vectors @ (inverse[:, :, None] * along)
        errors = (duals / diagonal[:, :, None]).square().sum(1)
        coef = Z.T @ (vectors @ (along * inverse[errors.argmin(0)].T)).float()
    gaps = held @ coef + Y[train].mean(0) - Y[test]
    return 1 - gaps.square().mean(0) / Y[test].var(0, correction=0)


def sweep(n_rows, width, n_layers):
    layers, y = make_layers(n_layers, n_rows, width)
    folds = list(KFold(5, shuffle=True, random_state=0).split(np.arange(n_rows)))
    probe = skrep.RidgeProbeCV(ALPHAS)

    def ours():
        report = skrep.probe_layers(layers, y, probe=probe, cv=folds, random_state=0)
        return report.table["score"]

    def script():
        Y = torch.hstack([y, *(y[torch.randperm(n_rows)] for _ in range(N_CONTROLS))])
        moved = [[torch.tensor(rows) for rows in fold] for fold in folds]
        scores = [[ridge_scores(X, Y, *fold) for fold in moved] for X in layers]
        means = [torch.stack(of_layer).mean(0)[:N_TARGETS] for of_layer in scores]
        return torch.cat(means)

    return f"Sweep: {n_layers} layers of {n_rows:,} × {width:,}", ours, script


def cka():
    layers, _ = make_layers(16, 4000, 4096)

    def script():
        centred = (X - X.mean(0) for X in layers)
        grams = torch.stack([(X @ X.T).ravel() for X in centred]).double()
        products = grams @ grams.T
        return products / products.diag().outer(products.diag()).sqrt()

    title = "CKA: 16 layers of 4,000 × 4,096"
    return title, lambda: skrep.cka_matrix(layers).values, script


def neighbours():
    (X,), y = make_layers(1, 50_000, 768)
    y = y[:, 0]

    def script():
        centred = X - X.mean(0)
        squares = centred.square().sum(1)
        nearest = []
        for rows in torch.arange(len(X)).split(4096):
            distances = torch.addmm(squares, centred[rows], centred.T, alpha=-2)
            distances[rows - rows[0], rows] = torch.inf
            nearest.append(distances.argmin(1))
        return (y[torch.cat(nearest)] - y).abs().mean()

    return "Neighbours: 50,000 × 768", lambda: skrep.nn_error(X, y).error, script


def language_model():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config()).eval()


def extraction():
    model = language_model().transformer
    ids = torch.randint(50_000, (2048, 64))
    options = {"pooling": "mean", "batch_size": BATCH_SIZE, "out": ids.device}

    def ours():
        return torch.stack([*skrep.extract_layers(model, ids, **options).values()])

    def script():
        batches = (model(b, output_hidden_states=True) for b in ids.split(BATCH_SIZE))
        means = [torch.stack([h.mean(1) for h in b.hidden_states]) for b in batches]
        return torch.cat(means, dim=1)

    return "Extraction: 2,048 × 64 tokens", ours, script


def twin():
    model = language_model().bfloat16()

    def spread(network):
        return network.lm_head.weight.float().std()

    return (
        "A twin in bfloat16",
        lambda: spread(skrep.random_twin(model)),
        lambda: spread(type(model)(model.config).bfloat16()),
    )


def patching():
    model = language_model()
    inputs, sources = torch.randint(50_000, (2, 32, 14))
    names = [f"transformer.h.{i}" for i in range(12)]

    def output(found):
        return found.logits[:, -1, 0] - found.logits[:, -1, 1]

    def ours():
        return skrep.patching_test(
            model,
            inputs,
            sources,
            output=output,
            layers=[f"{name}:input" for name in names],
            n_controls=0,
            random_state=0,
        ).table["recovered"]

    def script():
        def patch(kept, position, module, args):
            patched = args[0].clone()
            patched[:, position] = kept[:, position]
            return patched, *args[1:]

        source = model(sources, output_hidden_states=True)
        plain = output(model(inputs, logits_to_keep=1)).mean()
        found = []
        for (name, kept), position in product(
            zip(names, source.hidden_states, strict=False), range(inputs.shape[1])
        ):
            hook = partial(patch, kept, position)
            with model.get_submodule(name).register_forward_pre_hook(hook):
                found.append(output(model(inputs, logits_to_keep=1)).mean())
        return (torch.stack(found) - plain) / (output(source).mean() - plain)

    return "Patching: 12 layers × 14 positions", ours, script


JOBS = {
    "tall": partial(sweep, 20_000, 768, 12),
    "large": partial(sweep, 50_000, 4096, 4),
    "wide": partial(sweep, 2000, 4096, 12),
    "cka": cka,
    "neighbours": neighbours,
    "extraction": extraction,
    "twin": twin,
    "patching": patching,
}


class TimeInTorch(torch.overrides.TorchFunctionMode):
    seconds = 0.0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        start = time.perf_counter()
        result = function(*args, **(kwargs or {}))
        self.seconds += time.perf_counter() - start
        return result


def print_time_outside_torch(n_layers=3):
    layers, y = make_layers(n_layers, 20_000, 2048)
    for design, groups in {"No groups": None, "Groups": np.arange(20_000) % 40}.items():
        with TimeInTorch() as inside:
            start = time.perf_counter()
            skrep.probe_layers(layers, y[:, 0], groups=groups, random_state=0)
            outside = time.perf_counter() - start - inside.seconds
        print(f"{design}: {outside / n_layers:.2f} s a layer outside torch")


def best_time(function, device):
    """Return the least time of a few runs after the first, and the result."""
    times = []
    while len(times) < 2 or (len(times) < 6 and sum(times) < 5):
        start = time.perf_counter()
        result = function()
        getattr(torch, device.type).synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:]), torch.as_tensor(result).cpu().numpy()


@torch.no_grad()
def main(device_name, *names):
    warnings.simplefilter("ignore")
    if names == ("outside",):
        return print_time_outside_torch()
    device = torch.device(device_name)
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device)
    print("\n| Work | Seconds | Speed | Largest gap |\n|---|---|---|---|")
    for name in names or JOBS:
        # Only the script's new tensors are put on the device by default.
        with device:
            title, ours, script = JOBS[name]()
            script_seconds, expected = best_time(script, device)
        seconds, found = best_time(ours, device)
        gap = np.nanmax(np.abs(found - expected))
        speed = script_seconds / seconds
        print(f"| {title} | {seconds:.2g} | {speed:.2g}× | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
