"""SmolLM2 through HTTP at tp2 in float32: one stream against transformers, and eight against one."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.report import Row, main
from mstar.config import load_config
from test.support.server import Server

CONFIG = "smollm2_tp2"
ROUNDS = 5
TOKENS = 128
PROMPTS = [
    "Once upon a time, in a small village,",
    "The history of the printing press begins",
    "Photosynthesis is the process by which",
    "To bake a loaf of bread, first",
    "The planets of the solar system are",
    "A hash table is a data structure that",
    "Dear neighbour, I am writing to you",
    "The best way to learn a language is",
]


def run(device: str) -> list[Row]:
    """Each time includes the prompt. End tokens are ignored, so that every reply has the same length."""
    checkpoint = load_config(CONFIG).checkpoint
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).to(device)
    flags = "--device", device, "--set", "dtype=float32"
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(CONFIG, folder, *flags) as server,
        ThreadPoolExecutor(len(PROMPTS)) as threads,
    ):
        cases: list[tuple[Callable[[], list[str]], int]] = [
            (lambda: [_generate(model, tokenizer, PROMPTS[0])], 1),
            (lambda: [_stream(server.http, PROMPTS[0])], 1),
            (lambda: list(threads.map(lambda prompt: _stream(server.http, prompt), PROMPTS)), len(PROMPTS)),
        ]
        expected = [_generate(model, tokenizer, prompt) for prompt in PROMPTS]  # warms the baseline up too
        rounds = [[_rate(case, expected[:streams]) for case, streams in cases] for _ in range(ROUNDS)]
    baseline, one, eight = map(statistics.median, zip(*rounds, strict=True))
    return [
        Row("SmolLM2 through HTTP, tp2, one stream, against transformers", baseline, one, "tokens/s", 2),
        Row("SmolLM2 through HTTP, tp2, 8 streams, against our one stream", one, eight, "tokens/s", 3),
    ]


def _rate(case: Callable[[], list[str]], expected: list[str]) -> float:
    started = time.perf_counter()
    texts = case()
    seconds = time.perf_counter() - started
    if texts != expected:
        raise AssertionError(f"the outputs differ: {texts} against transformers' {expected}")
    return len(texts) * TOKENS / seconds


def _generate(model: Any, tokenizer: Any, prompt: str) -> str:
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
    return str(tokenizer.decode(output[0, inputs.input_ids.size(1) :], skip_special_tokens=True))


def _stream(http: httpx.Client, prompt: str) -> str:
    body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as reply:
        events = [line for line in reply.raise_for_status().iter_lines() if line.startswith("data: {")]
    return "".join(json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events)


if __name__ == "__main__":
    main(run, __doc__)
