"""skrep's own ReLU networks. Random ones are a baseline, and stand in for twins."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from ._device import as_type
from ._linalg import matmul
from ._memory import check_memory, float64_bytes
from ._rows import derive, work_dtype
from ._sparse import SparseRows, check_dense_form
from ._types import Array, Matrix, Rows


class Network:
    """An estimator of skrep's that has layers to extract, and untrained twins."""

    def _layer_names(self) -> list[str]:
        raise NotImplementedError

    def _layers(self, X: Rows) -> Iterator[Array]:
        """Yield each layer of checked rows."""
        raise NotImplementedError

    def _draw_like(self, trained: Self) -> None:
        """Become an untrained network of the same shape."""
        raise NotImplementedError


def draw_relu_weights(
    widths: Sequence[int], gain: float, rng: np.random.Generator, way_out: str
) -> list[Array]:
    """Return the weights of each layer. The first of `widths` is that of the inputs."""
    shapes = list(pairwise(widths))
    check_memory(
        float64_bytes(sum(rows * columns for rows, columns in shapes)),
        f"A random network with widths up to {max(widths[1:]):,}",
        way_out,
    )
    return [gain * rng.normal(size=shape) / np.sqrt(shape[0]) for shape in shapes]


def relu_layers(X: Rows, all_weights: Sequence[Array]) -> Iterator[Rows]:
    """Yield each layer of checked rows; a large one is computed as it is read."""
    dtype = work_dtype(X)
    for weights in all_weights:
        weights = weights.astype(dtype, copy=False)
        if isinstance(X, SparseRows):
            check_dense_form(len(X), weights.shape[1], dtype)
            X = np.maximum(X.matrix @ weights, 0)
        else:
            X = derive(
                partial(_relu_layer, weights=weights), [X], weights.shape[1], dtype
            )
        yield X


def stand_in_layers(inputs: Rows, widths: Sequence[int], seed: int) -> Iterator[Rows]:
    """Yield the layers of a random network that stands in for a twin."""
    weights = draw_relu_weights(
        [inputs.shape[1], *widths],
        np.sqrt(2),
        np.random.default_rng(seed),
        "It stands in for a twin: pass random_layers or n_random=0",
    )
    return relu_layers(inputs, weights)


def _relu_layer(block: Matrix, weights: Array) -> Matrix:
    return matmul(as_type(block, weights.dtype), weights).clip(min=0)
