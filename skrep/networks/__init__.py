"""Where layers come from."""

from ._extract import extract_layers
from ._features import LayerFeatures
from ._random_relu import RandomReLUFeatures
from ._store import load_layers
from ._twin import random_twin
from ._words import extract_words

__all__ = [
    "LayerFeatures",
    "RandomReLUFeatures",
    "extract_layers",
    "extract_words",
    "load_layers",
    "random_twin",
]
