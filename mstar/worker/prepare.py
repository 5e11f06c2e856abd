"""What a host finds out before its ranks start. It runs in throwaway children of the template."""

import json
import logging
import os
import shutil
import signal
import socket
import time
from pathlib import Path
from typing import Any

import torch

from mstar import __version__
from mstar.checkpoint.adapters import digest_with, resolve_adapters
from mstar.checkpoint.manifest import take_manifest
from mstar.cluster.memory import available_memory
from mstar.cluster.weight_budget import choose_budget, estimate_bytes
from mstar.config import ConfigError, DeploymentConfig
from mstar.distributed.devices import resolve_device_type
from mstar.mesh import Layout, resolve_strategy
from mstar.models import Model
from mstar.models.inspection import inspect_checkpoint
from mstar.models.registry import load_model
from mstar.protocol.hosts import HostFailed, Prepared
from mstar.protocol.manifest import Manifest
from mstar.protocol.template import HostSetup
from mstar.worker import processes
from mstar.worker.hardware import one_line
from mstar.worker.traps import inspect_host, name_masks, why_no_accelerator

log = logging.getLogger("mstar.prepare")

NCCL_SHM_BYTES = 2**30
PROBE_TIMEOUT_S = 120


def prepare_host(setup: HostSetup, config: DeploymentConfig) -> Prepared | HostFailed:
    try:
        device_type = resolve_device_type(config.device)
        resolve_strategy(config.group_strategy, device_type)
        check_devices(device_type, len(setup.ranks), share=setup.share_devices)
        hardware = inspect_host(setup, config, device_type)
        if device_type == "cuda" and Layout.of(config).groups:
            check_shared_memory()
        model = load_model(config) if setup.with_model else None
        checkpoint, manifest, capacity = model.prepare() if model else None, None, 0
        weight_files = None
        if model and checkpoint and not checkpoint.repo:
            manifest = take_manifest(Path(checkpoint.folder), model.small_files)
        if model:
            here = (each for each in Layout.of(config).instances if set(each.ranks) & set(setup.ranks))
            nodes = {node for each in here for node in each.nodes}
            model.config = model.config.model_copy(update={"device": device_type})  # in place of auto
            weight_files = inspect_checkpoint(model, checkpoint, nodes) if checkpoint else None
            model.prepare_nodes(Path(checkpoint.folder) if checkpoint else None, nodes)
            if device_type != "cpu" or config.device_memory:
                model.measure()
            capacity = kept_capacity(setup, model, device_type, manifest)
        is_compared = model and (setup.hosts > 1 or model.job_modality)  # by hosts, or by jobs
        digest = checkpoint.digest(model.small_files) if checkpoint and model and is_compared else ""
        adapters = resolve_adapters(config.adapters) if model else []
        digest = digest_with(digest, adapters)
        fields = config.model_dump(mode="json", exclude={"checkpoint", "results", "adapters"})
        facts = {field: json.dumps(value, sort_keys=True) for field, value in fields.items()} | {
            "command": "serve" if setup.with_model else "check",
            "--nnodes": str(setup.hosts),
            "the number of ranks": str(config.world_size),
            "checkpoint": checkpoint.name if checkpoint and checkpoint.repo else digest,
            "adapters": digest_with("", adapters),
            "device": device_type,
            "torch version": str(torch.__version__),
            "mstar version": __version__,
        }
    except ConfigError as error:
        return HostFailed(str(error), is_bad_config=True)
    except Exception as error:
        log.exception("preparing this host failed")
        return HostFailed(f"preparing the host failed: {type(error).__name__}: {error}")
    has_limit = device_type != "cpu" and not setup.share_devices
    most_ranks = getattr(torch, device_type).device_count() if has_limit else None
    return Prepared(
        socket.gethostname(),
        device_type,
        checkpoint,
        facts,
        most_ranks,
        manifest,
        capacity,
        time.time_ns(),
        device_bytes=tuple(each.total_bytes for each in hardware.devices if device_type != "cpu"),
        hardware=hardware,
        weight_files=weight_files,
        checkpoint_digest=digest,
        adapter_files=tuple(each.path for each in adapters),
        findings=dict(model.findings) if model else {},
        available_bytes=available_memory(),
    )


def kept_capacity(setup: HostSetup, model: Model[Any], device_type: str, manifest: Manifest | None) -> int:
    budget = choose_budget(
        model.config.keep_weights,
        device_type,
        has_memfd=setup.weight_store is not None,
        estimate=estimate_bytes(model, setup.ranks, manifest),
        available=available_memory(),
        ranks=len(setup.ranks),
    )
    log.info("%s", budget.explanation)
    return budget.capacity


def check_devices(device_type: str, local_ranks: int, *, share: bool = False) -> None:
    """Only the count matters: a rank's device is its index on the host, whatever the mask's entries are."""
    if device_type == "cpu":
        return
    count = getattr(torch, device_type).device_count()
    if count < (1 if share else local_ranks):
        mask = f" with {masks}" if (masks := name_masks(device_type)) else ""
        ending = (
            ". Use a smaller mesh, more hosts (--nnodes) or --device cpu, or try it with --share-devices"
            if count
            else f": {why_no_accelerator()}. Or use --device cpu"
        )
        raise ConfigError(
            f"device: this host runs {local_ranks} ranks, but torch {torch.__version__} finds {count} "
            f"{device_type} devices{mask}{ending}."
        )


def check_shared_memory(folder: str = "/dev/shm") -> None:
    size = shutil.disk_usage(folder).total
    if size < NCCL_SHM_BYTES and os.environ.get("NCCL_SHM_DISABLE") != "1":
        log.warning(
            "%s has only %d MB, and NCCL may fail for want of it. Run the container with --shm-size=8g, "
            "or in Kubernetes mount an emptyDir with medium: Memory there.",
            folder,
            size // 2**20,
        )


def forked_child_can_use(device_type: str) -> bool:
    """False if some import has initialised the driver, which `torch.cuda.is_initialized` need not show."""
    if device_type == "cpu":
        return True

    def probe() -> None:
        signal.alarm(PROBE_TIMEOUT_S)
        try:
            torch.ones(1, device=device_type).item()
        except Exception as error:
            log.warning("trying %s in a forked process gave %s", device_type, one_line(error))
            os._exit(1)

    return os.waitpid(processes.fork(probe), 0)[1] == 0
