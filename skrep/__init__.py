"""Analyse neural representations, each number with the baseline that it needs."""

from . import (
    _compat,
    base,
    causal,
    datasets,
    geometry,
    neighbors,
    networks,
    probing,
    report,
    similarity,
)
from . import stored as stored
from ._config import config_context, get_config, set_config
from ._version import __version__ as __version__
from .base import *
from .causal import *
from .exceptions import SkrepWarning
from .geometry import *
from .neighbors import *
from .networks import *
from .probing import *
from .report import *
from .similarity import *

__all__ = ["SkrepWarning", "config_context", "datasets", "get_config", "set_config"]
__all__ += base.__all__
__all__ += causal.__all__
__all__ += geometry.__all__
__all__ += neighbors.__all__
__all__ += networks.__all__
__all__ += probing.__all__
__all__ += report.__all__
__all__ += similarity.__all__

_compat.publish(
    __name__, {name: globals()[name] for name in __all__ if name != "datasets"}
)
