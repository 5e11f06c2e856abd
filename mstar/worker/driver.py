"""The GPU driver's version, asked of its own libraries, which answer even where torch cannot use them."""

import contextlib
import ctypes
import platform
from pathlib import Path

import torch

# By CUDA's major version. Any build of that version runs on such a driver.
FIRST_DRIVER = {12: 525, 13: 580}


def newest_cuda() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver runs, or None without one. This does not initialise it."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def describe_nvidia() -> str | None:
    if not (cuda := newest_cuda()):
        return None
    release = ctypes.create_string_buffer(80)
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(release, len(release))
            nvml.nvmlShutdown()
    return f"{release.value.decode() or 'of unknown release'} (CUDA {cuda[0]}.{cuda[1]})"


def describe_amd() -> str:
    try:
        release = Path("/sys/module/amdgpu/version").read_text().strip()
    except OSError:  # the kernel's own module has no version
        release = f"of Linux {platform.release()}"
    return f"amdgpu {release} (HIP {torch.version.hip})"


def too_old() -> str | None:
    """The fault and its cure, where NVIDIA's driver is too old for this build of torch."""
    if not torch.version.cuda or not (cuda := newest_cuda()):
        return None
    needed = int(torch.version.cuda.partition(".")[0])
    if cuda[0] >= needed:
        return None
    target = f"{FIRST_DRIVER[needed]} or newer" if needed in FIRST_DRIVER else f"one for CUDA {needed}"
    return (
        f"the NVIDIA driver {describe_nvidia()} is too old for torch {torch.__version__}, which is built for "
        f"CUDA {torch.version.cuda}. Upgrade the driver to {target}, or install a torch that is built for "
        f"CUDA {cuda[0]}"
    )
