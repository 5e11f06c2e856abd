"""With `compile`, one graph serves every layer, size, prompt and mode, and the pixels stay diffusers'."""

import functools
import logging.handlers
import os

import torch

from test.modular.cosmos3.test_meshes import REQUESTS, expected
from test.support import modes
from test.support.compiling import CountingBackend
from test.support.cosmos3 import assert_same_pixels, checkpoint, deployment
from test.support.cosmos3_ranks import OneRank, serve_on_rank
from test.support.ranks import run_ranks

COMPILED = {"model_kwargs": {"compile": True}}


def serve_and_count(rank, fields, folder):
    os.environ["MSTAR_CACHE_DIR"] = folder
    torch.compile = functools.partial(torch.compile, backend=(backend := CountingBackend()))
    logging.getLogger("mstar.compile").addHandler(log := logging.handlers.BufferingHandler(100))
    frames = serve_on_rank(rank, fields, REQUESTS, folder)
    assert not [record for record in log.buffer if record.levelno >= logging.WARNING]
    assert len(backend.graphs) == 1 and backend.runs > 1
    return frames


def test_an_uneven_mesh_runs_one_graph_and_matches_diffusers(tmp_path):
    fields = deployment(checkpoint("other"), 3, **COMPILED)  # the stage `compile` has SP
    frames, *_ = run_ranks(3, serve_and_count, fields, str(tmp_path), timeout_s=300)
    for ours, theirs in zip(frames, expected("other"), strict=True):
        assert_same_pixels(ours, theirs)


def test_every_mode_runs_the_same_graph(monkeypatch, tmp_path, caplog):
    for name in "MSTAR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=(backend := CountingBackend()))
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as it runs: a graph holds for one number of threads
    try:
        rank = OneRank(deployment(checkpoint(), **COMPILED), tmp_path)
    finally:
        torch.set_num_threads(threads)
    layers = len(rank.nodes["dit"].transformer.layers)
    for name in "sound from a video", "policy":
        before, [session] = backend.runs, rank.run(modes.MODES[name].request)
        modes.assert_matches(modes.result_in(session), modes.MODES[name])
        assert backend.runs - before >= layers * modes.STEPS
    assert len(backend.graphs) == 1 and "uncompiled" not in caplog.text
