"""The node LLM on real ranks, driven as a flow would drive it."""

from pathlib import Path

import torch

from mstar.config import DeploymentConfig
from mstar.distributed.communication import GlobalParallelConfig
from mstar.models import Call, RequestState
from mstar.models.llama.node import LLM
from test.support.contexts import context_of
from test.support.transports import expect_transport


class Driver:
    def __init__(self, view, folder, dtype=torch.float32):
        self.view = view
        self.tp, self.sp = view.node_to_tp_group["LLM"], view.node_to_sp_group["LLM"]
        self.node = LLM(context_of(view.config, folder, torch.device("cpu"), dtype, self.tp, self.sp))

    def first_ranks(self, tokens):
        tokens = torch.tensor([-1 if token is None else token for token in tokens])
        return self.sp.broadcast(self.tp.broadcast(tokens)).tolist()

    def prefill(self, prompt, count, part=512):
        state = RequestState(0, Path())
        for at in range(0, len(prompt), part):
            sampling = {} if at + part >= len(prompt) else None
            token = self.node.prefill(state, prompt[at : at + part], len(prompt) + count, sampling)
        return state, self.first_ranks([token])

    def generate(self, prompts, counts, part=512):
        """One request joins at each step, and each leaves when it has its count."""
        waiting, running = list(zip(prompts, counts, strict=True)), []
        while True:
            if waiting:
                prompt, count = waiting.pop(0)
                running.append((*self.prefill(prompt, count, part), count))
            batch = [(state, tokens) for state, tokens, count in running if len(tokens) < count]
            if not batch and not waiting:
                return [tokens for _, tokens, _ in running]
            if batch:
                calls = [Call(state, {"token": tokens[-1], "sampling": {}}) for state, tokens in batch]
                for (_, tokens), token in zip(batch, self.first_ranks(self.node.decode(calls)), strict=True):
                    tokens.append(token)


def mesh_view(rank, ranks, tp_size, sp_size, shared_memory=False):
    entry = {"node_names": ["LLM"], "ranks": ranks, "tp_size": tp_size, "sp_size": sp_size}
    config = DeploymentConfig(model="llama", device="cpu", shared_memory=shared_memory, node_groups=[entry])
    return GlobalParallelConfig(config).per_worker_config[f"worker-{rank}"]


def run_case(view, folder, prompts, counts, alone):
    driver = Driver(view, folder)
    transformer = driver.node.transformer
    cache = transformer.new_cache(len(prompts[0]))
    transformer.prefill(cache, prompts[0][:-1])
    return {
        "logits": transformer.logits(transformer.decode([cache], prompts[0][-1:]))[0].numpy(),
        "alone": [driver.generate([prompts[at]], [counts[at]])[0] for at in range(alone)],
        "batch": driver.generate(prompts, counts, part=17),
        "cached_heads": cache.data.size(2),
        "vocabulary_rows": len(transformer.head.weight),
    }


@torch.inference_mode()
def run_cases(rank, mesh, store, cases):
    """`cases` gives each name's folder, prompts and counts, and how many of the prompts also run alone."""
    view = mesh_view(rank, *mesh)
    view.init_dist(f"file://{store}", "cpu")
    with expect_transport(view, shared_memory=view.config.shared_memory):
        results = {name: run_case(view, *case) for name, case in cases.items()}
    view.barrier_all()
    return results
