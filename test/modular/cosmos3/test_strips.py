"""A clip that is decoded in strips, or by several ranks, has the pixels of one that is decoded at once."""

import contextlib
import dataclasses
import itertools
from unittest import mock

import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan, WanUpsample

from mstar.distributed import CommGroup, GlobalParallelConfig
from mstar.models import Refused
from mstar.models.diffusion.vae.config import VaeConfig
from mstar.models.diffusion.vae.strip_decoder import StripDecoder
from mstar.models.diffusion.vae.strips import Strip
from test.support import cosmos3
from test.support.cosmos3_ranks import LocalSession, video
from test.support.meshes import overlapping
from test.support.ranks import run_ranks

ROWS = 29  # so that the halos do not span the clip, and no count here divides them
VAES = {
    "wan 2.2": {"is_residual": True, "num_res_blocks": 2},
    "wan 2.1": {"is_residual": False, "num_res_blocks": 1},
}


@pytest.fixture(scope="module", params=VAES)
def decoder(request):
    return make_decoder(request.param, ROWS)


def make_decoder(name, rows):
    """In float64, where no rounding hides a row that a halo lacks. With diffusers' own pixels."""
    torch.manual_seed(0)
    fields = {"base_dim": 4, "z_dim": 4, **VAES[name]}
    vae = AutoencoderKLWan(**fields).double().requires_grad_(False)
    latents = torch.randn(1, 4, 3, rows, 1, dtype=torch.float64)
    with mock.patch.object(WanUpsample, "forward", torch.nn.Upsample.forward):  # which rounds to float32
        return vae.decoder, VaeConfig(**fields), vae.post_quant_conv(latents), vae.decode(latents).sample


def decode(module, strip, latents, group=None):
    run = StripDecoder(module, strip, group or CommGroup([0], 0), has_later_frames=True)
    return torch.cat([run(frame) for frame in latents.split(1, 2)], 2).clamp(-1, 1)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_strips_equal_diffusers_but_for_rounding(decoder, count):
    module, config, latents, expected = decoder
    strips = [decode(module, Strip.of(config, ROWS, count, index), latents) for index in range(count)]
    torch.testing.assert_close(torch.cat(strips, 3), expected, rtol=0, atol=1e-12)


def decode_shares(rank, url):
    config = overlapping([(2, 0, 1), (1, 0)])
    view = GlobalParallelConfig(config).per_worker_config[f"worker-{rank}"]
    view.init_dist(url, torch.device("cpu"))
    covered = []
    # Uneven shares, shares of one row, more ranks than rows, and shares of strips.
    for name, (rows, count) in itertools.product(VAES, [(5, 1), (2, 1), (1, 1), (ROWS, 2), (4, 3)]):
        module, vae, latents, expected = make_decoder(name, rows)
        for node, group in view.node_to_tp_group.items():
            for strip in (Strip.of(vae, rows, count, index) for index in range(count) if node != "alone"):
                ours = decode(module, strip, latents, group)
                for own in (each.output for each in strip.shares(group.world_size)[group.rank :][:1]):
                    torch.testing.assert_close(
                        ours, expected[..., own.start : own.stop, :], rtol=0, atol=1e-12
                    )
                    covered.append(len(own))
    return sum(covered)


def test_the_shares_of_several_ranks_equal_diffusers_but_for_rounding(tmp_path):
    covered = run_ranks(3, decode_shares, f"file://{tmp_path}/store", timeout_s=200)
    assert sum(covered) == len(VAES) * 2 * 8 * (5 + 2 + 1 + ROWS + 4)  # each row once, in each group


def test_a_halo_that_is_a_row_short_shows(decoder):
    module, config, latents, expected = decoder
    strip = Strip.of(config, ROWS, 2, 0)
    short = dataclasses.replace(strip, inputs=(*strip.inputs[:-1], strip.inputs[-1][:-1]))
    assert (decode(module, short, latents) - expected[:, :, :, : strip.output.stop]).abs().max() > 1e-9


@pytest.mark.parametrize("frames", [1, 9])
def test_the_flow_puts_the_strips_together(one_rank, monkeypatch, frames):
    request = video("a kite", size="32x400", num_frames=frames, num_inference_steps=2)
    (at_once,) = one_rank.run(request)
    monkeypatch.setattr(LocalSession, "pieces", lambda *_: 3)
    (in_strips,) = one_rank.run(request)
    cosmos3.assert_same_pixels(in_strips.frames()[0], at_once.frames()[0])
    step = "vae_decoder", "decode"
    assert in_strips.calls.count(step) == 3 * at_once.calls.count(step)
    assert in_strips.progress == sorted(in_strips.progress)


@pytest.mark.parametrize(("enough", "tried"), [(3, [1, 2, 4]), (99, [1, 2, 4, 6])])
def test_a_decode_that_runs_out_of_memory_goes_on_in_more_strips(one_rank, monkeypatch, enough, tried):
    request, step, counts = (
        video("a kite", size="32x96", num_frames=5, num_inference_steps=2),
        LocalSession.step,
        [],
    )
    (expected,) = one_rank.run(request)

    def short_of_memory(session, node, method, args):
        counts.extend([args["strips"]] if "strips" in args else [])
        result = step(session, node, method, args)
        if method == "decode" and counts[-1] < enough:
            raise Refused("out of memory", status=500, code="out_of_memory")
        return result

    monkeypatch.setattr(LocalSession, "step", short_of_memory)
    with pytest.raises(Refused, match="out of memory") if enough == 99 else contextlib.nullcontext():
        (session,) = one_rank.run(request)
        cosmos3.assert_same_pixels(session.frames()[0], expected.frames()[0])
        assert session.calls.count(("dit", "denoise")) == 2
    assert counts == tried


def test_a_decoder_takes_one_video_at_a_time(one_rank, monkeypatch):
    step, order = LocalSession.step, []

    def noted(session, node, method, args):
        order.extend([session] * (method == "decode"))
        return step(session, node, method, args)

    monkeypatch.setattr(LocalSession, "step", noted)
    first, second = one_rank.run(*[video("a kite", size="32x32", num_frames=9, num_inference_steps=1)] * 2)
    assert order == [first] * 3 + [second] * 3
