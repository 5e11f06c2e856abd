"""What `model_kwargs.compile` gains in a Cosmos3 request, and what it costs a start and a recovery."""

import base64
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from benchmarks.report import Row, main
from mstar.models.cosmos3.tiny import build
from test.support.cosmos3 import assert_same_pixels, deployment, frames_of
from test.support.server import Server

ROUNDS, KILLS = 7, 3
RECIPE = {"hidden": 512, "head_dim": 64, "layers": 8}
REQUEST = {"prompt": "A fox.", "seed": 0, "size": "320x192", "num_frames": 17, "num_inference_steps": 8}


def run(device: str) -> list[Row]:
    sp = min(2, torch.get_num_threads() if device == "cpu" else getattr(torch, device).device_count())
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        build(folder := Path(scratch) / "checkpoint", **RECIPE)
        config = deployment(
            folder, 1, sp, device=device, dtype="float32", shared_memory=True, max_restarts=100
        )
        servers, starts = [], []
        for compiles in False, True:
            began, fields = time.perf_counter(), config | {"model_kwargs": {"compile": compiles}}
            servers.append(running.enter_context(Server(fields, scratch, env={"MSTAR_CACHE_DIR": scratch})))
            starts.append(time.perf_counter() - began)
        eager, compiled = servers

        def medians(work: Callable[[Server], object], rounds: int) -> tuple[float, float]:
            times = [[_seconds(work, server) for server in servers] for _ in range(rounds)]
            eager_s, compiled_s = map(statistics.median, zip(*times, strict=True))
            return eager_s, compiled_s

        assert_same_pixels(_video(compiled), _video(eager))
        rows = [
            Row(f"a Cosmos3 request, tp1 x sp{sp}, compiled against eager", *medians(_video, ROUNDS), "s"),
            Row("launch to healthy, with an empty cache", starts[0], starts[1], "s"),
            Row("a killed rank to healthy, from the cache", *medians(_recover, KILLS), "s"),
        ]
        if "runs uncompiled" in compiled.log:
            raise AssertionError(f"the compiled graph was not used:\n{compiled.log}")
        return rows


def _seconds(work: Callable[[Server], object], server: Server) -> float:
    began = time.perf_counter()
    work(server)
    return time.perf_counter() - began


def _video(server: Server) -> np.ndarray:
    reply = server.http.post("/v1/videos/generations", json=REQUEST | {"output_format": "npy"})
    return np.asarray(frames_of(base64.b64decode(reply.raise_for_status().json()["data"][0]["b64_json"])))


def _recover(server: Server) -> None:
    generation = server.health()["generation"]
    os.kill(server.pids()[-1], signal.SIGKILL)
    server.wait_healthy(generation + 1)


if __name__ == "__main__":
    main(run, __doc__)
