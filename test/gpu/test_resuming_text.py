"""A stream of text goes on after a fault, with every rank on one device."""

import json
import os
import signal

from test.support import llama
from test.support.server import Server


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
