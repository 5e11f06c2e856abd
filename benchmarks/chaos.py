"""Eight clients against a 2x2 server while seeded kills and freezes hit its ranks."""

import argparse
import contextlib
import itertools
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import psutil

from test.support.server import Server, is_gone

CLIENTS = 8
SEEDS = range(16)
SILENCE_S = 1.0
DURING_RECOVERY = 0.2  # the share of blows that do not wait for the last one's recovery
# Room for the allocator to settle. A leak of one rank's pages or one socket per fault is far beyond it.
MEMORY_GROWTH = 1.10
DESCRIPTOR_GROWTH = 4


@dataclass
class Blow:
    kind: str
    struck_at: float
    detected_at: float
    healthy_at: float | None = None  # None where the next blow came first


def picture(server: Server, seed: int, user: str = "") -> httpx.Response:
    # `user` makes each request its own, so that bad luck twice over does not put a seed in quarantine.
    body = {"prompt": "a red fox", "seed": seed, "user": user}
    return server.http.post("/v1/images/generations", json=body, timeout=120)


def client(server: Server, name: int, expected: dict[int, str], done: threading.Event) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
        seed = SEEDS[(name + turn) % len(SEEDS)]
        try:
            reply = picture(server, seed, f"{name}-{turn}")
        except httpx.TransportError as error:
            outcomes[f"hung or cut off ({type(error).__name__})"] += 1
            continue
        if reply.status_code == 200:
            outcomes["right" if reply.json()["data"][0]["b64_json"] == expected[seed] else "wrong"] += 1
        else:
            outcomes[reply.json()["error"]["code"]] += 1
            done.wait(0.05)
    return outcomes


def strike(server: Server, dice: random.Random, struck: list[psutil.Process]) -> Blow:
    """Hit a rank of the present generation, serving or still starting, and wait until it is named."""
    rank, kind = dice.randrange(4), dice.choice(["kill", "freeze"])

    def living_generation() -> dict | None:
        status = server.status()
        is_over = status["last_fault"] and status["last_fault"]["generation"] == status["generation"]
        return None if is_over or not status["ranks"][rank]["pid"] else status

    status = server.wait_for(living_generation, "a generation to hit")
    struck += [psutil.Process(each["pid"]) for each in status["ranks"] if each["pid"]]
    began = time.perf_counter()
    psutil.Process(status["ranks"][rank]["pid"]).send_signal(
        signal.SIGKILL if kind == "kill" else signal.SIGSTOP
    )

    def its_fault() -> dict | None:
        fault = server.status()["last_fault"]
        return fault if fault and fault["generation"] == status["generation"] else None

    fault = server.wait_for(its_fault, "the fault to be found")
    if fault["ranks"] != [rank]:
        raise SystemExit(f"a {kind} of rank {rank} was reported as: {fault['reason']}")
    return Blow(kind, began, time.perf_counter())


def footprint(server: Server) -> tuple[int, float, int]:
    """Processes, resident MB of those that outlive a generation, and their descriptors."""
    conductor = psutil.Process(server.process.pid)
    lasting = [conductor, *conductor.children()]
    descriptors = sum(each.num_fds() for each in lasting) - len(conductor.net_connections("tcp"))
    return 1 + len(server.descendants()), sum(each.memory_info().rss for each in lasting) / 1e6, descriptors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    dice, done = random.Random(arguments.seed), threading.Event()
    settings = [f"max_restarts={arguments.faults}", f"heartbeat_timeout_s={SILENCE_S}", *arguments.set]
    flags = ["--device", arguments.device, *(f"--set={setting}" for setting in settings)]
    blows: list[Blow] = []
    struck: list[psutil.Process] = []
    with tempfile.TemporaryDirectory() as folder, Server("cosmos3_tiny_tp2_sp2", folder, *flags) as server:
        with ThreadPoolExecutor(CLIENTS) as pool, contextlib.ExitStack() as ending:
            ending.callback(done.set)
            calm = pool.map(lambda seed: picture(server, seed).json()["data"][0]["b64_json"], SEEDS)
            expected = dict(zip(SEEDS, calm, strict=True))
            before = footprint(server)
            clients = [pool.submit(client, server, name, expected, done) for name in range(CLIENTS)]
            for _ in range(arguments.faults):
                blows.append(blow := strike(server, dice, struck))
                if dice.random() > DURING_RECOVERY:
                    server.wait_healthy(len(blows))
                    blow.healthy_at = time.perf_counter()
                time.sleep(dice.uniform(0, 2 if blow.healthy_at else 0.3))
            server.wait_healthy(arguments.faults)
        outcomes = sum((each.result() for each in clients), Counter())
        after = footprint(server)
        leaked = [each.pid for each in struck if not is_gone(each)]
        unfinished = sum(server.status()["requests"].values())

    print(f"requests: {dict(outcomes)}")
    for kind in ("kill", "freeze"):
        own = [blow for blow in blows if blow.kind == kind]
        detect = [blow.detected_at - blow.struck_at for blow in own]
        recover = [blow.healthy_at - blow.detected_at for blow in own if blow.healthy_at]
        for what, seconds in (("to detect", detect), ("then to recover", recover)):
            if seconds:
                middle = statistics.median(seconds)
                print(
                    f"{kind} {what}: median {middle:.2f} s, longest {max(seconds):.2f} s, of {len(seconds)}"
                )
    for label, (processes, megabytes, descriptors) in (("before", before), ("after", after)):
        print(f"{label}: {processes} processes, {megabytes:.0f} MB and {descriptors} descriptors that last")
    wrongs = {
        "answers that are neither right nor hit twice": set(outcomes) - {"right", "hit_twice", "not_ready"},
        "no right answer": not outcomes["right"],
        "unfinished requests": unfinished,
        "leaked processes": leaked or after[0] != before[0],
        "memory grew": after[1] > MEMORY_GROWTH * before[1],
        "descriptors grew": after[2] > before[2] + DESCRIPTOR_GROWTH,
    }
    if failed := {name: found for name, found in wrongs.items() if found}:
        raise SystemExit(f"failed: {failed}")
    print("passed")


if __name__ == "__main__":
    main()
