"""A double of `torch.cuda` and its driver, as far as a host asks them before its ranks start."""

import ctypes
import os
from types import SimpleNamespace

import torch
import torch.cuda.nccl

from mstar.worker import hardware

GB = 10**9


def install_driver(patch, release, cuda):
    """NVIDIA's two libraries, or with no `release` neither."""

    def driver_version(pointer):
        pointer._obj.value = cuda

    def system_version(buffer, size):
        buffer.value = release.encode()

    library = SimpleNamespace(
        cuDriverGetVersion=driver_version,
        nvmlInit_v2=lambda: 0,
        nvmlSystemGetDriverVersion=system_version,
        nvmlShutdown=lambda: 0,
    )

    def load(name, real=ctypes.CDLL):
        if name not in ("libcuda.so.1", "libnvidia-ml.so.1"):
            return real(name)
        if not release:
            raise OSError(f"{name}: cannot open shared object file")
        return library

    patch.setattr(ctypes, "CDLL", load)


def install(patch, sizes=(80 * GB, 24 * GB), *, init=lambda: None, cudnn=92801, kernel="flash", broken=()):
    """Returns the pids that have initialised the driver, as this process knows of them."""
    touched = []

    def initialise():
        touched.append(os.getpid())
        init()

    def properties(index):
        initialise()
        return SimpleNamespace(name=f"Card {sizes[index] // GB}", total_memory=sizes[index])

    def memory(device):
        if device.index in broken:
            raise RuntimeError("CUDA error: uncorrectable ECC error")
        return sizes[device.index] - GB, sizes[device.index]

    install_driver(patch, "580.65.06", 13000)
    patch.setattr(torch.version, "cuda", "13.0")
    patch.setattr(torch.cuda, "is_available", lambda: bool(sizes))
    patch.setattr(torch.cuda, "device_count", lambda: len(sizes))
    patch.setattr(torch.cuda, "init", initialise)
    patch.setattr(torch.cuda, "set_device", lambda device: None)
    patch.setattr(torch.cuda, "get_device_properties", properties)
    patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    patch.setattr(torch.cuda, "mem_get_info", memory)
    patch.setattr(hardware, "video_kernel", lambda *_: kernel)
    patch.setattr(torch.cuda.nccl, "version", lambda: (2, 28, 9))
    patch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    patch.setattr(hardware, "attention_kernel", lambda *_: kernel)
    return touched
