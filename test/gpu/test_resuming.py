"""Kept weights and snapshots, with every rank on one device."""

import json
import os
import shutil
import signal

import numpy as np

from test.support import cosmos3, llama
from test.support.server import Server
from test.support.videos import STEPS, Video


def test_a_video_outlives_a_rank_its_weight_files_and_its_mesh(flags, tmp_path):
    folder = shutil.copytree(cosmos3.checkpoint(), tmp_path / "checkpoint")
    file = tmp_path / "deployment.json"
    file.write_text(json.dumps(cosmos3.deployment(folder, 2, 2, dtype="float32")))
    with Server(file, tmp_path, "--watch-config", *flags) as server:
        undisturbed = Video(server).frames()
        for weights in folder.rglob("*.safetensors"):
            weights.unlink()

        (video := Video(server)).wait_for(20)
        os.kill(server.pids()[3], signal.SIGKILL)
        assert np.array_equal(video.frames(), undisturbed)
        assert (video.job["restarts"], video.steps <= STEPS + 1) == (1, True)

        file.write_text(json.dumps(cosmos3.deployment(folder, 2, 1, dtype="float32")))
        videos = []
        while server.health()["world_size"] != 2:  # so that one is running when the mesh changes
            videos.append(Video(server))
            cosmos3.assert_same_pixels(videos[-1].frames(), undisturbed)
        assert {each.steps for each in videos} == {STEPS}


def test_a_sampled_stream_outlives_a_rank(flags, tmp_path):
    llama.save_checkpoint(folder := tmp_path / "model", "qwen3", head_dim=16)
    llama.save_tokenizer(folder)
    groups = [{"node_names": ["LLM"], "ranks": [0, 1], "tp_size": 2}]
    config = {"model": "llama", "checkpoint": str(folder), "dtype": "float32", "node_groups": groups}
    body = {"prompt": "a prompt", "max_tokens": 200, "seed": 1, "ignore_eos": True}
    with Server(config, tmp_path, *flags) as server:
        undisturbed = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        pid, pieces = server.pids()[1], []
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    pieces.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
                    if len(pieces) == 5:
                        os.kill(pid, signal.SIGKILL)
        assert ("".join(pieces), server.health()["generation"]) == (undisturbed, 1)
