"""Import an optional dependency, or say which extra brings it."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """Return `module`, which the extra of that name installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from skrep's {extra!r} extra. In skrep's folder, "
            f'run: pip install ".[{extra}]"'
        ) from error
