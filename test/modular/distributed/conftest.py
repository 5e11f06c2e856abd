import pytest

from test.support.ranks import RankPool, held_port


@pytest.fixture(scope="module")
def pool():
    with RankPool() as ranks:
        yield ranks


@pytest.fixture
def url():
    with held_port() as port:
        yield f"tcp://127.0.0.1:{port}"
