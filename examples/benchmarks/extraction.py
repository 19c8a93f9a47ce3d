"""Check extraction and twins on three real model families, and time the overhead.

Run: python examples/benchmarks/extraction.py
"""

import time

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from transformers import AutoModel

import skrep

photos = load_sample_images().images
crops = [
    extract_patches_2d(p, (224, 224), max_patches=32, random_state=0) for p in photos
]
pixels = torch.tensor(np.vstack(crops) / 64 - 2, dtype=torch.float32).permute(
    0, 3, 1, 2
)
ids = torch.randint(50_000, (128, 48), generator=torch.Generator().manual_seed(0))
MODELS = {
    "distilbert/distilgpt2": (ids, 1),
    "microsoft/resnet-50": (pixels, (2, 3)),
    "facebook/dinov2-small": (pixels, 1),
}


@torch.no_grad()
def bare(model, inputs):
    for batch in inputs.split(32):
        model(batch)


def seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


print(
    "| Model | Time against bare passes | Largest gap | Twin's least spread | CKA "
    "with twin |"
)
print("|---|---|---|---|---|")
for name, (inputs, positions) in MODELS.items():
    model = AutoModel.from_pretrained(name)
    times = [
        (
            seconds(skrep.extract_layers, model, inputs, pooling="mean"),
            seconds(bare, model, inputs),
        )
        for _ in range(4)
    ]
    ours, plain = np.min(times, axis=0)
    layers = skrep.extract_layers(model, inputs, pooling="mean")
    with torch.no_grad():
        states = model(inputs[:32], output_hidden_states=True).hidden_states
    pairs = zip(layers.values(), states, strict=True)
    gap = max(np.abs(a[:32] - b.mean(positions).numpy()).max() for a, b in pairs)
    twin = skrep.extract_layers(
        skrep.random_twin(model, random_state=0), inputs, pooling="mean"
    )
    spread = min(H.std(axis=0).mean() / np.abs(H).mean() for H in twin.values())
    last = skrep.cka_matrix(layers, twin, debiased=True).values[-1, -1]
    print(
        f"| `{name}` | {ours / plain:.2f}× | {gap:.0e} | {spread:.2f} | {last:.2f} |",
        flush=True,
    )
