"""One value that is not finite fails its request, in any kind of output and on any rank."""

import itertools
import math
from pathlib import Path

import pytest
import torch

from mstar.config import DeploymentConfig
from mstar.distributed import GlobalParallelConfig
from mstar.models import Refused, Request, RequestState
from test.support.cosmos3 import checkpoint, deployment, encoded, photo
from test.support.cosmos3_ranks import LocalSession, load_nodes, video
from test.support.ranks import run_ranks

CLIP = {"size": "32x32", "num_frames": 5, "num_inference_steps": 1}
values = pytest.mark.parametrize("value", [math.nan, math.inf])


def spoiling(module, value):
    """Puts `value` in the middle of the module's next output, and leaves later ones alone."""
    calls = itertools.count()

    def hook(_module, _inputs, output):
        if not next(calls):
            output[tuple(size // 2 for size in output.shape)] = value

    return module.register_forward_hook(hook)


def assert_fails(one_rank, request, what):
    with pytest.raises(Refused, match=f"{what} overflowed") as caught:
        one_rank.run(request)
    assert caught.value.status == 422


@values
@pytest.mark.parametrize("strips", [1, 2])
def test_frames(one_rank, monkeypatch, value, strips):
    monkeypatch.setattr(LocalSession, "pieces", lambda *_: strips)
    with spoiling(one_rank.nodes["vae_decoder"].vae.module.decoder.mid_block.attentions[0], value):
        assert_fails(one_rank, video("a kite", **CLIP), "frames")
        assert one_rank.run(video("a kite", **CLIP))[0].outputs


@values
def test_sound(one_rank, value):
    with spoiling(one_rank.nodes["vae_decoder"].audio_decoder.module.decoder, value):
        assert_fails(one_rank, Request("audio", "a bell", CLIP), "sound")


@values
def test_actions(one_rank, monkeypatch, value):
    @torch.inference_mode()
    def spoilt(session, node, method, args, step=LocalSession.step):
        if method == "finish":
            session.states["dit"]["denoising"].sampler.sample[-1, 0] = value  # the last token is an action
        return step(session, node, method, args)

    monkeypatch.setattr(LocalSession, "step", spoilt)
    robot = {"domain_name": "av", "action_chunk_size": 4, "resolution_tier": 256, "num_inference_steps": 1}
    assert_fails(one_rank, Request("action", "go", robot, (encoded(photo()),)), "latents")


@torch.inference_mode()
def decode_twice(rank, fields, url):
    """Only the second rank's rows are spoilt, and only the first time."""
    config = DeploymentConfig.model_validate(fields)
    view = GlobalParallelConfig(config).per_worker_config[f"worker-{rank}"]
    view.init_dist(url, torch.device("cpu"))
    node, verdicts = load_nodes(config, view)["vae_decoder"], []
    bias = node.vae.module.decoder.conv_out.bias
    for value in math.nan if rank else 0, 0:
        bias[0] = value
        node.start(state := RequestState(rank, Path()), torch.zeros(len(node.vae.mean), 2, 2, 2))
        verdicts.append([node.decode(state) for _ in range(2)])
    return verdicts


def test_the_rows_of_another_rank(tmp_path):
    groups = [
        {"node_names": ["dit"], "ranks": [0]},
        {"node_names": ["vae_decoder"], "ranks": [0, 1], "sp_size": 2},
    ]
    fields = deployment(checkpoint(), node_groups=groups)
    verdicts = run_ranks(2, decode_twice, fields, f"file://{tmp_path}/store", timeout_s=200)
    assert verdicts[0] == [[None, False], [None, True]]
