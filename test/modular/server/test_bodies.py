"""Room for bodies, their deadlines, and the lanes behind them."""

import asyncio

import pytest

from mstar.config import Limits
from mstar.models import Refused
from mstar.server import body, lanes
from mstar.server.body import Body
from mstar.server.budget import BodyBudget, Pace

MB = 2**20


@pytest.fixture
def budget():
    return BodyBudget(lambda: Limits(max_total_body_bytes=2 * MB))


def arriving(budget, declared, *pieces, ends=True):
    left = list(pieces)

    async def receive():
        if not left:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": left.pop(0), "more_body": bool(left) or not ends}

    return Body(receive, declared, 4 * MB, budget)


async def status_of(reading):
    try:
        await asyncio.wait_for(reading, 30)
    except Refused as refusal:
        return refusal.status
    return 200


def read(each):
    return asyncio.run(status_of(each.read()))


def test_room_is_reserved_before_a_byte_is_read_and_held_until_the_answer(budget):
    first = arriving(budget, 2 * MB, bytes(2 * MB))
    assert read(first) == 200
    assert read(arriving(budget, MB)) == 429  # it would never send anything
    assert read(arriving(budget, 0, bytes(MB))) == 429  # chunked
    small = arriving(budget, 2, b"{}")
    assert read(small) == 200
    small.keep(1000)
    with pytest.raises(Refused, match="max_total_body_bytes"):
        small.keep(MB)  # what was parsed from it is large
    first.release()
    assert read(arriving(budget, MB, bytes(MB))) == 200


def test_a_body_that_is_alone_may_pass_the_budget_but_not_its_own_limit(budget):
    assert read(arriving(budget, 0, bytes(4 * MB), b" ")) == 413
    assert read(arriving(BodyBudget(lambda: Limits(max_total_body_bytes=1)), 3 * MB, bytes(3 * MB))) == 200


def test_a_body_that_stops_coming_gets_a_408(budget, monkeypatch):
    monkeypatch.setattr(body, "SILENCE_S", 0.02)
    assert read(arriving(budget, 100, b"{", ends=False)) == 408


def test_a_trickle_falls_behind_and_a_burst_buys_no_more_than_the_patience():
    pace = Pace(rate=1000, patience_s=10, now=0)
    pace.record(10**9, 0)
    for now in range(12):
        pace.record(1, now)
    assert pace.due < 11


@pytest.mark.parametrize(("patience_s", "statuses"), [(-1, (200, 429)), (1000, (429, 503))])
def test_only_a_laggard_gives_up_its_room_and_a_drain_ends_the_others(
    budget, monkeypatch, patience_s, statuses
):
    async def contest():
        slow = asyncio.create_task(arriving(budget, 2 * MB).read())
        await asyncio.sleep(0)
        quick = await status_of(arriving(budget, MB, bytes(MB)).read())
        budget.close(lambda: Refused("draining", status=503))
        return quick, await status_of(slow)

    monkeypatch.setattr(body, "BRISK_SILENCE_S", patience_s)
    assert asyncio.run(contest()) == statuses
    assert read(arriving(budget, 2, b"{}")) == 503


def test_light_work_passes_heavy_work_whose_wait_has_a_deadline(monkeypatch):
    async def take(both, is_heavy):
        async with both.turn(is_heavy):
            pass

    async def contest():
        async with (both := lanes.Lanes("parsed", 1)).turn(True):
            meanwhile = [await status_of(take(both, is_heavy)) for is_heavy in (False, True)]
        monkeypatch.undo()
        return [*meanwhile, await status_of(take(both, True))]

    monkeypatch.setattr(lanes, "PATIENCE_S", 0.01)
    assert asyncio.run(contest()) == [200, 429, 200]
