"""Evenly spaced draws must give each token its share."""

from collections import Counter

import pytest
import torch

from mstar.models import Call, RequestState
from mstar.models.llama.sampling import Sampling, sample
from test.support import llama
from test.support.llama_ranks import Driver, mesh_view

LOGITS = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3]).log()


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({"temperature": 1}, {0: 1, 1: 4, 3: 2, 4: 3}),
        ({"temperature": 0.5}, {0: 1, 1: 16, 3: 4, 4: 9}),
        ({"temperature": 0}, {1: 1}),
        ({"temperature": 5e-324}, {1: 1}),
        ({"temperature": 1, "top_p": 0.69}, {1: 4, 4: 3}),
        ({"temperature": 1, "top_p": 0.71}, {1: 4, 3: 2, 4: 3}),
        ({"temperature": 1, "top_p": 0}, {1: 1}),
        ({"temperature": 1, "top_k": 2}, {1: 4, 4: 3}),
        ({"temperature": 1, "top_k": 99}, {0: 1, 1: 4, 3: 2, 4: 3}),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, {1: 4, 4: 3}),
        ({"temperature": 1, "min_p": 0.3}, {1: 4, 3: 2, 4: 3}),
        ({"temperature": 0.5, "min_p": 0.3}, {1: 16, 4: 9}),
        ({"temperature": 1, "min_p": 0.3, "top_p": 0.75}, {1: 4, 4: 3}),
        ({"temperature": 1, "repetition_penalty": 2, "seen": {1, 2}}, {0: 1, 1: 1.6, 3: 2, 4: 3}),
        ({"temperature": 0, "repetition_penalty": 2, "seen": {1}}, {4: 1}),
    ],
)
def test_the_distribution(params, weights):
    samplings = [Sampling(**params, draw=at / 200) for at in range(200)]
    counts = Counter(sample(LOGITS.expand(200, -1), samplings))
    shares = {token: 200 * weight / sum(weights.values()) for token, weight in weights.items()}
    assert counts == pytest.approx(shares, abs=1.01)


def test_an_overflow_spoils_only_its_own_row():
    logits = torch.tensor([[0, float("nan")], [0, 1], [float("inf"), 0]])
    assert sample(logits, [Sampling(1, 0.5), Sampling(), Sampling()]) == [None, 1, None]


@torch.inference_mode()
def test_the_repetition_penalty_is_that_of_transformers(tmp_path):
    model, prompt = llama.save_checkpoint(tmp_path, "llama"), list(range(5, 125))
    plain, expected = (llama.generate(model, prompt, 24, repetition_penalty=each) for each in (1.0, 1.5))
    assert plain != expected
    node, sampling = Driver(mesh_view(0, [0], 1, 1), tmp_path).node, {"repetition_penalty": 1.5}
    node.prefill(state := RequestState(0, tmp_path), prompt[:100], 144, None)
    reply = [node.prefill(state, prompt[100:], 144, sampling)]
    while len(reply) < len(expected):
        reply += node.decode([Call(state, {"token": reply[-1], "sampling": sampling})])
    assert reply == expected
