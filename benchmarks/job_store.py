"""Creating, polling and listing jobs through HTTP, with 100,000 kept jobs against 100; and claiming one."""

import contextlib
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from benchmarks.report import Row, main
from mstar.jobs.folder import ROOT
from mstar.jobs.records import Claim
from mstar.jobs.schema import jobs
from mstar.jobs.store import JobStore
from test.support.job_model import create, deployment, wait_for_job
from test.support.programs import Postgres
from test.support.server import Server

FEW, MANY = 100, 100_000
FEW_WAITING, MANY_WAITING = 50, 50_000
ROUNDS = 200


def run(device: str) -> list[Row]:
    with Postgres() as postgres:
        databases = {"SQLite": lambda: None, "PostgreSQL": postgres.new_database}
        return [row for each in databases.items() for row in [*compare(*each), compare_claims(*each)]]


def compare_claims(name: str, new_database: Callable[[], str | None]) -> Row:
    """The two queries of a claim, on the store itself, since no route shows them."""

    def claim(store: JobStore) -> float:
        began = time.perf_counter()
        claimed = store.table.claim(store.table.look("m", 2**30).heads[0], "me", 30)
        seconds = time.perf_counter() - began
        assert claimed
        store.table.hand_back(claimed[0].claim, claimed[0].report, is_blameless=True)
        return seconds

    row = {"model": "m", "details": "{}", "optional_nodes": "[]", "created_at": time.time()}
    with contextlib.ExitStack() as stack:
        stores = []
        for count in (FEW_WAITING, MANY_WAITING):
            store = JobStore.open(Path(stack.enter_context(tempfile.TemporaryDirectory())), new_database())
            stack.callback(store.database.close)
            with store.database.writing() as connection:
                connection.execute(jobs.insert(), [row | {"id": f"video_{n:032x}"} for n in range(count)])
            stores.append(store)
        rounds = [list(map(claim, stores)) for _ in range(ROUNDS)]
    few, many = (1000 * statistics.median(side) for side in zip(*rounds, strict=True))
    return Row(
        f"claiming, {name}, {MANY_WAITING:,} waiting jobs against {FEW_WAITING}", few, many, "ms", 1 / 1.5
    )


def compare(name: str, new_database: Callable[[], str | None]) -> list[Row]:
    with contextlib.ExitStack() as stack:
        sides = []
        for count in (FEW, MANY):
            folder, url = Path(stack.enter_context(tempfile.TemporaryDirectory())), new_database()
            ids = fill(folder, url, count)
            sides.append((stack.enter_context(Server(deployment(folder, url), folder)), ids))
        rounds = [
            [measure(server, ids[turn * 7919 % len(ids)]) for server, ids in sides] for turn in range(ROUNDS)
        ]
    return [
        Row(
            f"{what}, {name}, {MANY:,} kept jobs against {FEW}",
            *(1000 * statistics.median(each[side][what] for each in rounds) for side in (0, 1)),
            "ms",
            1 / 1.5,
        )
        for what in rounds[0][0]
    ]


def fill(folder: Path, url: str | None, count: int) -> list[str]:
    """Completed jobs, each with its file."""
    (folder / ROOT).mkdir()
    store, ids = JobStore.open(folder / ROOT, url), [f"video_{uuid.uuid4().hex}" for _ in range(count)]
    row = {
        "model": deployment(folder)["model"],
        "details": '{"prompt": "a fox"}',
        "attempt": 1,
        "optional_nodes": "[]",
    }
    with store.database.writing() as connection:
        now = time.time()
        connection.execute(
            jobs.insert(), [row | {"id": each, "created_at": now, "finished_at": now} for each in ids]
        )
    for each in ids:
        store.folder.result_of(Claim(each, 1)).touch()
    store.database.close()
    return ids


def measure(server: Server, kept: str) -> dict[str, float]:
    def seconds(route: str) -> float:
        return server.http.get(route).raise_for_status().elapsed.total_seconds()

    reads = {
        "polling": seconds(f"/v1/videos/{kept}"),
        "listing": seconds(f"/v1/videos?order=asc&after={kept}"),
    }
    began = time.perf_counter()
    route = create(server, steps=1)
    creating = time.perf_counter() - began
    wait_for_job(server, route)
    server.http.delete(route)
    return {"creating": creating, **reads}


if __name__ == "__main__":
    main(run, __doc__)
