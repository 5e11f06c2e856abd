"""An inference server for models that span several devices."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mstar.client import MStarClient, MStarError

__version__ = "0.2.0"
__all__ = ["MStarClient", "MStarError"]


def __getattr__(name: str) -> object:
    """Every rank and command imports this package, and few of them need an HTTP client."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import mstar.client

    return getattr(mstar.client, name)
