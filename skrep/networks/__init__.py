"""Where layers come from."""

from ._extract import extract_layers
from ._random_relu import RandomReLUFeatures
from ._twin import random_twin

__all__ = ["RandomReLUFeatures", "extract_layers", "random_twin"]
