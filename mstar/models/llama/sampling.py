"""Sampling, in vLLM's order: repetition penalty, temperature, min-p, top-k and top-p.

The flow draws the random numbers, so ranks need no RNG.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Sampling(NamedTuple):
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    draw: float = 0  # uniform in [0, 1)
    min_p: float = 0
    repetition_penalty: float = 1
    seen: Collection[int] = ()  # the tokens of the prompt and the reply


def sample(logits: Tensor, samplings: Sequence[Sampling]) -> list[int | None]:
    """A token for each row, or None where its logits are not finite."""
    peaks, best = logits.max(1)
    tokens: list[int | None] = best.tolist()
    for row, (peak, sampling) in enumerate(zip(peaks.tolist(), samplings, strict=True)):
        if not math.isfinite(peak):
            tokens[row] = None
        elif sampling.temperature or sampling.repetition_penalty != 1:
            tokens[row] = _sample_row(logits[row].to("cpu", copy=True).double(), sampling)
    return tokens


def _sample_row(logits: Tensor, sampling: Sampling) -> int:
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list(sampling.seen), dtype=torch.long, device="cpu")
        scores = logits[seen]
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if not sampling.temperature:
        return int(logits.argmax())
    weights, tokens = ((logits - logits.max()) / sampling.temperature).exp_(), None
    if sampling.min_p:  # the likeliest token weighs 1
        weights.masked_fill_(weights < sampling.min_p, 0)
    if 0 < sampling.top_k < len(weights):
        weights, tokens = weights.topk(sampling.top_k)
    if sampling.top_p < 1:
        total = weights.sum()
        # Tokens below this threshold sum to less than 1 - top_p, so they need not be sorted.
        likely = (weights >= total * (1 - sampling.top_p) / (2 * len(weights))).nonzero()[:, 0]
        weights, order = weights[likely].sort(descending=True, stable=True)
        tokens = likely[order] if tokens is None else tokens[likely[order]]
        weights = weights[: int(torch.searchsorted(weights.cumsum(0), total * sampling.top_p)) + 1]
    running = weights.cumsum(0)
    index = min(int(torch.searchsorted(running, running[-1] * sampling.draw, right=True)), len(running) - 1)
    return index if tokens is None else int(tokens[index])
