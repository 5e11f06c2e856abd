"""The canary request is accepted, cheap and served, whatever the deployment."""

import asyncio
import json

import pytest

from mstar.config import DeploymentConfig
from mstar.models.llama.model import Llama
from test.support import llama
from test.support.sessions import KeepsSnapshots

DEFAULTS = {
    "messages": [{"role": "user", "content": "hi"}],
    "max_completion_tokens": 10**6,
    "stop": ["a"],
    "temperature": 2,
    "ignore_eos": False,
}
DEPLOYMENTS = {
    "plain": {},
    "odd defaults": {"request_defaults": DEFAULTS},
    "a default prompt": {"request_defaults": {"prompt_token_ids": [10**6] * 600, "raw": True}},
    "tight limits": {
        "max_seq_len": 1,
        "limits": {"max_prompt_chars": 1},
        "model_kwargs": {"kv_cache_tokens": 3, "prefill_tokens": 1},
    },
}


class ConstantSession(KeepsSnapshots):
    """Its node always samples `token`."""

    def __init__(self, token):
        self.token, self.steps, self.outputs = token, [], []

    async def call(self, node, method, /, **args):
        self.steps.append(method)
        return self.token

    def replica(self, node):
        return 0

    def emit(self, output):
        self.outputs.append(output)


def open_model(folder, template=llama.TEMPLATE, **fields):
    llama.save_tokenizer(folder, template)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **llama.SHAPE}))
    groups = [{"node_names": ["LLM"], "ranks": [0]}]
    model = Llama(DeploymentConfig(model="llama", node_groups=groups, **fields))
    model.open(folder)
    return model


def steps_of_canary(model, token):
    job, session = model.accept(model.canary()), ConstantSession(token)
    assert model.cost(job) <= 3
    asyncio.run(model.run(session, job))
    assert session.outputs[-1].metadata["finish_reason"] == "length"
    return session.steps


@pytest.mark.parametrize("template", [llama.TEMPLATE, None], ids=["chat", "no template"])
@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_it_runs_one_prefill_and_one_decode_whatever_is_sampled(tmp_path, name, template):
    model = open_model(tmp_path, template, **DEPLOYMENTS[name])
    assert model.tokenizer.has_template == bool(template)
    for token in (llama.END, model.tokenizer.encode("a")[-1]):
        assert steps_of_canary(model, token) == ["prefill", "decode"]


def test_it_fits_the_smallest_kv_budget_that_serves_anything(tmp_path):
    assert steps_of_canary(open_model(tmp_path, model_kwargs={"kv_cache_tokens": 2}), 5) == ["prefill"]
