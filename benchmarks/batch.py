"""What a row of `mstar batch` costs in a long file against a short one, on a model with no weights."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.report import Row, main
from test.support import job_model
from test.support.server import MSTAR, Server, environment

SHORT, LONG = 100, 10_000


def run(device: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch, Server(job_model.deployment(scratch), scratch) as server:
        (one_s, _), (short_s, short_mb), (long_s, long_mb) = (
            _batch(server, Path(scratch), n) for n in (1, SHORT, LONG)
        )
    each_ms = [
        1000 * (seconds - one_s) / (count - 1) for seconds, count in ((short_s, SHORT), (long_s, LONG))
    ]
    return [
        Row(
            f"a row's time, less the command's start, {LONG:,} rows against {SHORT}", *each_ms, "ms", 1 / 1.1
        ),
        Row(f"the command's peak memory, {LONG:,} rows against {SHORT}", short_mb, long_mb, "MB"),
    ]


def _batch(server: Server, folder: Path, count: int) -> tuple[float, float]:
    rows = folder / f"{count}.csv"
    rows.write_text("prompt\n" + "".join(f"a robot arm puts block {n} into the box\n" for n in range(count)))
    command, began = (
        [*MSTAR, "batch", rows, "-o", folder / str(count), "--url", server.url],
        time.perf_counter(),
    )
    process = subprocess.Popen(
        command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode, seconds = os.waitstatus_to_exitcode(status), time.perf_counter() - began
    if process.returncode or len(list((folder / str(count)).glob("*.mp4"))) != count:
        raise AssertionError(f"the batch of {count} rows exited with {process.returncode}, or lacks files")
    return seconds, usage.ru_maxrss / 1000


if __name__ == "__main__":
    main(run, __doc__)
