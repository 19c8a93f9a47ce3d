"""How any number gets its chance level and its interval."""

# A metric becomes available by name when its class is defined.
from . import _class_metrics, _quantity_metrics  # noqa: F401
