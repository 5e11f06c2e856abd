import pytest

from mstar.scheduler.forecast import Forecast
from mstar.scheduler.pace import MOST_KINDS, WINDOW_S, Paces
from mstar.scheduler.routing import Replica
from mstar.scheduler.ticket import Work
from test.support.tickets import ticket_of

FIRST, SECOND = Replica("dit", 0, (0, 1), 0), Replica("dit", 1, (2, 3), 1)


def paces_of(*runs):
    paces = Paces()
    for replica, kind, times in runs:
        for seconds in times:
            paces.record(replica, kind, seconds, now=0)
    return paces


def test_a_replica_is_compared_only_on_steps_that_its_peer_has_run_too():
    paces = paces_of((FIRST, "small", [1] * 5), (SECOND, "small", [3] * 5), (FIRST, "large", [90] * 5))
    assert paces.slowdowns(1) == {FIRST: 1, SECOND: 3}
    assert paces.slowdowns(WINDOW_S) == {}
    paces.forget(SECOND.domain)
    assert paces.slowdowns(1) == {}


def test_a_compile_skipped_steps_and_a_shrunk_mesh_are_no_slowness():
    shrunk = Replica("dit", 2, (4,), 2)
    paces = paces_of((FIRST, "a", [60, 2, 2, 2, 2]), (SECOND, "a", [2, 0, 0, 0, 2]), (shrunk, "a", [4] * 5))
    assert paces.slowdowns(1) == {FIRST: 1, SECOND: 1}


def test_only_the_latest_kinds_are_kept():
    others = [(FIRST, kind, [1]) for kind in range(MOST_KINDS)]
    assert paces_of((FIRST, "a", [1] * 5), (SECOND, "a", [1] * 5), *others).slowdowns(1) == {}


def begun(cost, progress, seconds, elsewhere=0.0):
    ticket = ticket_of(0, cost)
    ticket.progress, ticket.work, ticket.progress_elsewhere = progress, Work(1, seconds), elsewhere
    return ticket


def test_the_first_request_gives_a_forecast_before_it_ends():
    assert Forecast().seconds_for([ticket_of(0, 10)], backlog=0) == 0
    assert Forecast().seconds_for([begun(10, 0.25, 30), ticket_of(1, 10)], backlog=2) == 90 + 120 + 240


def test_the_forecast_learns_from_the_part_of_a_job_that_ran_here():
    forecast = Forecast()
    forecast.learn_from(begun(10, 1, 60, elsewhere=0.5))
    assert forecast.seconds_for([ticket_of(1, 30)], backlog=0) == pytest.approx(360)
