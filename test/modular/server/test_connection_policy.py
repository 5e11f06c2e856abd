"""Which connections are cut off, and whose turn it is."""

import asyncio
import resource
import subprocess
import sys

import pytest

from mstar.server import connection_table
from mstar.server.connection_table import ConnectionTable, Phase, capacity_for
from mstar.server.turnstile import MOST_PASSES, Turnstile


def table_of(**counts):
    """Each connection is named by its phase and its place, and came a second after the one before."""
    table = ConnectionTable(16, keep_alive_s=100)
    connections = [(name, at) for name, count in counts.items() for at in range(count)]
    for now, connection in enumerate(connections):
        table.move(connection, Phase[connection[0].upper()], now)
    return table


@pytest.mark.parametrize(
    ("counts", "shed"),
    [
        ({"opening": 16}, None),
        ({"served": 6, "idle": 5, "opening": 6}, ("opening", 0)),
        ({"served": 6, "uploading": 5, "idle": 5, "opening": 1}, ("idle", 0)),
        ({"served": 6, "unread": 5, "uploading": 5, "opening": 1}, ("unread", 0)),
        ({"served": 16, "opening": 1}, ("served", 15)),
    ],
)
def test_the_connection_that_matters_least_is_shed_and_never_a_lone_new_one(counts, shed):
    assert table_of(**counts).surplus() == shed


def test_each_phase_has_its_deadline():
    table = table_of(opening=1, unread=1, idle=1, served=1)

    def overdue(now, is_draining=False):
        return {name for name, _ in table.overdue(now, is_draining=is_draining)}

    assert overdue(15) == set()
    assert overdue(15, is_draining=True) == {"unread"}
    table.move(("opening", 0), Phase.OPENING, 15)  # a header that trickles in buys no time
    assert overdue(25) == {"opening"}
    assert overdue(90) == {"opening", "unread"}
    assert overdue(10**6) == {"opening", "unread", "idle"}


def test_a_drain_waits_for_no_silent_connection():
    assert not table_of(opening=1, idle=1).is_answering()
    assert table_of(served=1).is_answering()


@pytest.mark.parametrize("descriptors", [1024, 4096, 2**20])
def test_descriptors_are_held_back_even_if_every_connection_downloads(descriptors):
    capacity = capacity_for(descriptors, 8)
    assert 200 < capacity <= connection_table.MOST_CONNECTIONS
    assert descriptors - 2 * capacity > connection_table.HELD_BACK


@pytest.mark.skipif(
    0 < resource.getrlimit(resource.RLIMIT_NOFILE)[1] <= 512, reason="needs a higher hard limit"
)
def test_the_soft_limit_is_raised():
    program = (
        "from resource import *; from mstar.server.process import raise_descriptor_limit as lift;"
        "setrlimit(RLIMIT_NOFILE, (64, 512)); print(lift(), *getrlimit(RLIMIT_NOFILE))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60).split() == ["512"] * 3
    )


def test_a_probe_does_not_wait_behind_a_long_line():
    async def passing_order():
        turnstile, order = Turnstile(), []
        for line in ["requests"] * 500 + ["probes"]:
            turnstile.enter(line, lambda line=line: order.append(line))
        assert len(order) <= MOST_PASSES
        for _ in range(501):
            await asyncio.sleep(0)
        return order

    order = asyncio.run(passing_order())
    assert len(order) == 501 and order.index("probes") <= MOST_PASSES + 1


def test_whoever_leaves_a_line_holds_no_place_in_it():
    async def passed():
        turnstile, order = Turnstile(), []
        works = [lambda at=at: order.append(at) for at in range(500)]
        for work in works:
            turnstile.enter("requests", work)
        for work in works[:-1]:
            turnstile.leave(work)
        order.clear()
        await asyncio.sleep(0)
        return order

    assert asyncio.run(passed()) == [499]
