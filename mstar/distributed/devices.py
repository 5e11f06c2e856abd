"""Device and backend selection for CPU, CUDA (which covers ROCm) and XPU."""

import os

import torch

from mstar.config import ConfigError
from mstar.mesh import Strategy

DEVICE_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}
NEWEST_TESTED_TORCH = "2.16"  # the last of the Makefile's TORCH_VERSIONS


def resolve_device_type(requested: str) -> str:
    if requested != "auto":
        return requested
    return next((kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()), "cpu")


def select_device(device: torch.device, rank: int) -> torch.device:
    """Make the rank's device current on this thread. The default index is the local rank."""
    if device.type not in DEVICE_BACKENDS:
        raise ConfigError(f"device: {device.type} is not one of {', '.join(DEVICE_BACKENDS)}")
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = getattr(torch, device.type)
    if device.index is None:
        count = accelerator.device_count()
        if not count:
            raise ConfigError(f"device: torch {torch.__version__} finds no {device.type} device")
        # A launcher may show each rank only its own device, whatever its LOCAL_RANK.
        device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", rank)) % count)
    accelerator.set_device(device)
    return device


def backend_for(device_type: str, strategy: Strategy) -> str:
    """The backend of the default group and of every device group."""
    backend = DEVICE_BACKENDS[device_type]
    return f"cpu:gloo,{device_type}:{backend}" if strategy == "mixed" and device_type != "cpu" else backend
