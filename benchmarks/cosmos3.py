"""A Cosmos3 request through HTTP on the best mesh, against the diffusers pipeline in this process."""

import base64
import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from diffusers import Cosmos3OmniPipeline

from benchmarks.report import Row, main
from mstar.media.writing import Frames
from mstar.models.cosmos3.tiny import build
from mstar.models.workload import Mesh
from test.support.cosmos3 import deployment, frames_of
from test.support.server import Server

T = TypeVar("T")

ROUNDS = 5
RECIPE = {"hidden": 512, "head_dim": 64, "layers": 8}
REQUEST = {"width": 320, "height": 192, "num_frames": 17, "num_inference_steps": 8}
TARGETS = {300: 2.4, 5: 1.0}  # by the prompt's tokens
MESHES = [(1, 1, 1), (1, 1, 2), (1, 2, 1), (2, 1, 1), (1, 4, 1), (2, 2, 1)]  # CFG, SP, TP
SENTENCE = "Quick brown fox jumps by the quiet jetty, while dusk mixes gold with grey. "


def run(device: str) -> list[Row]:
    """Both run in float32, so that their frames can be held to one grey level."""
    units = torch.get_num_threads() if device == "cpu" else getattr(torch, device).device_count()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "checkpoint"
        build(folder, **RECIPE)
        pipeline = Cosmos3OmniPipeline.from_pretrained(str(folder), dtype=torch.float32).to(device)
        pipeline.set_progress_bar_config(disable=True)
        prompts = {tokens: prompt_of(pipeline.text_tokenizer, tokens) for tokens in TARGETS}
        with contextlib.ExitStack() as running:  # an idle server takes no CPU from the others
            servers = {
                mesh: running.enter_context(Server(everywhere(folder, *mesh, device), scratch))
                for mesh in MESHES
                if math.prod(mesh) <= units
            }
            trials = {
                mesh: partial(frames_from, server, prompts[max(TARGETS)]) for mesh, server in servers.items()
            }
            best = min(trials, key=lambda mesh: min(timed(trials[mesh])[0] for _ in range(2)))
            _baseline(pipeline, prompts[min(TARGETS)])  # to warm it up too
            return [
                Row(
                    f"a Cosmos3 request with a {tokens}-token prompt, {Mesh(*best)}, against diffusers",
                    *medians(
                        partial(_baseline, pipeline, prompt), partial(frames_from, servers[best], prompt)
                    ),
                    "s",
                    TARGETS[tokens],
                )
                for tokens, prompt in prompts.items()
            ]


def everywhere(folder: Path, cfg: int, sp: int, tp: int, device: str) -> dict[str, Any]:
    """A deployment whose decoder runs on all its ranks."""
    fields = deployment(folder, tp, sp, cfg, device=device, dtype="float32", shared_memory=True)
    dit, count = fields["node_groups"][0], cfg * sp * tp
    decoder = {"node_names": ["vae_decoder"], "ranks": dit["ranks"], "sp_size": count}
    return dict(fields, node_groups=[dit, decoder])


def medians(
    baseline: Callable[[], Frames], ours: Callable[[], Frames], rounds: int = ROUNDS
) -> tuple[float, float]:
    times = []
    for _ in range(rounds):
        (their_s, expected), (our_s, frames) = timed(baseline), timed(ours)
        if (difference := np.abs(frames.astype(int) - expected).max()) > 1:
            raise AssertionError(f"the frames differ from diffusers' by up to {difference} grey levels")
        times.append((their_s, our_s))
    their_s, our_s = map(statistics.median, zip(*times, strict=True))
    return their_s, our_s


def timed(work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def prompt_of(tokenizer: Any, tokens: int) -> str:
    """That many tokens, before the templates are added."""
    return str(tokenizer.decode(tokenizer.encode(SENTENCE * tokens, add_special_tokens=False)[:tokens]))


def _baseline(pipeline: Any, prompt: str) -> Frames:
    generator = torch.Generator("cpu").manual_seed(0)
    return np.stack([np.asarray(frame) for frame in pipeline(prompt, generator=generator, **REQUEST).video])


def frames_from(server: Server, prompt: str, **fields: Any) -> Frames:
    body = {"prompt": prompt, "seed": 0, "output_format": "npy", **REQUEST, **fields}
    [output] = server.http.post("/v1/videos/generations", json=body).raise_for_status().json()["data"]
    return np.asarray(frames_of(base64.b64decode(output["b64_json"])))


if __name__ == "__main__":
    main(run, __doc__)
