"""The setting of torch's CUDA allocator that ranks get, unless the operator has chosen one."""

import logging
import os

from mstar.cluster.torch_build import built_for

log = logging.getLogger("mstar.template")

VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"  # the name that every release reads
VARIABLES = (VARIABLE, "PYTORCH_ALLOC_CONF")


def use_expandable_segments() -> bool:
    """Requests of many sizes fragment fixed segments. torch may read this as early as its import."""
    if any(name in os.environ for name in VARIABLES) or built_for() != "cuda":
        return False
    os.environ[VARIABLE] = "expandable_segments:True"
    return True


def drop_expandable_segments() -> None:
    """For processes that start afresh. Some virtual GPUs lack the calls that such segments need."""
    log.warning(
        "the ranks go without %s=%s, which may be the cause. Set it yourself to keep it",
        VARIABLE,
        os.environ.pop(VARIABLE),
    )
