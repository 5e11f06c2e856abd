import pytest

from test.support.cosmos3 import checkpoint, deployment
from test.support.cosmos3_ranks import OneRank


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    return OneRank(deployment(checkpoint()), tmp_path_factory.mktemp("outputs"))


@pytest.fixture(scope="session")
def model(one_rank):
    return one_rank.model
