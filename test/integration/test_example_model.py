"""The models of docs/add-a-model.md, served from outside the package."""

import json

import pytest
import torch

from examples.tp_plan.flow import Completer
from mstar.config import ConfigError, DeploymentConfig, load_config
from test.support.llama import save_checkpoint, save_tokenizer
from test.support.server import ROOT, Server

EXAMPLE = ROOT / "examples" / "embedder"


def unsharded(line):
    seeded = torch.Generator().manual_seed(0)
    table, up, down = (torch.randn(shape, generator=seeded) for shape in [(256, 16), (63, 16), (4, 63)])
    return ((table[list(line.encode())] @ up.T).relu() @ down.T).mean(0).tolist()


def test_the_example_serves_on_2x2(tmp_path):
    lines = ["an odd length", "x"]
    with Server(EXAMPLE / "tp2_sp2.yaml", tmp_path) as server:
        assert [(each["tp_size"], each["sp_size"]) for each in server.status()["instances"]] == [(2, 2)]
        assert server.http.post("/v1/completions", json={"prompt": ""}).status_code == 400
        choice = server.http.post("/v1/completions", json={"prompt": "\n".join(lines)}).json()["choices"][0]
    vectors = [json.loads(line) for line in choice["text"].splitlines()]
    assert vectors == [pytest.approx(unsharded(line), abs=1e-3) for line in lines]


@pytest.mark.parametrize("name", ["flow.py", "node.py", "tp2_sp2.yaml"])
def test_the_docs_show_the_example_as_it_is(name):
    assert (EXAMPLE / name).read_text() in (ROOT / "docs" / "add-a-model.md").read_text()


def tp_plan_on(folder, **entry):
    model = load_config(ROOT / "examples/tp_plan/tp3.yaml").model
    groups = [{"node_names": ["LLM"], **entry}]
    return {"model": model, "checkpoint": str(folder), "device": "cpu", "node_groups": groups}


def test_a_stock_model_gives_its_own_tokens_on_either_replica(tmp_path):
    folder = tmp_path / "checkpoint"
    model, tokenizer = save_checkpoint(folder, "llama", tie_word_embeddings=False), save_tokenizer(folder)
    request = {"prompt": "Once upon a time", "max_tokens": 24}
    prompt = tokenizer(request["prompt"], return_tensors="pt").input_ids
    reply = model.generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :]
    expected = tokenizer.decode(reply, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
    assert len(set(expected)) > 5

    with Server(tp_plan_on(folder, ranks=[1, 0, 3, 2], tp_size=2), tmp_path) as server:
        assert server.http.post("/v1/completions", json={**request, "max_tokens": 999}).status_code == 400
        for generation, lost in enumerate([0, 2]):  # the other replica serves
            server.wait_healthy(generation)
            server.rank(lost).kill()
            assert server.http.post("/v1/completions", json=request).json()["choices"][0]["text"] == expected

    for entry, cause in ({"tp_size": 3}, "does not divide the 2 key-value"), ({"sp_size": 3}, "no use of sp"):
        with pytest.raises(ConfigError, match=cause):
            Completer(DeploymentConfig(**tp_plan_on(folder, ranks=[0, 1, 2], **entry))).open(folder)


def test_a_stock_model_that_overflows_gives_no_text(tmp_path):
    model = save_checkpoint(folder := tmp_path / "checkpoint", "llama")
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(folder)
    save_tokenizer(folder)
    with Server(tp_plan_on(folder, ranks=[0, 1], tp_size=2), tmp_path) as server:
        reply = server.http.post("/v1/completions", json={"prompt": "Once"})
    assert reply.status_code == 500 and "not finite" in reply.text
