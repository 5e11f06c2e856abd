"""Evenly spaced draws must give each token its share."""

from collections import Counter

import pytest
import torch

from mstar.models.llama.sampling import Sampling, sample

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
