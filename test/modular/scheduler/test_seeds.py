"""Which seed a request runs with."""

import pytest

from examples.embedder.flow import Embedder
from mstar.config import DeploymentConfig
from mstar.models import Request
from mstar.scheduler.intake import accept_request


def seeds(default, **params):
    groups = [{"node_names": ["encoder"], "ranks": [0]}]
    model = Embedder(DeploymentConfig(model="any", node_groups=groups, request_defaults={"seed": default}))
    return {accept_request(model, Request("text", "a", params)).request.seed for _ in range(3)}


@pytest.mark.parametrize("minus_one", [-1, "-1"])
def test_minus_one_picks_a_seed(minus_one):
    assert seeds(7) == {7} and seeds(minus_one, seed=0) == {0}
    for picked in (seeds(minus_one), seeds(None, seed=minus_one), seeds(7, seed=minus_one)):
        assert len(picked) > 1 and min(picked) >= 0
