"""Asking the driver about a host's accelerators, in a process that then ends and so holds none of them."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from msgspec import json, structs

from mstar.config import ConfigError
from mstar.protocol.hardware import Hardware
from mstar.worker import driver, processes
from mstar.worker.hardware import Question, describe, describe_cpu, one_line

SURVEY_TIMEOUT_S = 120
KILL_TIMEOUT_S = 5


def survey(question: Question, folder: Path) -> Hardware:
    """Raises `ConfigError` where not even a fresh process can use the driver."""
    kind, file = question.device_type, folder / "hardware.json"
    if kind == "cpu":
        return describe_cpu(question)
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
    """What a child that does `work` leaves in `file`: its fullest answer, or its error."""
    file.unlink(missing_ok=True)
    child = psutil.Process(processes.fork(work))
    try:
        code = child.wait(SURVEY_TIMEOUT_S)
        ending = f"ended with {int(code or 0)}"
    except psutil.TimeoutExpired:
        processes.kill(child.pid)
        with contextlib.suppress(psutil.TimeoutExpired):  # it may be stuck in the driver
            child.wait(KILL_TIMEOUT_S)
        if not file.exists():
            raise TimeoutError(f"the driver did not list its devices within {SURVEY_TIMEOUT_S} s") from None
        code, ending = 1, f"did not end within {SURVEY_TIMEOUT_S} s"
    if not file.exists():
        return f"the process that lists the devices {ending}"
    found: Hardware | str = json.decode(file.read_bytes(), type=Hardware | str)
    return _cut_short(found, f"its process {ending}") if code and isinstance(found, Hardware) else found


def _cut_short(found: Hardware, cause: str) -> Hardware:
    warning = f"the survey of the devices is incomplete, and the start goes on without the rest: {cause}"
    return structs.replace(found, warnings=[*found.warnings, warning])


def _answer(question: Question, file: Path) -> None:
    def leave(answer: Hardware | str) -> None:
        draft = file.with_suffix(".part")
        draft.write_bytes(json.encode(answer))
        draft.replace(file)

    torch.set_num_threads(1)  # a fork would wait for ever on any OpenMP threads that its parent had
    found = None
    try:
        for found in describe(question):
            leave(found)
    except Exception as error:
        leave(_cut_short(found, one_line(error)) if found else one_line(error))


if __name__ == "__main__":
    _answer(json.decode(sys.argv[1], type=Question), Path(sys.argv[2]))
