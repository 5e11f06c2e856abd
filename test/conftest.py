import pytest


@pytest.fixture(scope="session")
def postgres():
    from test.support.programs import Postgres

    with Postgres() as server:
        yield server
