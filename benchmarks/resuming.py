"""What a fault costs a video, and what its snapshots cost when there is none."""

import os
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from benchmarks.report import Row, main
from mstar.models.cosmos3.dit import Dit
from mstar.models.cosmos3.model import Cosmos3
from mstar.models.cosmos3.tiny import build
from test.support.cosmos3 import deployment
from test.support.server import Server
from test.support.videos import STEPS, Video

ROUNDS = 15
RECIPE = {"hidden": 512, "head_dim": 64, "layers": 8}
SIZE = {"size": "192x128", "num_frames": 9}
KILLED_AT = 72  # percent of the job, of which denoising is 90


class DitWithoutSnapshots(Dit):
    def _report(self, *_: Any) -> tuple[None, None]:
        return None, None


class Cosmos3WithoutSnapshots(Cosmos3):
    nodes: ClassVar = {**Cosmos3.nodes, "dit": "benchmarks.resuming:DitWithoutSnapshots"}


def run(device: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        build(folder := Path(scratch) / "checkpoint", **RECIPE)
        config = deployment(folder, 1, 2, device=device, shared_memory=True, max_restarts=100)
        without = config | {"model": "benchmarks.resuming:Cosmos3WithoutSnapshots"}
        with Server(config, scratch) as server, Server(without, scratch) as baseline:
            expected = Video(server, **SIZE).frames()
            rounds = [
                (_seconds(baseline, expected), _seconds(server, expected), *_killed(server, expected))
                for _ in range(ROUNDS)
            ]
    unsaved, calm, steps, killed = zip(*rounds, strict=True)
    unsaved_s, calm_s, killed_s = map(statistics.median, (unsaved, calm, killed))
    return [
        Row("a video with a snapshot at every step, against none", unsaved_s, calm_s, "s", 1 / 1.02),
        Row(
            "steps begun for a video that is killed at 80%, against an undisturbed one",
            STEPS,
            max(steps),
            "steps",
            STEPS / (STEPS + 2),
        ),
        Row("its time, recovery included", calm_s, killed_s, "s"),
    ]


def _seconds(server: Server, expected: np.ndarray, video: Video | None = None) -> float:
    video = video or Video(server, **SIZE)
    if not np.array_equal(video.frames(), expected):
        raise AssertionError("the pixels differ from the undisturbed video's")
    return time.perf_counter() - video.began


def _killed(server: Server, expected: np.ndarray) -> tuple[float, float]:
    (video := Video(server, **SIZE)).wait_for(KILLED_AT)
    os.kill(server.pids()[1], signal.SIGKILL)
    seconds = _seconds(server, expected, video)
    return video.steps + video.job["restarts"], seconds  # the metrics count no step that was cut short


if __name__ == "__main__":
    main(run, __doc__)
