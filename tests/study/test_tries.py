"""For how many independent tries the layers of a table count, against twins."""

from unittest.mock import patch

import pytest

import skrep
from skrep._study.inference import _verdicts


def count_tries(rng, network):
    """Return the count for six networks, each of which maps a target to its layers."""
    y = rng.permutation(600) % 2 * 2.0 - 1
    layers, *twins = (list(network(y)) for _ in range(6))
    with patch.object(
        _verdicts,
        "_effective_number_of_tests",
        wraps=_verdicts._effective_number_of_tests,
    ) as spy:
        skrep.probe_layers(
            layers, y > 0, random_layers=twins, n_controls=0, cv=3, random_state=0
        )
    return _verdicts._effective_number_of_tests(*spy.call_args_list[0].args)


def test_copies_of_a_layer_are_one_try(rng):
    def network(y):
        return [rng.normal(size=(600, 4)) + rng.uniform(0.1, 0.5) * y[:, None]] * 8

    assert count_tries(rng, network) == pytest.approx(1, abs=0.1)


def test_independent_layers_are_a_try_each(rng):
    def network(y):
        return rng.normal(size=(8, 600, 4)) + 0.3 * y[:, None]

    assert count_tries(rng, network) > 7


@pytest.mark.parametrize(("luck", "least", "most"), [(0, 1, 4), (0.1, 7, 8)])
def test_layers_that_err_alike_count_for_less_unless_each_has_luck(
    rng, luck, least, most
):
    def network(y):
        noise = rng.normal(size=(600, 4)) + 0.05 * rng.normal(size=(8, 600, 4))
        return noise + rng.normal(0.3, luck, size=(8, 1, 1)) * y[:, None]

    assert least <= count_tries(rng, network) <= most


def test_perfect_layers_and_twins_have_a_count(rng):
    def network(y):
        return 0.01 * rng.normal(size=(8, 600, 4)) + y[:, None]

    assert 1 <= count_tries(rng, network) <= 8
