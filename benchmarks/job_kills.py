"""Two servers on one store, killed at random moments under a stream of jobs.

It fails unless every acknowledged job completes once, with the pixels of an undisturbed one.
"""

import argparse
import contextlib
import io
import itertools
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from test.support import cosmos3
from test.support.programs import Postgres
from test.support.server import Server

CLIENTS = 4
SEEDS = 8
CLIP = {
    "prompt": "a fox",
    "size": "192x128",
    "num_frames": 9,
    "num_inference_steps": 30,
    "output_format": "npy",
}
MESHES = [(1, 1), (2, 1), (1, 2)]
PATIENCE_S = 300


@dataclass
class Finished:
    seed: int
    job: dict[str, Any]
    content: bytes


class Fleet(contextlib.ExitStack):
    def __init__(self, folder: Path, url: str | None, dice: random.Random) -> None:
        super().__init__()
        self.results = folder / "results"
        self.servers: list[Server] = []
        self._folder, self._url, self._dice = folder, url, dice
        self._turns = itertools.count()

    def start_one(self) -> Server:
        results = {"folder": str(self.results), "database": self._url}
        mesh = self._dice.choice(MESHES)
        config = cosmos3.deployment(cosmos3.checkpoint(), *mesh, results=results, heartbeat_timeout_s=4)
        server = Server(config, self._folder, healthy=False, env={"TMPDIR": str(self._folder)})
        self.servers = [*self.servers, self.enter_context(server)]
        return server

    def replace_one(self) -> None:
        """It may be serving, or still starting."""
        victim = self._dice.choice(self.servers)
        victim.process.kill()
        victim.wait_exit()
        self.servers = [each for each in self.servers if each is not victim]
        self.start_one()

    def ask(self, method: str, route: str, **options: Any) -> httpx.Response:
        """Of each server in turn, as behind a load balancer, until one answers."""
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            servers = self.servers
            with contextlib.suppress(httpx.TransportError):
                reply = servers[next(self._turns) % len(servers)].http.request(method, route, **options)
                if reply.status_code != 503:
                    return reply.raise_for_status()
            time.sleep(0.1)
        raise TimeoutError(f"no server answered {method} {route} within {PATIENCE_S} s")

    def run_job(self, seed: int) -> Finished:
        job = self.ask("POST", "/v1/videos", json=CLIP | {"seed": seed}).json()
        route, deadline = f"/v1/videos/{job['id']}", time.monotonic() + PATIENCE_S
        while job["status"] != "completed":
            time.sleep(0.2)
            before, job = job, self.ask("GET", route).json()
            if job["error"] or job["progress"] < before["progress"] or time.monotonic() > deadline:
                raise AssertionError(f"a job failed, fell back or hung: {before}, and then {job}")
        return Finished(seed, job, self.ask("GET", f"{route}/content").content)


def trial(fleet: Fleet, kills: int, dice: random.Random) -> None:
    def keep_asking() -> list[Finished]:
        turns = itertools.takewhile(lambda _: not done.is_set(), itertools.count())
        return [fleet.run_job(turn % SEEDS) for turn in turns]

    for server in [fleet.start_one(), fleet.start_one()]:
        server.wait_healthy()
    expected = [np.load(io.BytesIO(fleet.run_job(seed).content)) for seed in range(SEEDS)]
    done = threading.Event()
    with ThreadPoolExecutor(CLIENTS) as pool, contextlib.ExitStack() as ending:
        ending.callback(done.set)
        clients = [pool.submit(keep_asking) for _ in range(CLIENTS)]
        for _ in range(kills):
            time.sleep(dice.uniform(0, 12))
            fleet.replace_one()
    finished = [each for client in clients for each in client.result()]
    for each in finished:
        cosmos3.assert_same_pixels(np.load(io.BytesIO(each.content)), expected[each.seed])
        # Had it completed again, its time or its bytes would have changed since its client first saw them.
        route = f"/v1/videos/{each.job['id']}"
        assert fleet.ask("GET", route).json() == each.job
        assert fleet.ask("GET", f"{route}/content").content == each.content
    fleet.start_one().wait_healthy()  # which collects the orphans
    files = Counter(file.name.partition(".")[0] for file in fleet.results.rglob("video_*"))
    assert {files[each.job["id"]] for each in finished} == {1}
    restarts = Counter(each.job["restarts"] for each in finished)
    print(
        f"{kills} kills: {len(finished)} jobs, all right. By their restarts: {dict(sorted(restarts.items()))}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--postgres", action="store_true", help="Start a PostgreSQL, in place of SQLite.")
    arguments = parser.parse_args()
    dice = random.Random(arguments.seed)
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(Postgres()).new_database() if arguments.postgres else None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trial(stack.enter_context(Fleet(folder, url, dice)), arguments.kills, dice)


if __name__ == "__main__":
    main()
