"""Run Cosmos3's real flow and nodes on real process groups, without the seconds that a server takes."""

import asyncio
import pkgutil
import tempfile
from concurrent.futures import Future
from pathlib import Path

import torch
import torch.distributed as dist

from mstar.config import DeploymentConfig
from mstar.distributed import GlobalParallelConfig
from mstar.models import Request, RequestState
from mstar.models.registry import load_model
from test.support.contexts import context_of
from test.support.cosmos3 import frames_of
from test.support.ranks import preload, run_ranks
from test.support.sessions import KeepsSnapshots
from test.support.transports import expect_transport

# Importing diffusers takes seconds, which each rank would otherwise spend again.
preload("mstar.models.cosmos3.dit", "mstar.models.cosmos3.codecs", "mstar.models.wan.codecs")


def open_model(fields):
    config = DeploymentConfig.model_validate(fields)
    model = load_model(config)
    model.open(Path(model.prepare().folder))
    return model


def load_nodes(config, view, device="cpu"):
    dtype = torch.float32 if config.dtype == "auto" else getattr(torch, config.dtype)
    return {
        name: pkgutil.resolve_name(path)(
            context_of(
                config,
                Path(config.checkpoint),
                torch.device(device),
                dtype,
                view.node_to_tp_group[name],
                view.node_to_sp_group[name],
                cfg=view.node_to_cfg_group[name],
            )
        )
        for name, path in load_model(config).nodes.items()
        if name in view.node_to_tp_group
    }


class LocalSession(KeepsSnapshots):
    """A `Session` on rank 0, which must be the first rank of every node."""

    def __init__(self, nodes, folder, announce=lambda call: None):
        self.nodes, self.folder, self.announce = nodes, Path(folder), announce
        self.states = {name: RequestState(0, self.folder) for name in nodes}
        self.outputs, self.progress, self.calls = [], [], []

    def step(self, node, method, args):
        if node in self.nodes:
            with torch.inference_mode():
                return getattr(self.nodes[node], method)(self.states[node], **args)
        return None

    async def call(self, node, method, /, **args):
        self.calls.append((node, method))
        self.announce((node, method, args))
        result = self.step(node, method, args)
        await asyncio.sleep(0)  # other requests take their turns
        return await asyncio.wrap_future(result) if isinstance(result, Future) else result

    async def fetch(self, file):
        return self.folder / file.name

    def emit(self, output):
        self.outputs.append(output)

    def report_progress(self, fraction):
        self.progress.append(fraction)

    def frames(self):
        return [frames_of(output.data.read_bytes()) for output in self.outputs]


class OneRank:
    """The model in this process."""

    def __init__(self, fields, folder):
        self.model, self.folder = open_model(fields), folder
        config = self.model.config
        self.nodes = load_nodes(config, GlobalParallelConfig(config).per_worker_config["worker-0"])

    def run(self, *requests, snapshot=None):
        """The sessions of requests or jobs. They take turns, a step each."""
        sessions = [LocalSession(self.nodes, self.folder) for _ in requests]
        jobs = [self.model.accept(each) if isinstance(each, Request) else each for each in requests]
        for session in sessions:
            session.resumes_from = snapshot

        async def run_all():
            await asyncio.gather(*map(self.model.run, sessions, jobs))

        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            asyncio.run(run_all())
        finally:
            torch.set_num_threads(threads)
        return sessions


def video(prompt, seed=0, files=(), **params):
    return Request("video", prompt, {"output_format": "npy", **params}, files, seed)


def serve_on_rank(rank, fields, requests, folder):
    config = DeploymentConfig.model_validate(fields)
    view = GlobalParallelConfig(config).per_worker_config[f"worker-{rank}"]
    view.init_dist(f"file://{folder}/store", torch.device("cpu"))
    nodes = load_nodes(config, view)
    with torch.inference_mode():
        for name in sorted(nodes):
            nodes[name].warm_up()
    with expect_transport(view, shared_memory=config.shared_memory):
        return _run_requests(rank, nodes, fields, requests, folder)


def _run_requests(rank, nodes, fields, requests, folder):
    def announce(call):
        box = [call]
        dist.broadcast_object_list(box, 0)
        return box[0]

    if rank > 0:
        session = LocalSession(nodes, folder)
        while call := announce(None):
            session.step(*call)
        return None
    model, results = open_model(fields), []
    for request in requests:
        session = LocalSession(nodes, folder, announce)
        asyncio.run(model.run(session, model.accept(request)))
        results += session.frames()
    announce(None)
    return results


def generate_on_ranks(fields, requests):
    """The frames of every output, from a deployment of two or more ranks, on the transport it asks for."""
    world_size = DeploymentConfig.model_validate(fields).world_size
    with tempfile.TemporaryDirectory() as folder:
        return run_ranks(world_size, serve_on_rank, fields, requests, folder, timeout_s=200)[0]
