"""The chaos run: `python -m benchmarks.chaos`. It fails on any wrong, failed or hung request, or a leak."""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.chaos.deployment import Deployment, Footprint
from benchmarks.chaos.workloads import WORKLOADS, Unanswered, Workload
from test.support.server import is_gone

CLIENTS = 4
SEEDS = range(8)
FAULTS: dict[Callable[[Deployment], None], int] = {  # with their shares
    Deployment.kill_rank: 50,
    Deployment.freeze_rank: 12,
    Deployment.kill_host: 10,
    Deployment.edit_mesh: 18,
    Deployment.edit_limits: 5,
    Deployment.edit_badly: 5,
}
DURING_RECOVERY = 0.2  # the share of faults that do not wait for the last one's recovery
# Room for the allocator to settle. A leak of one rank's pages or one socket per fault is far beyond it.
MEMORY_GROWTH = 1.10
DESCRIPTOR_GROWTH = 4


class Trial:
    def __init__(self, workload: Workload, deployment: Deployment, dice: random.Random) -> None:
        self.outcomes: Counter[str] = Counter()
        # By kind of fault, until every rank served again. None where the next fault came first.
        self.seconds: dict[str, list[float | None]] = defaultdict(list)
        self._workload, self._deployment, self._dice = workload, deployment, dice
        self._expected = [workload.ask(deployment.leader.http, seed, "") for seed in SEEDS]
        self._turns = itertools.count()

    def strike_under_load(self, faults: int) -> None:
        done = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool, contextlib.ExitStack() as ending:
            ending.callback(done.set)
            clients = [pool.submit(self._keep_asking, done) for _ in range(CLIENTS)]
            for fault in self._dice.choices(list(FAULTS), list(FAULTS.values()), k=faults):
                self._strike(fault)
            self._deployment.wait_until_whole()
        self.outcomes = sum((each.result() for each in clients), self.outcomes)

    def _strike(self, fault: Callable[[Deployment], None]) -> None:
        began = time.perf_counter()
        fault(self._deployment)
        if waits := self._dice.random() > DURING_RECOVERY:
            self._deployment.wait_until_whole()
        self.seconds[fault.__name__].append(time.perf_counter() - began if waits else None)
        time.sleep(self._dice.uniform(0, 2 if waits else 0.3))

    def _keep_asking(self, done: threading.Event) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        while not done.is_set():
            seed = (turn := next(self._turns)) % len(SEEDS)
            try:
                answer = self._workload.ask(self._deployment.leader.http, seed, str(turn))
                outcomes["right" if self._workload.is_right(answer, self._expected[seed]) else "wrong"] += 1
            except httpx.TransportError as error:
                outcomes[f"hung or cut off ({type(error).__name__})"] += 1
            except Unanswered as outcome:
                outcomes[str(outcome)] += 1
                done.wait(0.2)
        return outcomes


def leaks(before: Footprint, after: Footprint) -> dict[str, bool]:
    return {
        "processes": after.processes != before.processes,
        "memory": after.megabytes > MEMORY_GROWTH * before.megabytes,
        "descriptors": after.descriptors > before.descriptors + DESCRIPTOR_GROWTH,
        "shared memory": after.shared_megabytes > MEMORY_GROWTH * before.shared_megabytes,
        "files": after.files > before.files,
    }


def run(workload: Workload, deployment: Deployment, faults: int, dice: random.Random) -> list[str]:
    """Returns what went wrong."""
    trial, first = Trial(workload, deployment, dice), faults // 5
    trial.strike_under_load(first)  # so that `before` includes what libraries set up on first use
    before = deployment.footprint()
    trial.strike_under_load(faults - first)
    after, outcomes = deployment.footprint(), trial.outcomes

    print(f"requests: {dict(outcomes)}")
    for kind, each in sorted(trial.seconds.items()):
        waited = [value for value in each if value is not None] or [float("nan")]
        print(f"{len(each)} x {kind}: median {statistics.median(waited):.1f} s, longest {max(waited):.1f} s")
    print(f"after {first} faults: {before}\nafter {faults}: {after}")
    wrongs = {
        **dict.fromkeys(set(outcomes) - {"right", "not accepted"}, True),
        **{f"{what} leaked": has_leaked for what, has_leaked in leaks(before, after).items()},
        "no right answer": not outcomes["right"],
        "unfinished requests": any(deployment.leader.status()["requests"].values()),
        "struck ranks live on": not all(map(is_gone, deployment.struck)),
    }
    return [name for name, is_wrong in wrongs.items() if is_wrong]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workload", choices=list(WORKLOADS), action="append", help="By default, each in turn."
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=150, help="For each workload.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    flags = ["--device", arguments.device, *(f"--set={setting}" for setting in arguments.set)]
    for name in arguments.workload or WORKLOADS:
        workload, dice = WORKLOADS[name](), random.Random(f"{name} {arguments.seed}")
        with (
            tempfile.TemporaryDirectory(prefix="chaos") as folder,
            Deployment(workload, Path(folder), flags, dice) as deployment,
        ):
            deployment.start()
            if wrongs := run(workload, deployment, arguments.faults, dice):
                raise SystemExit(f"{deployment.leader.log}\n{name} failed: {', '.join(wrongs)}")
        print(f"{name} passed")


if __name__ == "__main__":
    main()
