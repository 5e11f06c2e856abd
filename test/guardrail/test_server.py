"""NVIDIA's guardrail in a real server, whose checkpoint comes from the hub."""

import base64
import os
import signal

import numpy as np
import pytest

from test.support.cosmos3 import data_uri, deployment, edited_checkpoint, encoded, frames_of, photo
from test.support.guardrail import BREAKS_THE_WORD_LIST
from test.support.hub import REPO
from test.support.server import Server

SMALL = {"size": "64x48", "num_inference_steps": 1, "seed": 0}


@pytest.fixture
def config(hub, tmp_path):
    """The decoder is on two ranks, of which only the first has the guardrail."""
    guarded = {"model_index.json": {"enable_safety_checker": True}}
    hub.folders[REPO] = edited_checkpoint(tmp_path / "checkpoint", guarded)
    nodes = {"node_names": ["dit", "vae_encoder", "vae_decoder"], "ranks": [0, 1], "tp_size": 2}
    return deployment(REPO, node_groups=[nodes])


def test_it_blurs_blocks_fails_alone_and_recovers_without_the_hub(hub, config, tmp_path):
    def image(prompt):
        return server.http.post("/v1/images/generations", json=SMALL | {"prompt": prompt})

    def refusal(prompt):
        reply = image(prompt)
        return reply.status_code, reply.json()["error"]["code"]

    with Server(config, tmp_path, env=hub.env) as server:
        hub.asked.clear()
        pids, generation = server.pids(), server.health()["generation"]
        picture = image("a fox").json()["data"][0]["b64_json"]
        (frame,) = frames_of(base64.b64decode(picture))
        assert (frame[:, 1:] == frame[:, :-1]).all(axis=-1).mean() > 0.5, "noise has no equal neighbours"
        assert len(np.unique(frame)) > 20
        assert refusal("a goblin") == refusal("a menace") == (400, "content_policy_violation")
        assert refusal(BREAKS_THE_WORD_LIST) == (400, "content_policy_violation")
        assert refusal("a riddle") == (500, "guardrail_error")
        assert "AttributeError" in server.log
        fields = SMALL | {"prompt": "", "num_frames": 5, "image": data_uri(encoded(photo()))}
        assert (reply := server.http.post("/v1/videos/generations", json=fields)).is_success, reply.text
        assert server.pids() == pids

        os.kill(pids[0], signal.SIGKILL)
        server.wait_healthy(generation + 1)
        assert image("a fox").json()["data"][0]["b64_json"] == picture
        assert not hub.asked
