"""Asking the driver about a host's accelerators, in a process that then ends and so holds none of them."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from msgspec import json

from mstar.config import ConfigError
from mstar.protocol.hardware import Device, Hardware
from mstar.worker import processes

SURVEY_TIMEOUT_S = 120


def survey(device_type: str, folder: Path) -> Hardware:
    """Raises `ConfigError` where not even a fresh process can use the driver."""
    file = folder / "hardware.json"
    command = [sys.executable, "-P", "-m", "mstar.worker.survey", device_type, str(file)]
    # A fork saves torch's import, but fails where its parent has touched the driver, as finding an XPU does.
    found = None if device_type == "xpu" else _run(lambda: _answer(device_type, file), file)
    if not isinstance(found, Hardware):
        found = _run(lambda: os.execv(sys.executable, command), file)
    if isinstance(found, str):
        raise ConfigError(f"device: torch {torch.__version__} cannot use {device_type}: {found}")
    return found


def _run(work: Callable[[], object], file: Path) -> Hardware | str:
    """What a child that does `work` leaves in `file`: the answer, or its error."""
    file.unlink(missing_ok=True)
    pid = processes.fork(work)
    try:
        code = psutil.Process(pid).wait(SURVEY_TIMEOUT_S)
    except psutil.TimeoutExpired:
        processes.kill(pid)
        raise TimeoutError(f"the driver did not list its devices within {SURVEY_TIMEOUT_S} s") from None
    if not file.exists():
        return f"the process that lists the devices ended with {int(code)}"
    found: Hardware | str = json.decode(file.read_bytes(), type=Hardware | str)
    return found


def _answer(device_type: str, file: Path) -> None:
    found: Hardware | str
    try:
        found = _describe(device_type)
    except Exception as error:
        found = f"{type(error).__name__}: {' '.join(str(error).split())}"
    file.write_bytes(json.encode(found))


def _describe(device_type: str) -> Hardware:
    accelerator = getattr(torch, device_type)
    accelerator.init()  # from here on the count is the runtime's, which may be less than NVML's
    properties = map(accelerator.get_device_properties, range(accelerator.device_count()))  # opens no context
    return Hardware([Device(each.name, each.total_memory) for each in properties])


if __name__ == "__main__":
    _answer(sys.argv[1], Path(sys.argv[2]))
