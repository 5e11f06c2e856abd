"""The memory plan against the peaks that the ranks report, with the transformer and the VAE apart."""

import json
import tempfile
from pathlib import Path

from benchmarks.report import Row, main
from mstar.models.cosmos3.tiny import build
from test.support.cosmos3 import deployment
from test.support.peaks import APART, counted, generate, peaks
from test.support.server import Server, config_path, run_mstar

RECIPE = {"hidden": 2048, "heads": 4, "head_dim": 32, "layers": 1}
CLIPS = [("256x256", 5), ("640x384", 17), ("1280x720", 17), ("1920x1088", 17)]  # from the smallest up


def run(device: str) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        build(folder := Path(scratch) / "checkpoint", **RECIPE)
        file = config_path(deployment(folder, device=device, node_groups=APART), scratch)
        with Server(file, scratch) as server:
            for size, frames in CLIPS:
                generate(server, size, frames)
                plan = json.loads(
                    run_mstar("plan", file, "--json", "--size", size, "--frames", frames).stdout
                )
                for node, rank, peak in zip(
                    ("transformer", "VAE"), plan["ranks"], peaks(server), strict=True
                ):
                    what = f"the {node}'s plan for {size} and {frames} frames, against its peak"
                    rows.append(Row(what, peak / 1e6, counted(rank, device) / 1e6, "MB"))
    return rows


if __name__ == "__main__":
    main(run, __doc__)
