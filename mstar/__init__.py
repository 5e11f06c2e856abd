"""An inference server for models that span several devices."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mstar.client import MStarClient, MStarError
    from mstar.launching import launch

__version__ = "0.2.0"
__all__ = ["MStarClient", "MStarError", "launch"]


def __getattr__(name: str) -> object:
    """Every rank and command imports this package, and few of them need an HTTP client."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("mstar.launching" if name == "launch" else "mstar.client"), name)
