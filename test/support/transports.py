"""Which transport ran a test's collectives. A group that cannot share memory falls back with no error."""

import contextlib


@contextlib.contextmanager
def expect_transport(view, *, shared_memory):
    """On a rank, after `init_dist`: the block runs collectives, and all of them on that transport."""
    before = {ranks: transport.collectives_entered for ranks, transport in view.transports.items()}
    yield
    used = {
        transport.uses_shared_memory
        for ranks, transport in view.transports.items()
        if transport.collectives_entered > before[ranks]
    }
    assert used == ({shared_memory} if view.config.world_size > 1 else set())


def assert_server_transport(server, transport):
    """Every group of the server is on `transport`, which is "torch" or "shared_memory". None: no groups."""
    assert {group["transport"] for group in server.status()["groups"]} == ({transport} - {None})
