"""The model of docs/add-a-model.md, served from outside the package."""

import json

import pytest
import torch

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
