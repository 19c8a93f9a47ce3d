"""What does intervention_test cost, beside its bare forward passes?

Run: python examples/benchmarks/intervention_cost.py
"""

import time
import warnings
from functools import partial

import numpy as np
import torch

from skrep import intervention_test


def cost(n_rows=240, n_tokens=5, n_controls=10):
    """Time distilgpt2's test, and in turn with it the bare passes that it needs."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    ids = torch.randint(1000, 9000, (n_rows, n_tokens))
    concept = np.arange(n_rows) % 2
    layers = ["hidden_1", "hidden_4"]

    @torch.no_grad()
    def bare():
        for batch in ids.repeat(1 + len(layers) * (1 + n_controls), 1).split(32):
            model(batch)

    def test(method):
        intervention_test(
            model,
            {"input_ids": ids},
            concept,
            output=lambda out: out.logits[:, -1, 0] > out.logits[:, -1, 1],
            layers=layers,
            method=method,
            n_controls=n_controls,
        )

    jobs = {
        "bare": bare,
        "erase": partial(test, "erase"),
        "swap": partial(test, "swap"),
    }
    seconds = dict.fromkeys(jobs, np.inf)
    warnings.simplefilter("ignore")  # the inputs mean nothing
    for name, job in 2 * list(jobs.items()):
        start = time.perf_counter()
        job()
        seconds[name] = min(seconds[name], time.perf_counter() - start)
    for name, own in seconds.items():
        print(f"{name}: {own:.1f} s, {own / seconds['bare']:.2f} of the bare passes")


if __name__ == "__main__":
    cost()
