"""What a row of `mstar batch` costs in a long file against a short one, on a model with no weights."""

import re
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.report import Row, main
from test.support import job_model
from test.support.server import MSTAR, Server, environment

SHORT, LONG, ROUNDS = 100, 10_000, 3
CAPTION = "a robot arm puts a block into the box. " * 50  # as long as those that Cosmos3 was trained on


def run(device: str) -> list[Row]:
    """The short batches run both before and after the long one, since the machine's speed drifts."""
    figures, around = defaultdict(list), [1, SHORT] * ROUNDS
    with tempfile.TemporaryDirectory() as scratch, Server(job_model.deployment(scratch), scratch) as server:
        for count in *around, LONG, *around:
            figures[count].append(_batch(server, Path(tempfile.mkdtemp(dir=scratch)), count))
    (one_s, _), (short_s, short_mb), (long_s, long_mb) = (np.median(figures[n], 0) for n in (1, SHORT, LONG))
    each_ms = 1000 * (short_s - one_s) / (SHORT - 1), 1000 * (long_s - one_s) / (LONG - 1)
    against = f"{LONG:,} rows against {SHORT}"
    return [
        Row(f"a row's time, less the command's start, {against}", *each_ms, "ms", 1 / 1.1),
        Row(f"the command's peak memory, {against}", short_mb, long_mb, "MB"),
    ]


def _batch(server: Server, folder: Path, count: int) -> tuple[float, float]:
    with (rows := folder / "rows.csv").open("w") as file:
        file.writelines(["prompt\n", *(f"{n}: {CAPTION}\n" for n in range(count))])
    command, began = [*MSTAR, "batch", rows, "-o", folder, "--url", server.url], time.perf_counter()
    quiet, peak_kb = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}, 0
    with subprocess.Popen(command, env=environment(), **quiet) as process:
        while process.poll() is None:  # its ru_maxrss would start at the peak of this process
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak_kb = int(found[1])
            time.sleep(0.01)
    seconds = time.perf_counter() - began
    if process.returncode or len(list(folder.glob("*.mp4"))) != count:
        raise AssertionError(f"the batch of {count} rows exited with {process.returncode}, or lacks files")
    return seconds, peak_kb / 1000


if __name__ == "__main__":
    main(run, __doc__)
