"""The guardrail: a safety checker for prompts and frames. Only `checks` and `nvidia` import torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mstar.models.cosmos3.guardrail.checks import Guardrail

__all__ = ["Guardrail"]


def __getattr__(name: str) -> "type[Guardrail]":
    """On first use, since the HTTP process imports this package and must not import torch."""
    if name != "Guardrail":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mstar.models.cosmos3.guardrail.checks import Guardrail

    return Guardrail
