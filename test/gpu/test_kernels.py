"""The kernels that a full-size video gets: that they agree with the plain paths, and their times."""

import time
from functools import partial

import pytest
import torch

from mstar.config import DeploymentConfig
from mstar.distributed import CommGroup
from mstar.layers import fused
from mstar.layers.attention_kernel import attention_after, avoid_cudnn_attention
from mstar.layers.video_attention import choose_video_kernel
from mstar.media.writing import write_media
from mstar.models import RequestState
from mstar.models.cosmos3.codecs import Decoder
from mstar.models.cosmos3.dit import Dit
from test.support import cosmos3, kernels
from test.support.contexts import context_of

VIDEO = {"cuda": (1280, 720, 189), "cpu": (96, 64, 5)}
TOKENS = {"cuda": 44_160, "cpu": 64}


@pytest.fixture(autouse=True)
def alone(wait_until_alone, monkeypatch):
    monkeypatch.setattr(fused, "ACTIVE", {})
    wait_until_alone()
    with torch.inference_mode():
        yield


@pytest.fixture
def node(nano_shaped, device):
    def load(kind, **keys):
        config, one = (
            DeploymentConfig.model_validate(cosmos3.deployment(nano_shaped, **keys)),
            CommGroup([0], 0),
        )
        return kind(context_of(config, nano_shaped, torch.device(device), torch.bfloat16, one, one))

    return load


def timed(device, work):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began, result = time.perf_counter(), work()
    synchronize()
    return 1000 * (time.perf_counter() - began), result


def test_the_videos_attention(device, record_property):
    avoid_cudnn_attention()
    record_property("kernel", choose_video_kernel(torch.device(device), torch.bfloat16, 128))

    def random(heads, tokens):
        return torch.randn(1, tokens, heads, 128, device=device, dtype=torch.bfloat16).transpose(1, 2)

    for heads in 32, 16, 8:
        q, k, v = (random(count, TOKENS[device]) for count in (heads, heads // 4, heads // 4))
        times = []
        for length in 300, 300, 301:
            prompt = random(heads // 4, length), random(heads // 4, length)
            milliseconds, got = timed(device, partial(attention_after, prompt, q, k, v))
            times.append(milliseconds)
        record_property(f"{heads} heads: the first call, the next, and one with a new prompt (ms)", times)
        record_property(f"{heads} heads: TFLOP/s", 4 * 128 * heads * TOKENS[device] ** 2 / times[1] / 1e9)
        keys, values = (torch.cat(pair, 2).float() for pair in zip(prompt, (k, v), strict=True))
        exact = torch.nn.functional.scaled_dot_product_attention(
            q[:, :, :64].float(), keys, values, enable_gqa=True
        )
        fused.check_agreement(got[:, :, :64], exact.bfloat16())


def test_a_step_plain_fused_offloaded_and_in_fp8(node, device, record_property):
    def step(dit, size, label):
        fields = dict(zip(("width", "height", "num_frames"), size, strict=True)) | {"num_inference_steps": 8}
        dit.prepare(state := RequestState(), fields, [[1] * 300, [2] * 20])
        dit.start(state, seed=0)
        record_property(f"{label} (ms)", min(timed(device, partial(dit.denoise, state))[0] for _ in range(4)))
        return state["denoising"].sampler.sample

    plain = step(dit := node(Dit), VIDEO[device], "a plain step")
    record_property("the warm-up that tries the fused kernels (ms)", timed(device, dit.warm_up)[0])
    record_property("fused kernels", sorted(fused.ACTIVE))
    fused.check_agreement(faster := step(dit, VIDEO[device], "a fused step"), plain, 0.02)
    step(
        dit,
        (320, 192, 17) if device == "cuda" else VIDEO[device],
        "a small step, with its passes in one batch",
    )
    assert torch.equal(step(node(Dit, offload=True), VIDEO[device], "an offloaded step"), faster)
    (dit := node(Dit, quantization="fp8")).warm_up()
    fused.check_agreement(step(dit, VIDEO[device], "a step in FP8"), plain, 0.1)
    if device == "cuda":
        assert {"swiglu", "norm_and_rotate"} <= fused.ACTIVE.keys()
        assert ("fp8_product" in fused.ACTIVE) == (torch.cuda.get_device_capability() >= (8, 9))
        assert len(set(kernels.compare(device, torch.bfloat16))) == 5


def test_the_decoder_and_its_mp4(node, device, tmp_path, record_property):
    (width, height, _), decoder, state = VIDEO[device], node(Decoder), RequestState(0, tmp_path)
    decoder.start(state, torch.randn(48, 4, height // 16, width // 16), mp4={"fps": 24, "sound": None})
    record_property(
        "each latent frame (ms)", [timed(device, partial(decoder.decode, state))[0] for _ in range(4)]
    )
    frames = state["frames"]
    left, file = timed(device, lambda: decoder.write(state, "mp4", 24, 100).result(60))
    record_property("the mp4, after the last frame (ms)", left)
    write_media(tmp_path / "at once", frames, "mp4", 24, 100)
    assert frames.std() > 20 and (tmp_path / file.name).read_bytes() == (tmp_path / "at once").read_bytes()
