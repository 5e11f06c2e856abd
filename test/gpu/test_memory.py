"""The memory plan against what the ranks really take. The transformer and the VAE have a rank each."""

import json

import numpy as np
import pytest
import torch

from test.support import cosmos3
from test.support.peaks import APART, counted, generate, peaks
from test.support.server import Server, config_path, run_mstar

# From the smallest up, since a rank only knows its highest peak.
CLIPS = {
    "cuda": [("320x192", 9), ("832x480", 33), ("1280x720", 45)],
    "cpu": [("128x128", 5), ("320x192", 9), ("640x384", 5)],
}
LIMIT = "12GB"  # a rank's half of a small GPU. The largest clip then takes strips
IN_PIECES = {"cuda": ("832x480", 9), "cpu": ("128x512", 5)}


@pytest.fixture(scope="module")
def deployment(nano_shaped, device):
    dtype = "float32" if device == "cpu" else "bfloat16"
    return cosmos3.deployment(nano_shaped, dtype=dtype, device=device, node_groups=APART)


@pytest.fixture(scope="module")
def plan(deployment, tmp_path_factory):
    file = config_path(deployment, tmp_path_factory.mktemp("plan"))

    def ranks(size, frames, *flags):
        done = run_mstar("plan", file, "--json", "--size", size, "--frames", frames, *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["ranks"]

    return ranks


def test_decoding_in_pieces_stays_within_the_limit(
    deployment, plan, device, flags, tmp_path, record_property
):
    clip = IN_PIECES[device]
    whole = plan(*clip)[1]
    limit = whole["peak_bytes"] - whole["memory"]["decoding"] // 3
    cut = plan(*clip, "--device-memory", limit)[1]
    record_property("pieces", pieces := cut["pieces"]["vae_decoder"])
    with (
        Server(deployment, tmp_path, *flags, f"--set=device_memory={limit}", healthy=False) as limited,
        Server(deployment, tmp_path, *flags) as free,
    ):
        limited.wait_healthy()
        in_pieces, at_once = (generate(server, *clip) for server in (limited, free))
        less, more = (peaks(server)[1] for server in (limited, free))
        refusal = limited.http.post(
            "/v1/videos", json={"prompt": "a kite", "size": "3840x2160", "num_frames": 5}
        )
    apart = np.abs(in_pieces.astype(np.int16) - at_once)
    record_property(
        "peak at once, in pieces, and planned (GB)", [x / 1e9 for x in (more, less, counted(cut, device))]
    )
    record_property("grey levels apart: most, and mean", [int(apart.max()), float(apart.mean())])
    assert pieces > 1 and less < more
    assert device == "cpu" or less < 1.2 * counted(cut, device)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "insufficient_memory")
    # In bfloat16, a kernel that sums in another order moves pixels. A seam would stand out as a row.
    rows = apart.mean((0, 2, 3))
    record_property("grey levels apart: mean of the worst row", float(rows.max()))
    assert at_once.std() > 20
    assert apart.max() <= 1 if device == "cpu" else rows.max() < max(0.5, 2 * rows.mean())


def test_the_plan_is_near_the_peaks(
    deployment, plan, device, flags, wait_until_alone, tmp_path, record_property
):
    ratios = []
    with Server(deployment, tmp_path, *flags, f"--set=device_memory={LIMIT}") as server:
        for size, frames in CLIPS[device]:
            generate(server, size, frames)
            planned = plan(size, frames, "--device-memory", LIMIT)
            for node, rank, peak in zip(("dit", "vae"), planned, peaks(server), strict=True):
                figures = [each / 1e9 for each in (rank["weight_bytes"], counted(rank, device), peak)]
                record_property(f"{size}x{frames}, {node}: weights, planned, measured (GB)", figures)
                ratios.append(counted(rank, device) / peak)
        wait_until_alone()
        free_before = free_bytes(device)
    if device != "cpu":  # what the driver gets back includes all that the margin is for
        taken, allowed = free_bytes(device) - free_before, sum(rank["peak_bytes"] for rank in planned)
        record_property(
            "both ranks with margins: planned, and taken of the GPU (GB)", [allowed / 1e9, taken / 1e9]
        )
        assert 0.5 * allowed < taken < 1.2 * allowed
    assert ratios == pytest.approx([1] * len(ratios), abs=0.2)


def free_bytes(device):
    return 0 if device == "cpu" else torch.cuda.mem_get_info()[0]
