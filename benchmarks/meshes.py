"""What the guidance axis, the sharded decoder and the step cache gain, and how much of a step is products."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.cosmos3 import RECIPE, REQUEST, everywhere, frames_from, prompt_of
from benchmarks.report import Row, main
from mstar.models.cosmos3.architecture import Cosmos3Architecture
from mstar.models.cosmos3.tiny import build
from test.support.cosmos3 import assert_same_pixels, pipeline
from test.support.server import Server

ROUNDS = 5
PROMPT_TOKENS = 300
TOKENS = 5 * 6 * 10  # of REQUEST: latent frames, and patches down and across
DECODED = {"width": 640, "height": 384, "num_inference_steps": 1, "guidance_scale": 1}


def run(device: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        build(folder := Path(scratch) / "checkpoint", **RECIPE)
        prompt = prompt_of(pipeline(folder).text_tokenizer, PROMPT_TOKENS)

        def serve(cfg: int, sp: int, **fields: Any) -> Server:
            config = everywhere(folder, cfg, sp, 1, device) | fields
            return running.enter_context(Server(config, scratch, env={"OMP_NUM_THREADS": "1"}))

        alone, halves = serve(1, 1), serve(2, 1)
        assert_same_pixels(*(frames_from(each, prompt, **DECODED) for each in (halves, alone)))
        rows = [
            Row(
                "decoding 640x384 on 2 ranks, against 1 rank of one thread",
                *_medians(*(lambda each=each: _decoding_s(each, prompt) for each in (alone, halves))),
                "s",
                1.7,
            ),
            Row(
                "35 steps with `step_cache`, against without",
                *_medians(*(lambda on=on: _35_steps_s(halves, prompt, on) for on in (False, True))),
                "s",
                1.8,
            ),
        ]
        if device == "cpu":
            products = _products(folder)
            denoising = _medians(products, lambda: _seconds_in(halves, "dit.denoise", prompt))
            rows.append(Row("denoising on CFG 2, against its matrix products alone", *denoising, "s", 0.9))
            sent = [_sent_mb(serve(*mesh, shared_memory=False), prompt) for mesh in [(1, 2), (2, 1)]]
            rows.append(Row("what a rank sends in a step, CFG 2 against SP 2", sent[0], sent[1], "MB", 10))
        return rows


def _medians(baseline: Callable[[], float], ours: Callable[[], float]) -> tuple[float, float]:
    first, second = map(statistics.median, zip(*((baseline(), ours()) for _ in range(ROUNDS)), strict=True))
    return first, second


def _decoding_s(server: Server, prompt: str) -> float:
    return _seconds_in(server, "vae_decoder.decode", prompt, **DECODED)


def _35_steps_s(server: Server, prompt: str, step_cache: bool) -> float:
    began = time.perf_counter()
    frames_from(server, prompt, num_inference_steps=35, step_cache=step_cache)
    return time.perf_counter() - began


def _seconds_in(server: Server, step: str, prompt: str, **fields: Any) -> float:
    """Of one request, by the server's own metrics."""

    def total() -> float:
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            each.value
            for each in samples
            if each.name == "mstar_step_seconds_sum" and step in each.labels.values()
        )

    before = total()
    frames_from(server, prompt, **fields)
    return total() - before


def _sent_mb(server: Server, prompt: str) -> float:
    """What the last rank writes to its sockets. Two requests differ by 8 steps, and by nothing else."""
    rank, marks = psutil.Process(server.pids()[-1]), []
    for steps in 2, 2, 10:
        frames_from(server, prompt, num_inference_steps=steps)
        marks.append(rank.io_counters().write_chars)
    return float(marks[2] - 2 * marks[1] + marks[0]) / 8 / 1e6


def _products(folder: Path) -> Callable[[], float]:
    """Times the products of REQUEST's denoising, attention's too, on all cores and the faster BLAS."""
    config = Cosmos3Architecture.read(folder).transformer
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    width, projected = heads * config.head_dim, (heads + 2 * config.num_key_value_heads) * config.head_dim
    sizes = [(hidden, projected), (width, hidden), (hidden, 2 * inner), (inner, hidden)]
    pairs = [
        (torch.randn(TOKENS, inputs), torch.randn(inputs, outputs))
        for _ in range(config.num_hidden_layers)
        for inputs, outputs in sizes
    ]
    passes = []
    for keys in TOKENS + PROMPT_TOKENS, TOKENS:
        scores = torch.randn(heads, TOKENS, config.head_dim), torch.randn(heads, config.head_dim, keys)
        values = torch.randn(heads, TOKENS, keys), torch.randn(heads, keys, config.head_dim)
        passes += pairs + [scores, values] * config.num_hidden_layers
    tensors = [(a, b, a @ b) for a, b in passes]
    arrays = [[x.numpy() for x in each] for each in tensors]

    def seconds(matmul: Callable[..., object], work: list[Any]) -> float:
        began = time.perf_counter()
        for a, b, result in work * REQUEST["num_inference_steps"]:
            matmul(a, b, out=result)
        return time.perf_counter() - began

    return lambda: min(seconds(np.matmul, arrays), seconds(torch.matmul, tensors))


if __name__ == "__main__":
    main(run, __doc__)
