"""The slowest probe and the HTTP process's memory under heavy clients, with memory and descriptors capped."""

import contextlib
import json
import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Context, Decimal
from functools import partial

import numpy as np
import psutil
from PIL import Image

from benchmarks.report import Row, main
from mstar.config import Limits
from mstar.server.connection_table import capacity_for
from test.support import wire
from test.support.cosmos3 import checkpoint, data_uri, deployment, encoded
from test.support.server import Server

DESCRIPTORS = 1024
PROBE_S = 1.0
ROUTE = "/v1/videos/sync"
CLIP = {"prompt": "a fox", "size": "64x64", "num_frames": 5, "num_inference_steps": 1}


def stated_bound(limits: Limits, connections: int) -> int:
    """Of mstar/server/README.md, above the memory at rest."""
    bodies = 4.25 * limits.max_total_body_bytes + 20 * limits.max_body_bytes
    return int(bodies + connections * 2**18)


def run(device: str) -> list[Row]:
    bound, probes, peaks = stated_bound(Limits(), capacity_for(DESCRIPTORS, 1)), [], []
    config, command = deployment(checkpoint(), device=device), wire.with_descriptors(DESCRIPTORS)
    with tempfile.TemporaryDirectory() as scratch, Server(config, scratch, command=command) as server:
        process = psutil.Process(server.process.pid)
        at_rest = process.memory_info()
        process.rlimit(psutil.RLIMIT_DATA, (at_rest.data + bound,) * 2)
        for what, load in loads(server):
            with watching(server, process) as (delays, sizes):
                outcome = load()
            print(f"{what}: {outcome}", file=sys.stderr)
            probes.append(Row(f"the slowest probe, {what}", 1000 * PROBE_S, 1000 * max(delays), "ms", 1))
            peaks.append(Row(f"peak memory, {what}", (at_rest.rss + bound) / 1e6, max(sizes) / 1e6, "MB", 1))
        assert "Traceback" not in server.log, server.log
    return probes + peaks


def loads(server: Server) -> Iterator[tuple[str, Callable[[], object]]]:
    def as_json(count: int, value: str, allowed: Collection[int]) -> Callable[[], object]:
        body = f'{{"prompt": "a fox", "fps": {value}}}'.encode()
        return partial(at_once, server, count, body, "application/json", allowed)

    def as_form(count: int, file: bytes, allowed: Collection[int]) -> Callable[[], object]:
        body = wire.form(*CLIP.items(), ("input_reference", file))
        return partial(at_once, server, count, body, wire.FORM, allowed)

    yield "1,100 silent connections and a recovery", partial(recover_in_a_crowd, server)
    yield "1,100 uploads that stall", partial(stall, server)
    yield "4 bodies of 190,000 lists, each 80 deep", as_json(4, listed("[" * 80 + "]" * 80), {400})
    yield "4 bodies of 190,000 numbers that are slow to round", as_json(4, listed(halfway()), {400})
    yield "16 strings of 30 MB", as_json(16, f'"{"é" * 15_000_000}🦊"', {400, 429})
    yield "8 bodies in chunks of one byte", partial(in_tiny_chunks, server)
    yield "40 uploads of 30 MB", as_form(40, encoded(noise(3200, 3100), compress_level=0), {200, 429})
    vast = encoded(Image.new("RGB", (8000, 8000)))
    yield "18 truncated PNGs of 64 megapixels", as_form(18, vast[:-2000], {400})
    yield "4 JPEGs of 7 million segments", as_form(4, b"\xff\xd8" + b"\xff\xe5\0\2" * 7_000_000, {400})
    photo = encoded(noise(2400, 1800), "JPEG", quality=95)
    yield "200 photos of 5 MB", as_form(200, photo, {200, 429})
    body = json.dumps(CLIP | {"image": data_uri(photo)}).encode()
    yield "200 of them as data URIs", partial(at_once, server, 200, body, "application/json", {200, 429})


def listed(item: str) -> str:
    return f"[{','.join([item] * 190_000)}]"


def halfway() -> str:
    """Between two floats, which a decoder can tell only from all its digits."""
    exact = Context(prec=400)
    return f"{exact.divide(exact.add(Decimal(1e300), Decimal(math.nextafter(1e300, 0))), 2):.140e}"  # noqa: RUF032


def noise(width: int, height: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def at_once(server: Server, count: int, body: bytes, kind: str, allowed: Collection[int]) -> dict[int, int]:
    with ThreadPoolExecutor(count) as pool:
        statuses = Counter(pool.map(lambda _: wire.post(server, ROUTE, body, kind).status_code, range(count)))
    assert min(allowed) in statuses and statuses.keys() <= set(allowed), statuses
    return dict(statuses)


def recover_in_a_crowd(server: Server) -> str:
    generation, pid = server.health()["generation"], server.pids()[0]
    with wire.crowd(server, 1100):
        os.kill(pid, signal.SIGKILL)
        server.wait_healthy(generation + 1)
    return "recovered"


def stall(server: Server) -> int:
    with wire.crowd(server, 1100, wire.head(ROUTE, 2**16) + b" " * 60_000):
        return wire.post(server, ROUTE, json.dumps(CLIP).encode()).status_code


def in_tiny_chunks(server: Server) -> list[int]:
    def send(_: int) -> int:
        with wire.connect(server, wire.head(ROUTE, None) + b"1\r\n \r\n" * 50_000 + b"0\r\n\r\n") as client:
            return wire.reply_to(client).status_code

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(send, range(8)))


@contextlib.contextmanager
def watching(server: Server, process: psutil.Process) -> Iterator[tuple[list[float], list[int]]]:
    """The seconds of each probe, on a new connection as a kubelet's is, and the resident memory meanwhile."""
    done, delays, sizes = threading.Event(), [], []

    def probe() -> None:
        began = time.perf_counter()
        with wire.connect(server, b"GET /health/live HTTP/1.1\r\nHost: x\r\n\r\n") as client:
            assert wire.reply_to(client).status_code == 200
        delays.append(time.perf_counter() - began)

    def repeat(work: Callable[[], None], pause_s: float) -> None:
        work()
        while not done.wait(pause_s):
            work()

    with ThreadPoolExecutor(2) as pool:
        weigh = pool.submit(repeat, lambda: sizes.append(process.memory_info().rss), 0.005)
        probing = pool.submit(repeat, probe, 0.02)
        try:
            yield delays, sizes
        finally:
            done.set()
        weigh.result()
        probing.result()


if __name__ == "__main__":
    main(run, __doc__)
