"""Cosmos3 on 2x2 against diffusers, with every rank on one device."""

import base64
import os
import signal

import numpy as np

from test.support import cosmos3
from test.support.server import Server

CLIP = {"prompt": "A robot arm pours water into a glass.", "seed": 1, **cosmos3.ODD_CLIP}
TOLERANCE = 1.5  # times the distance of diffusers in bfloat16 from diffusers in float32


def video(server, **fields):
    reply = server.http.post("/v1/videos/generations", json=CLIP | {"output_format": "npy"} | fields)
    assert reply.status_code == 200, reply.text
    return cosmos3.frames_of(base64.b64decode(reply.json()["data"][0]["b64_json"]))


def test_cosmos3_in_float32_equals_diffusers_on_the_cpu_also_after_a_restart(flags, tmp_path):
    folder, picture = cosmos3.checkpoint(), cosmos3.photo()
    with Server(cosmos3.deployment(folder, 2, 2, dtype="float32"), tmp_path, *flags) as server:
        from_text = video(server)
        os.kill(server.pids()[3], signal.SIGKILL)
        server.wait_healthy(1)
        from_picture = video(server, image=cosmos3.data_uri(cosmos3.encoded(picture)))
    cosmos3.assert_same_pixels(from_text, cosmos3.reference(folder, **CLIP))
    cosmos3.assert_same_pixels(from_picture, cosmos3.reference(folder, **CLIP, image=picture))


def test_cosmos3_in_bfloat16_strays_from_float32_no_more_than_diffusers_does(
    flags, tmp_path, record_property
):
    folder = cosmos3.checkpoint()
    with Server(cosmos3.deployment(folder, 2, 2, dtype="bfloat16"), tmp_path, *flags) as server:
        frames = video(server)
    exact = cosmos3.reference(folder, **CLIP).astype(int)
    ours = np.abs(frames - exact).mean()
    theirs = np.abs(cosmos3.reference(folder, **CLIP, dtype="bfloat16") - exact).mean()
    record_property("mean error (grey levels)", ours)
    record_property("diffusers' own", theirs)
    assert ours < TOLERANCE * theirs
