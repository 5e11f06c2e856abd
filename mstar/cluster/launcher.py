"""Starting the template process and talking to it."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Self

from msgspec import json

from mstar.cluster.machine import usable_cores
from mstar.protocol.template import FromTemplate, HostSetup, ToTemplate

SECRETS = ("MSTAR_API_KEY", "MSTAR_CLUSTER_TOKEN")
STDERR = 2
SEND_TIMEOUT_S = 30


def threads_for(ranks_on_host: int) -> int:
    return max(1, usable_cores() // ranks_on_host)


class Launcher:
    """One template process."""

    def __init__(self, process: subprocess.Popen[bytes], channel: socket.socket) -> None:
        self._process = process
        self._channel = channel

    @classmethod
    def start(cls, setup: HostSetup) -> Self:
        """Needs no event loop, so that the template's imports can begin before the server's own."""
        channel, theirs = socket.socketpair()
        environment = {
            "OMP_NUM_THREADS": str(threads_for(len(setup.ranks))),
            "OPENBLAS_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),  # numpy's starts a pool on import
            **malloc_settings(),
            **{name: value for name, value in os.environ.items() if name not in SECRETS},
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or importing diffusers initialises the driver
        }
        with theirs:
            # In a session of its own, so that Ctrl-C reaches the server alone and requests can drain.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mstar.worker.template", str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno(), *setup.descriptors],
                cwd=setup.new_working_folder(),
                stdin=subprocess.DEVNULL,
                stdout=STDERR,
                env=environment,
                start_new_session=True,
            )
        channel.settimeout(SEND_TIMEOUT_S)
        launcher = cls(process, channel)
        launcher.send(setup)
        return launcher

    @property
    def pid(self) -> int:
        return self._process.pid

    def resume_if_stopped(self) -> bool:
        """Whether a signal had stopped it."""
        with contextlib.suppress(ChildProcessError):
            if sys.platform == "linux" and os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG):
                self._process.send_signal(signal.SIGCONT)
                return True
        return False

    def send(self, command: ToTemplate | HostSetup) -> None:
        with contextlib.suppress(OSError):  # its death ends `events`
            self._channel.sendall(json.encode(command) + b"\n")

    async def events(self) -> AsyncIterator[FromTemplate]:
        """Ends when the template has."""
        reader, writer = await asyncio.open_unix_connection(sock=self._channel.dup(), limit=2**24)
        try:
            with contextlib.suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    yield json.decode(line, type=FromTemplate)
        finally:
            writer.close()

    def kill(self) -> None:
        """End the template, and with it its ranks."""
        self._process.kill()

    def close(self) -> int | None:
        """Kill and reap. Returns the exit code."""
        self.kill()
        self._channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        return self._process.returncode


HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
TUNABLES = {"hugetlb": 1, "mmap_threshold": 2 * 2**20, "trim_threshold": 32 * 2**20}


def malloc_settings(huge_pages: Path = HUGE_PAGES) -> dict[str, str]:
    """Large tensors get mappings of their own, which go back to the system when they are freed.

    By default they share a heap, whose gaps grow a rank by half again and which never shrinks. Without huge
    pages, faulting the mappings in would cost more than that is worth.
    """
    with contextlib.suppress(OSError):
        if "[never]" not in huge_pages.read_text():
            return {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{key}={to}" for key, to in TUNABLES.items())}
    return {}
