"""The bundled models recover onto their device from kept weights, with their whole checkpoint gone."""

import base64
import os
import shutil
import signal

from test.support import cosmos3, llama
from test.support.server import Server


def lose_a_rank_and(folder, server):
    shutil.rmtree(folder)
    os.kill(server.pids()[-1], signal.SIGKILL)
    server.wait_healthy(1)


def test_cosmos3(flags, tmp_path):
    folder = cosmos3.edited_checkpoint(tmp_path / "model", {}, "other")
    config = cosmos3.deployment(folder, 2, 2, keep_weights=True)
    config["node_groups"][0]["node_names"].append(config["node_groups"][1]["node_names"].pop())
    picture = cosmos3.data_uri(cosmos3.encoded(cosmos3.photo()))
    clip = {"prompt": "a fox", "seed": 1, "image": picture, "output_format": "npy", **cosmos3.ODD_CLIP}

    def video():
        reply = server.http.post("/v1/videos/generations", json=clip)
        assert reply.status_code == 200, reply.text
        return cosmos3.frames_of(base64.b64decode(reply.json()["data"][0]["b64_json"]))

    with Server(config, tmp_path, *flags) as server:
        first = video()
        lose_a_rank_and(folder, server)
        cosmos3.assert_same_pixels(video(), first)


def test_qwen3(flags, tmp_path):
    folder = tmp_path / "model"
    model = llama.save_checkpoint(folder, "qwen3", "50KB", head_dim=16)
    tokenizer = llama.save_tokenizer(folder)
    tokens = llama.generate(model, tokenizer.encode("a prompt"), 20, eos_token_id=None)
    entry = {"node_names": ["LLM"], "ranks": [0, 1, 2, 3], "tp_size": 2, "sp_size": 2}
    config = {"model": "llama", "checkpoint": str(folder), "dtype": "float32", "node_groups": [entry]}
    with Server(config | {"keep_weights": True}, tmp_path, *flags) as server:
        lose_a_rank_and(folder, server)
        body = {"prompt": "a prompt", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
        text = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert text == tokenizer.decode(tokens, skip_special_tokens=True)
