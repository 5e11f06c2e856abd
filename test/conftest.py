import pytest

collect_ignore = ["guardrail"]  # it has an environment of its own: make test-guardrail


@pytest.fixture(scope="session")
def postgres():
    from test.support.programs import Postgres

    with Postgres() as server:
        yield server
