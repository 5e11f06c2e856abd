"""Naming, with its cure, what would make a host slow or fail late. docs/operate.md has the list."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec import structs

from mstar.config import DeploymentConfig
from mstar.distributed.devices import NEWEST_TESTED_TORCH
from mstar.memory.plan import ACCELERATOR_MARGIN
from mstar.protocol.hardware import Hardware
from mstar.protocol.template import HostSetup
from mstar.sizes import name_bytes
from mstar.worker import driver
from mstar.worker.hardware import Question
from mstar.worker.survey import survey

log = logging.getLogger("mstar.prepare")


def inspect_host(setup: HostSetup, config: DeploymentConfig, device_type: str) -> Hardware:
    """Survey the devices, and log what the operator should know of them."""
    question = Question(
        device_type, config.dtype_on(device_type), len(setup.ranks) if setup.with_model else None
    )
    found = survey(question, Path(setup.folder))
    found = structs.replace(found, warnings=[*_warnings(config, question, found), *found.warnings])
    if device_type != "cpu":
        facts = {"torch": found.torch, "driver": found.driver, "NCCL": found.nccl, "cuDNN": found.cudnn}
        facts["attention"] = next((each.attention for each in found.devices), None)
        log.info("%s", ", ".join(f"{name} {value}" for name, value in facts.items() if value))
    if device_type == "xpu":
        log.info(
            "XCCL enforces no timeout, so a stuck collective ends by step_timeout_s (%g s), or during "
            "start-up by startup_timeout_s (%g s)",
            config.step_deadline_s,
            config.startup_timeout_s,
        )
    for warning in found.warnings:
        log.warning("%s", warning)
    return found


def name_masks(device_type: str) -> str:
    """The variables that hide devices of that type, as they are set."""
    names = ["CUDA_VISIBLE_DEVICES" if device_type == "cuda" else "ZE_AFFINITY_MASK"]
    if device_type == "cuda" and torch.version.hip:
        names = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", *names]
    return " and ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)


def why_no_accelerator() -> str:
    """The likeliest reason that torch finds none, and its cure."""
    version = torch.version
    if not (version.cuda or version.hip or version.xpu):
        return f"torch {torch.__version__} is a CPU build. Install one for CUDA, ROCm or XPU"
    if version.cuda and not driver.newest_cuda():
        return "there is no NVIDIA driver (libcuda.so.1). Install one, or give the container its GPUs"
    if fault := driver.too_old():
        return fault
    if masks := name_masks("xpu" if version.xpu else "cuda"):
        return f"no device is visible with {masks}. Name devices that exist, there or in --gpus"
    return "the driver shows no device. Check that this user, or this container, has access to one"


def _warnings(config: DeploymentConfig, question: Question, found: Hardware) -> Iterator[str]:
    kind = question.device_type
    if kind == "cpu" and config.device == "auto":
        yield (
            f"device: auto takes the CPU, because {why_no_accelerator()}. "
            "To run on the CPU without this warning, set device: cpu or pass --device cpu."
        )
    if _release(found.torch) > _release(NEWEST_TESTED_TORCH):
        yield (
            f"torch {found.torch} is newer than {NEWEST_TESTED_TORCH}, the newest that mstar is tested on. "
            f"If `mstar check` fails or the groups hang, install torch {NEWEST_TESTED_TORCH}."
        )
    for name in dict.fromkeys(each.name for each in found.devices if each.attention == "math"):
        is_unfit = question.dtype == "bfloat16" and not torch.version.hip
        cure = "try dtype: float32, or a newer device" if is_unfit else "try a newer torch or another dtype"
        if torch.version.hip:
            cure = f"set TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1, or {cure}"
        yield (
            f"torch has only its math kernel for attention in {question.dtype} on {name}. mstar attends in "
            f"blocks of queries so that it fits in memory, but it is slow. For a fused kernel, {cure}."
        )
    for index, each in enumerate(found.devices):
        if each.error:
            yield f"{kind}:{index} ({each.name}) cannot be used: {each.error}"
        allowed = min(config.device_memory or each.total_bytes, each.total_bytes)
        if kind != "cpu" and each.free_bytes and each.free_bytes < allowed - ACCELERATOR_MARGIN.fixed:
            yield (
                f"{kind}:{index} ({each.name}) has only {name_bytes(each.free_bytes)} free, but the memory "
                f"plan counts on {name_bytes(allowed)}. Stop what else uses it, or lower device_memory."
            )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
