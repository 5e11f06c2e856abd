"""Groups and parity, with every rank on one device."""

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
    assert (report["device"], report["strategy"]) == (device, strategy)
    assert [(group["ok"], group["transport"]) for group in report["groups"]] == [(True, "torch")] * 4


def test_cosmos3_in_float32_equals_diffusers_on_the_cpu_also_after_a_restart(flags, tmp_path):
    folder, picture = cosmos3.checkpoint(), cosmos3.photo()
    with Server(cosmos3.deployment(folder, 2, 2, dtype="float32"), tmp_path, *flags) as server:
        from_text = video(server)
        os.kill(server.pids()[3], signal.SIGKILL)
        server.wait_healthy(1)
        from_picture = video(server, image=cosmos3.data_uri(cosmos3.encoded(picture)))
    cosmos3.assert_same_pixels(from_text, cosmos3.reference(folder, **CLIP))
    cosmos3.assert_same_pixels(from_picture, cosmos3.reference(folder, **CLIP, image=picture))


def test_cosmos3_in_bfloat16_strays_from_float32_no_more_than_diffusers_does(flags, tmp_path):
    folder = cosmos3.checkpoint()
    with Server(cosmos3.deployment(folder, 2, 2, dtype="bfloat16"), tmp_path, *flags) as server:
        frames = video(server)
    exact = cosmos3.reference(folder, **CLIP).astype(int)
    ours = np.abs(frames - exact).mean()
    theirs = np.abs(cosmos3.reference(folder, **CLIP, dtype="bfloat16") - exact).mean()
    assert ours < 1.5 * theirs


def test_qwen3_equals_transformers(flags, tmp_path):
    model = llama.save_checkpoint(tmp_path / "model", "qwen3", head_dim=16)
    tokenizer = llama.save_tokenizer(tmp_path / "model")
    tokens = llama.generate(model, tokenizer.encode("a prompt"), 20, eos_token_id=None)
    config = {
        "model": "llama",
        "checkpoint": str(tmp_path / "model"),
        "dtype": "float32",
        "node_groups": [{"node_names": ["LLM"], "ranks": [0, 1, 2, 3], "tp_size": 2, "sp_size": 2}],
    }
    with Server(config, tmp_path, *flags) as server:
        body = {"prompt": "a prompt", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
        greedy = server.http.post("/v1/completions", json=body).json()
        assert greedy["choices"][0]["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
        sampled = server.http.post("/v1/completions", json=body | {"temperature": 1, "top_p": 0.8}).json()
        assert sampled["usage"]["completion_tokens"] == 20
