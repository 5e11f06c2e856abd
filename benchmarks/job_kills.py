"""Two servers on one store under a stream of jobs, with kills, full disks, and servers that are not alike.

It fails unless every request becomes one job, which completes once, with the pixels of an undisturbed one on
the checkpoint that accepted it.
"""

import argparse
import contextlib
import io
import itertools
import math
import random
import subprocess
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from mstar.jobs.records import FETCHED_SAFE_S
from test.support import cosmos3
from test.support.disks import filled, inside, small_disks
from test.support.programs import Postgres
from test.support.server import MSTAR, Server

CLIENTS = 4
SEEDS = 4  # the odd ones have sound
CLIP = {
    "prompt": "a fox",
    "size": "192x128",
    "num_frames": 9,
    "num_inference_steps": 30,
    "output_format": "npy",
}
MESHES = [(1, 1), (2, 1), (1, 2)]
KINDS = ["plain", "plain", "without sound", "on other weights"]
PATIENCE_S = 600
NOTICED_WITHIN_S = 10  # that a disk has room again


@dataclass
class Finished:
    seed: int
    job: dict[str, Any]
    content: bytes
    fetched_at: float


class Fleet(contextlib.ExitStack):
    def __init__(self, folder: Path, url: str | None, dice: random.Random) -> None:
        super().__init__()
        self.servers: dict[int, Server] = {}  # by slot
        self._folder, self._url, self._dice = folder, url, dice
        self._turns = itertools.count()
        self.store_was_full_at = -math.inf
        self._tuned = cosmos3.tuned_checkpoint(folder / "tuned")
        self._disks = [folder / name for name in ("0", "1", "results")]  # each slot's TMPDIR, and the store
        # It holds the namespace with the disks, which every server enters.
        command = [*small_disks(*self._disks, size="1g"), "sh", "-c", "echo; exec cat"]
        self._holder = self.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert self._holder.stdout and self._holder.stdout.readline()
        self.results = inside(self._holder, self._disks[-1])

    def replace(self, slot: int, kind: str) -> Server:
        """The old one may be serving, or still starting."""
        if old := self.servers.get(slot):
            old.process.kill()
            old.wait_exit()
        config = cosmos3.deployment(
            self._tuned if kind == "on other weights" else cosmos3.checkpoint(),
            *self._dice.choice(MESHES),
            results={"folder": str(self._disks[-1]), "database": self._url},
            model_kwargs={"enable_sound": False} if kind == "without sound" else {},
            heartbeat_timeout_s=4,
        )
        enter = ["nsenter", f"--target={self._holder.pid}", "--user", "--mount", "--preserve-credentials"]
        env = {"TMPDIR": str(self._disks[slot])}
        self.servers[slot] = self.enter_context(
            Server(config, self._folder, healthy=False, env=env, command=[*enter, *MSTAR])
        )
        return self.servers[slot]

    def cause_fault(self) -> str:
        time.sleep(self._dice.uniform(0, 10))
        if self._dice.random() < 0.7:
            self.replace(self._dice.randrange(2), kind := self._dice.choice(KINDS))
            return f"a kill, and then a server that is {kind}"
        with filled(inside(self._holder, disk := self._dice.choice(self._disks))):
            time.sleep(self._dice.uniform(1, 8))
        if disk.name != "results":
            return "a full TMPDIR"
        self.store_was_full_at = time.monotonic() + NOTICED_WITHIN_S
        return "a full store"

    def ask(self, method: str, route: str, **options: Any) -> httpx.Response:
        """Of each server in turn, as behind a load balancer, until one answers."""
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                server = self.servers[next(self._turns) % len(self.servers)]
                reply = server.http.request(method, route, **options)
                if reply.status_code not in (503, 507) and "enable_sound" not in _refusal(reply):
                    return reply.raise_for_status()
            time.sleep(0.1)
        raise TimeoutError(f"no server answered {method} {route} within {PATIENCE_S} s")

    def run_job(self, seed: int) -> Finished:
        fields, key = CLIP | {"seed": seed, "generate_sound": seed % 2 == 1}, uuid.uuid4().hex
        job = self.ask("POST", "/v1/videos", json=fields, headers={"Idempotency-Key": key}).json()
        route, deadline = f"/v1/videos/{job['id']}", time.monotonic() + PATIENCE_S
        accepted_on = job["checkpoint"]
        while job["status"] != "completed":
            time.sleep(0.2)
            before, job = job, self.ask("GET", route).json()
            if job["error"] or job["progress"] < before["progress"] or time.monotonic() > deadline:
                raise AssertionError(f"a job failed, fell back or hung: {before}, and then {job}")
        assert job["checkpoint"] == accepted_on
        asked_at = time.monotonic()
        return Finished(seed, job, self.ask("GET", f"{route}/content").content, asked_at)


def _refusal(reply: httpx.Response) -> str:
    return reply.text if reply.status_code == 400 else ""


def trial(fleet: Fleet, count: int) -> None:
    def keep_asking() -> list[Finished]:
        turns = itertools.takewhile(lambda _: not done.is_set(), itertools.count())
        return [fleet.run_job(turn % SEEDS) for turn in turns]

    undisturbed: list[Finished] = []
    for kind in ("on other weights", "plain"):
        fleet.replace(0, kind).wait_healthy()
        undisturbed += map(fleet.run_job, range(SEEDS))
    expected = {(each.job["checkpoint"]["digest"], each.seed): each.content for each in undisturbed}
    fleet.replace(1, "plain").wait_healthy()
    done = threading.Event()
    with ThreadPoolExecutor(CLIENTS) as pool, contextlib.ExitStack() as ending:
        ending.callback(done.set)
        clients = [pool.submit(keep_asking) for _ in range(CLIENTS)]
        faults = Counter(fleet.cause_fault() for _ in range(count))
        fleet.replace(0, "plain")
        fleet.replace(1, "on other weights")
    finished = [each for client in clients for each in client.result()]
    for each in finished:
        right = expected[each.job["checkpoint"]["digest"], each.seed]
        cosmos3.assert_same_pixels(np.load(io.BytesIO(each.content)), np.load(io.BytesIO(right)))
    # On a full disk, results that were fetched long enough ago give way.
    kept = [each for each in finished if fleet.store_was_full_at - each.fetched_at < FETCHED_SAFE_S]
    for each in kept:
        # Had it completed again, its time or its bytes would have changed since its client first saw them.
        route = f"/v1/videos/{each.job['id']}"
        assert fleet.ask("GET", route).json() | {"expires_at": None} == each.job
        assert fleet.ask("GET", f"{route}/content").content == each.content
    fleet.replace(0, "plain").wait_healthy()  # which collects the orphans
    files = Counter(file.name.partition(".")[0] for file in fleet.results.rglob("video_*"))
    assert {files[each.job["id"]] for each in kept} == set(files.values()) == {1}
    assert files.keys() <= {each.job["id"] for each in finished + undisturbed}, "a request became two jobs"
    restarts = Counter(each.job["restarts"] for each in finished)
    print(f"{count} faults: {dict(faults)}")
    print(f"{len(finished)} jobs, all right. By their restarts: {dict(sorted(restarts.items()))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--postgres", action="store_true", help="Start a PostgreSQL, in place of SQLite.")
    arguments = parser.parse_args()
    dice = random.Random(arguments.seed)
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(Postgres()).new_database() if arguments.postgres else None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trial(stack.enter_context(Fleet(folder, url, dice)), arguments.faults)


if __name__ == "__main__":
    main()
