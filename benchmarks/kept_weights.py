"""Kept weights: recovery, memory and the first start, on a Cosmos3 with 1.2 GB of bfloat16 weights."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.report import Row, main
from benchmarks.startup import in_turn, launch
from test.support.cosmos3 import deployment
from test.support.kept import STORE, kept_bytes
from test.support.server import Server, config_path, environment

LARGE = "--hidden", "1024", "--head-dim", "128", "--layers", "24"


def run(device: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        tiny, large = build(Path(folder, "tiny")), build(Path(folder, "large"), *LARGE)

        def config(checkpoint: Path, tp: int, sp: int, **fields: Any) -> str:
            fields |= {"device": device, "dtype": "bfloat16", "shared_memory": True, "max_restarts": 100}
            return config_path(deployment(checkpoint, tp, sp, **fields), folder)

        with Server(config(tiny, 2, 2), folder) as small, Server(config(large, 2, 2), folder) as big:
            recoveries = in_turn(lambda: recover(small), lambda: recover(big), 5)
        one, four = (memory_mb(config(large, 1, sp), folder) for sp in (1, 4))
        without, kept = (config(large, 2, 2, keep_weights=keep) for keep in (False, True))
        starts = in_turn(lambda: launch(without), lambda: launch(kept))
    return [
        Row(
            "a killed rank to healthy, 1.2 GB, against the tiny model",
            *(each[0] for each in recoveries),
            "s",
            1 / 2.5,
        ),
        Row("memory (summed PSS and kept weights), 1.2 GB, SP 4 against SP 1", one, four, "MB", 1 / 1.4),
        Row(
            "launch to healthy, 1.2 GB, kept weights against none",
            *(each[0] for each in starts),
            "s",
            1 / 1.15,
        ),
    ]


def build(folder: Path, *flags: str) -> Path:
    """In a process of its own, whose libraries then take no share of the servers' PSS."""
    command = [sys.executable, "-m", "mstar.models.cosmos3.tiny", str(folder), "--bf16", *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment(), timeout=600)
    return folder


def recover(server: Server) -> list[float]:
    generation, pid = server.health()["generation"], server.pids()[2]
    began = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    server.wait_healthy(generation + 1)
    return [time.perf_counter() - began]


def memory_mb(config: str, folder: str) -> float:
    """PSS misses kept pages that nobody maps, so the whole store counts in place of its mappings."""
    with Server(config, folder) as server:
        family = [psutil.Process(server.process.pid), *server.descendants()]
        areas = (area for process in family for area in process.memory_maps())
        # In a mapping of the store, the anonymous pages are those that a rank has written to.
        own = sum(area.anonymous if STORE in area.path else area.pss for area in areas)
        return (own + kept_bytes(server.process.pid)) / 1e6


if __name__ == "__main__":
    main(run, __doc__)
