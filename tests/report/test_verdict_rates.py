"""The simulation in examples/benchmarks/verdicts.py."""

import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples/benchmarks/verdicts.py"
rates = runpy.run_path(str(SCRIPT))["rates"]


@pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")
@pytest.mark.parametrize("grouped", [False, True])
def test_random_nets_rarely_pass_and_real_layers_do(grouped):
    false_alarms, hits = rates(300, grouped=grouped, n_twins=5)
    assert max(false_alarms) <= 0.05
    assert min(hits) >= 0.95
