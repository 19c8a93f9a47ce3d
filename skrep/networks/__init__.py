"""Where layers come from."""

from ._extract import extract_layers
from ._features import LayerFeatures
from ._folder import load_layers
from ._list import LayerList, list_layers
from ._random_relu import RandomReLUFeatures
from ._watch import watch
from .text._words import extract_spans, extract_words
from .twins._twin import random_twin

__all__ = [
    "LayerFeatures",
    "LayerList",
    "RandomReLUFeatures",
    "extract_layers",
    "extract_spans",
    "extract_words",
    "list_layers",
    "load_layers",
    "random_twin",
    "watch",
]
