"""A double of `torch.cuda` and its driver, as far as a host asks them before its ranks start."""

import os
from types import SimpleNamespace

import torch

GB = 10**9


def install(patch, sizes=(80 * GB, 24 * GB), *, init=lambda: None):
    """Returns the pids that have initialised the driver, as this process knows of them."""
    touched = []

    def initialise():
        touched.append(os.getpid())
        init()

    def properties(index):
        initialise()
        return SimpleNamespace(name=f"Card {sizes[index] // GB}", total_memory=sizes[index])

    patch.setattr(torch.version, "cuda", "13.0")
    patch.setattr(torch.cuda, "is_available", lambda: bool(sizes))
    patch.setattr(torch.cuda, "device_count", lambda: len(sizes))
    patch.setattr(torch.cuda, "init", initialise)
    patch.setattr(torch.cuda, "get_device_properties", properties)
    return touched
