"""Launch, recovery, probes and memory, on the tiny Cosmos3."""

import contextlib
import http.client
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.report import Row, main
from mstar.config import load_config
from mstar.models.registry import load_model
from test.support.probe import deployment
from test.support.ranks import free_port
from test.support.server import MSTAR, Server, config_path, environment, is_gone, wait_until

ROUNDS = 3


def run(device: str) -> list[Row]:
    checkpoint = load_model(load_config("cosmos3_tiny")).prepare()
    assert checkpoint
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for ranks, target in ((4, 1 / 0.5), (8, 1 / 0.3)):
            config = config_path(tiny(ranks, device), folder)
            theirs, ours = in_turn(lambda: torchrun(ranks, checkpoint.folder, device), lambda: launch(config))  # noqa: B023
            rows += [
                Row(f"launch to healthy, {ranks} ranks, against torchrun", theirs[0], ours[0], "s", target),
                Row(f"memory (summed PSS), {ranks} ranks, against torchrun", theirs[1], ours[1], "MB"),
            ]
        config = config_path(tiny(4, device), folder)
        imports, first = in_turn(
            lambda: command("-c", "import fastapi, uvicorn"), lambda: first_reply(config), 7
        )
        rows.append(
            Row("launch to the first health reply, against importing FastAPI", *imports, *first, "s", 1 / 2)
        )
        return rows + recovery_and_probes(folder, device) + growth(folder)


def tiny(ranks: int, device: str) -> dict[str, Any]:
    config = load_config("cosmos3_tiny_tp2_sp2").model_dump(exclude_defaults=True)
    config["node_groups"][0] |= {"ranks": list(range(ranks)), "sp_size": ranks // 2}
    return config | {"device": device, "max_restarts": 100}


def in_turn(
    baseline: Callable[[], list[float]], ours: Callable[[], list[float]], rounds: int = ROUNDS
) -> list[list[float]]:
    """The medians of each side's figures."""
    sides = zip(*[(baseline(), ours()) for _ in range(rounds)], strict=True)
    return [list(map(statistics.median, zip(*side, strict=True))) for side in sides]


@contextlib.contextmanager
def started(*arguments: str) -> Iterator[psutil.Popen]:
    env = environment({"GLOO_SOCKET_IFNAME": "lo"})
    process = psutil.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env)
    try:
        yield process
    finally:
        family = [process, *process.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.communicate(timeout=30)
        wait_until(lambda: all(map(is_gone, family)), "the processes to end")


def summed_pss(process: psutil.Process) -> float:
    return sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]) / 1e6


def torchrun(ranks: int, checkpoint: str, device: str) -> list[float]:
    script = str(Path(__file__).with_name("torchrun_baseline.py"))
    flags = f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    began = time.perf_counter()
    with started(
        sys.executable, "-m", "torch.distributed.run", *flags, script, checkpoint, device
    ) as process:
        assert b"ready\n" in iter(process.stdout.readline, b""), "the torchrun baseline failed"
        return [time.perf_counter() - began, summed_pss(process)]


def probe(port: int) -> int | None:
    """The status of /health, by a client that takes next to no time from the two sides."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        try:
            client.request("GET", "/health")
            return client.getresponse().status
        except ConnectionError:
            return None


def launch(config: str, wanted: int = 200) -> list[float]:
    port, began = free_port(), time.perf_counter()
    with started(*MSTAR, "serve", config, "--port", str(port)) as process:
        wait_until(lambda: probe(port) == wanted, f"/health to answer {wanted}", 300)
        return [time.perf_counter() - began, summed_pss(process) if wanted == 200 else 0]


def first_reply(config: str) -> list[float]:
    return launch(config, 503)[:1]


def command(*arguments: str) -> list[float]:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return [time.perf_counter() - began]


def recovery_and_probes(folder: str, device: str) -> list[Row]:
    config = config_path(tiny(4, device), folder)
    with Server(config, folder) as server:

        def recover() -> list[float]:
            generation, pid = server.health()["generation"], server.pids()[2]
            began = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            server.wait_healthy(generation + 1)
            return [time.perf_counter() - began]

        cold, warm = in_turn(lambda: launch(config), recover)
        return [
            Row("a killed rank to healthy again, against our cold start", cold[0], warm[0], "s", 1 / 0.25),
            Row(
                "/health p99 with the queue full, against a limit of 50 ms", 50, probe_p99_ms(server), "ms", 1
            ),
        ]


def probe_p99_ms(server: Server) -> float:
    """While 8 jobs run, 64 wait, and a client keeps being turned away."""
    job = {"prompt": "a fox", "size": "320x192", "num_frames": 17, "num_inference_steps": 100}
    while server.http.post("/v1/videos", json=job).status_code != 429:
        pass
    port, seconds = int(server.url.rpartition(":")[2]), []

    def keep_it_full() -> None:
        while len(seconds) < 1000:
            server.http.post("/v1/videos", json=job)
            time.sleep(0.02)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_it_full)
        for _ in range(1000):
            began = time.perf_counter()
            status = probe(port)
            seconds.append(time.perf_counter() - began if status == 200 else float("inf"))
            time.sleep(0.005)
    return 1e3 * statistics.quantiles(seconds, n=100)[-1]


def growth(folder: str) -> list[Row]:
    """Ten times the ranks as ten times the 2x2 replicas, on CPU, with a model that has no weights."""

    def replicas(ranks: int) -> str:
        entry = {"node_names": ["core"], "ranks": list(range(ranks)), "tp_size": 2, "sp_size": 2}
        return config_path(deployment(node_groups=[entry]), folder)

    few, many = in_turn(lambda: launch(replicas(4)), lambda: launch(replicas(40)))
    small, large = in_turn(
        *(lambda n=n: command(*MSTAR[1:], "plan", replicas(n), "--json") for n in (100, 1000))
    )
    return [
        Row("launch to healthy, 40 ranks, against our 4 ranks", few[0], many[0], "s"),
        Row("plan --json, 1,000 ranks, against our 100 ranks", *small, *large, "s"),
    ]


if __name__ == "__main__":
    main(run, __doc__)
