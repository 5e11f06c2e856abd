"""Measuring what a Cosmos3 request takes of each rank's memory."""

import base64
import time

from test.support import cosmos3
from test.support.server import wait_until

APART = [{"node_names": ["dit"], "ranks": [0]}, {"node_names": ["vae_encoder", "vae_decoder"], "ranks": [1]}]
HEARTBEAT_S = 1


def counted(rank, device):
    """The part of a rank's plan that its peak covers: on CPU the process, and on a GPU the tensors."""
    return rank["peak_bytes"] - (0 if device == "cpu" else rank["memory"]["margin"])


def generate(server, size, frames):
    body = {"prompt": "a kite", "seed": 1, "size": size, "num_frames": frames, "num_inference_steps": 3}
    reply = server.http.post("/v1/videos/generations", json=body | {"output_format": "npy"})
    assert reply.status_code == 200, f"{reply.text}\n{server.log}"
    return cosmos3.frames_of(base64.b64decode(reply.json()["data"][0]["b64_json"]))


def peaks(server):
    """They come with the heartbeats, so they are final once they have outlasted one."""
    since = {}

    def settled():
        seen, now = tuple(rank["peak_memory_bytes"] for rank in server.status()["ranks"]), time.monotonic()
        return now - since.setdefault(seen, now) > 1.5 * HEARTBEAT_S and seen

    return wait_until(settled, "the ranks' peaks to settle")
