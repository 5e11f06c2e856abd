"""Groups, parity and recovery with every rank on one device."""

import base64
import json
import os
import signal

import numpy as np
import pytest

from test.support import cosmos3, llama
from test.support.server import Server, run_mstar

CLIP = {"prompt": "A robot arm pours water into a glass.", "seed": 1, **cosmos3.ODD_CLIP}


def video(server, **fields):
    reply = server.http.post("/v1/videos/generations", json=CLIP | {"output_format": "npy"} | fields)
    assert reply.status_code == 200, reply.text
    return cosmos3.frames_of(base64.b64decode(reply.json()["data"][0]["b64_json"]))


@pytest.mark.parametrize("strategy", ["two_pass", "mixed"])
def test_2x2_starts_and_sums_rightly(flags, device, strategy):
    result = run_mstar("check", "cosmos3_tiny_tp2_sp2", "--json", "--group-strategy", strategy, *flags)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    print(report)
    assert (report["device"], report["strategy"]) == (device, strategy)
    assert [(group["ok"], group["transport"]) for group in report["groups"]] == [(True, "torch")] * 4


@pytest.mark.parametrize(("tp", "sp"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cosmos3(flags, tmp_path, tp, sp, dtype):
    folder = cosmos3.checkpoint()
    with Server(cosmos3.deployment(folder, tp, sp, dtype=dtype), tmp_path, *flags) as server:
        picture = cosmos3.photo()
        for ours, theirs in [
            ({}, {}),
            ({"image": cosmos3.data_uri(cosmos3.encoded(picture))}, {"image": picture}),
        ]:
            frames = video(server, **ours)
            error = np.abs(frames.astype(int) - cosmos3.reference(folder, **CLIP, **theirs))
            print(dtype, tp, sp, "max", error.max(), "mean", error.mean())
        os.kill(server.pids()[-1], signal.SIGKILL)
        server.wait_healthy(1)
        print("again", np.abs(video(server, **ours).astype(int) - frames).max())
        print(server.log)
        print(server.status()["ranks"][0])


def test_llama(flags, tmp_path):
    model = llama.save_checkpoint(tmp_path / "model", "qwen3", head_dim=16)
    tokenizer = llama.save_tokenizer(tmp_path / "model")
    config = {
        "model": "llama",
        "checkpoint": str(tmp_path / "model"),
        "dtype": "float32",
        "node_groups": [{"node_names": ["LLM"], "ranks": [0, 1, 2, 3], "tp_size": 2, "sp_size": 2}],
    }
    with Server(config, tmp_path, *flags) as server:
        body = {"prompt": "a prompt", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
        tokens = llama.generate(model, tokenizer.encode("a prompt"), 20, eos_token_id=None)
        assert server.http.post("/v1/completions", json=body).json()["choices"][0][
            "text"
        ] == tokenizer.decode(tokens, skip_special_tokens=True)
        assert (
            server.http.post("/v1/completions", json=body | {"temperature": 1, "top_p": 0.8}).status_code
            == 200
        )
