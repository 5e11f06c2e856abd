"""Telling what kind of error a rank has met."""

import traceback

import torch

from mstar.config import ConfigError
from mstar.distributed import CollectiveError, GroupStartupError
from mstar.protocol.ranks import Failed


def describe_failure(error: BaseException, step: int | None) -> Failed:
    stack = "" if isinstance(error, ConfigError) else "".join(traceback.format_exception(error))
    message, stack = (text.encode(errors="replace").decode() for text in (str(error), stack))
    return Failed(
        type(error).__name__, message, stack, step, _is_secondary(error), (), is_out_of_memory(error)
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocator has refused, which leaves the device as it was."""
    is_cpus = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)  # it has no class
    return is_cpus or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _is_secondary(error: BaseException) -> bool:
    """Whether a peer may be the cause. A device's own fault can surface in a collective too."""
    was_waiting = isinstance(error, CollectiveError | GroupStartupError)
    return was_waiting and not isinstance(error.__cause__, torch.AcceleratorError)
