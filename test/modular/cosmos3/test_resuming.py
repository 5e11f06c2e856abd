"""A job that goes on from any of its snapshots gives the bytes of an undisturbed one."""

import asyncio

import numpy as np
import pytest
import torch

from test.support.cosmos3 import deployment, edited_checkpoint, encoded, photo
from test.support.cosmos3_ranks import LocalSession, OneRank, video

STEPS = 5
CLIP = {"size": "48x48", "num_frames": 5, "num_inference_steps": STEPS}


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_resumes_everywhere(one_rank, request):
    (whole,) = one_rank.run(request)
    count = request.params.get("n", 1)
    assert len(whole.snapshots) == count * (STEPS + 1)
    for snapshot in whole.snapshots:
        session = LocalSession(one_rank.nodes, one_rank.folder)
        session.resumes_from = snapshot
        asyncio.run(one_rank.model.run(session, one_rank.model.accept(request)))
        assert np.array_equal(session.frames(), whole.frames()[snapshot["output"] :])
        left = (count - snapshot["output"]) * STEPS - snapshot["steps_done"]
        assert session.calls.count(("dit", "denoise")) == left
        assert ("vae_encoder", "encode") not in session.calls


def test_two_outputs_from_a_picture(one_rank):
    assert_resumes_everywhere(one_rank, video("a kite", 7, (encoded(photo()),), n=2, **CLIP))


@pytest.mark.parametrize("order", [1, 3])
def test_other_orders_of_the_sampler(order, tmp_path):
    folder = edited_checkpoint(
        tmp_path / "model", {"scheduler/scheduler_config.json": {"solver_order": order}}
    )
    assert_resumes_everywhere(OneRank(deployment(folder), tmp_path), video("a kite", 7, **CLIP))
