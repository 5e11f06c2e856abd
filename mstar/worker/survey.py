"""Asking the driver about a host's accelerators, in a process that then ends and so holds none of them."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from msgspec import json

from mstar.config import ConfigError
from mstar.protocol.hardware import Hardware
from mstar.worker import driver, processes
from mstar.worker.hardware import Question, describe, one_line

SURVEY_TIMEOUT_S = 120


def survey(question: Question, folder: Path) -> Hardware:
    """Raises `ConfigError` where not even a fresh process can use the driver."""
    kind, file = question.device_type, folder / "hardware.json"
    if kind == "cpu":
        return describe(question)
    command = [sys.executable, "-P", "-m", "mstar.worker.survey", json.encode(question).decode(), str(file)]
    # A fork saves torch's import, but fails where its parent has touched the driver, as finding an XPU does.
    found = None if kind == "xpu" else _run(lambda: _answer(question, file), file)
    if isinstance(found, str) and (fault := driver.too_old()):
        raise ConfigError(f"device: {fault}. torch's own error: {found}")
    if not isinstance(found, Hardware):
        found = _run(lambda: os.execv(sys.executable, command), file)
    if isinstance(found, str):
        raise ConfigError(f"device: torch {torch.__version__} cannot use {kind}: {found}")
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


def _answer(question: Question, file: Path) -> None:
    found: Hardware | str
    try:
        found = describe(question)
    except Exception as error:
        found = one_line(error)
    file.write_bytes(json.encode(found))


if __name__ == "__main__":
    _answer(json.decode(sys.argv[1], type=Question), Path(sys.argv[2]))
