"""Wan and a stock pipeline through HTTP, against diffusers in this process."""

import base64
import contextlib
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline

from benchmarks.cosmos3 import medians, timed
from benchmarks.report import Row, main
from mstar.media.writing import Frames
from mstar.models.workload import Mesh
from test.support import pipelines
from test.support.cosmos3 import frames_of
from test.support.server import Server
from test.support.videos import Video

PROMPT = "A red kite climbs above a grey sea, while gulls wheel around it."
WAN = {"num_attention_heads": 8, "attention_head_dim": 64, "ffn_dim": 2048, "num_layers": 8}
VIDEO = {"width": 256, "height": 160, "num_frames": 17, "num_inference_steps": 8}
FLUX = {
    "num_attention_heads": 8,
    "attention_head_dim": 64,
    "axes_dims_rope": [16, 24, 24],
    "num_single_layers": 4,
}
IMAGE = {"width": 256, "height": 256, "num_inference_steps": 20, "max_sequence_length": 128}
MESHES = [Mesh(1, 1, 1), Mesh(2, 1, 1), Mesh(1, 2, 1)]


def run(device: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        return [_wan(Path(scratch), device), *_stock(Path(scratch), device)]


def _wan(scratch: Path, device: str) -> Row:
    folder = pipelines.write("wan", scratch / "wan", **WAN)
    units = torch.get_num_threads() if device == "cpu" else getattr(torch, device).device_count()
    with contextlib.ExitStack() as running:
        trials = {}
        for mesh in (each for each in MESHES if each.size <= units):
            fields = pipelines.deployment(
                folder, "wan", sp=mesh.sp_size, cfg=mesh.cfg_size, device=device, dtype="float32"
            )
            server = running.enter_context(Server(fields, scratch))
            trials[mesh] = partial(_served, server, "videos", VIDEO | {"output_format": "npy"})
        best = min(trials, key=lambda mesh: min(timed(trials[mesh])[0] for _ in range(2)))
        seconds = medians(_direct(folder, device, VIDEO), trials[best])
    return Row(f"a Wan request, {best}, against diffusers", *seconds, "s", 1.3)


def _stock(scratch: Path, device: str) -> list[Row]:
    folder, calls = pipelines.write("flux", scratch / "flux", **FLUX), IMAGE["num_inference_steps"]
    with Server(
        pipelines.deployment(folder, device=device, dtype="float32", max_restarts=9), scratch
    ) as server:
        served = partial(_served, server, "images", IMAGE)
        expected, most = served(), 0.0
        seconds = medians(_direct(folder, device, IMAGE), served, rounds=15)
        for percent in 20, 50, 80:
            (job := Video(server, {"prompt": PROMPT, "seed": 0, **IMAGE})).wait_for(percent)
            server.rank(0).kill()
            if not np.array_equal(job.frames(), expected):
                raise AssertionError("the pixels differ from the undisturbed image's")
            most = max(
                most, job.steps - 1 + job.job["restarts"]
            )  # the metrics count no call that was cut short
    return [
        Row("a stock pipeline through HTTP, against calling it", *seconds, "s", 1 / 1.05),
        Row(
            "calls of its denoiser begun with a kill, against none", calls, most, "calls", calls / (calls + 1)
        ),
    ]


def _direct(folder: Path, device: str, arguments: dict[str, Any]) -> Any:
    pipeline = DiffusionPipeline.from_pretrained(str(folder), dtype=torch.float32).to(device)
    pipeline.set_progress_bar_config(disable=True)

    def call() -> Frames:
        made = pipeline(
            prompt=PROMPT, generator=torch.Generator().manual_seed(0), output_type="pil", **arguments
        )[0][0]
        return np.stack([np.asarray(frame) for frame in (made if isinstance(made, list) else [made])])

    call()  # to warm it up too
    return call


def _served(server: Server, kind: str, fields: dict[str, Any]) -> Frames:
    reply = server.http.post(f"/v1/{kind}/generations", json={"prompt": PROMPT, "seed": 0, **fields})
    return np.asarray(frames_of(base64.b64decode(reply.raise_for_status().json()["data"][0]["b64_json"])))


if __name__ == "__main__":
    main(run, __doc__)
