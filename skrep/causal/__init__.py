"""Does the network use a concept, or is it only readable?"""

from ._erasure_test import ErasureResult, erasure_test

__all__ = ["ErasureResult", "erasure_test"]
