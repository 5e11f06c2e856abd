"""FP8 checkpoints and `quantization: fp8`, against the reference on the widened weights."""

from unittest import mock

import pytest
import torch
from diffusers.pipelines.cosmos import mixed_precision

from mstar.config import ConfigError
from mstar.layers import fp8, fused
from mstar.models import Request
from mstar.models.quantization import StepPolicy
from test.support import cosmos3, pipelines, tuning
from test.support.cosmos3 import assert_same_pixels
from test.support.cosmos3_ranks import LocalSession, OneRank, generate_on_ranks, open_model, video

CLIP = {"size": "48x32", "num_frames": 5, "num_inference_steps": 3}
REQUEST = video("a kite", 7, **CLIP)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder, runtime = tmp_path_factory.mktemp("fp8") / "a", {"diffusion_step_policy": tuning.NVIDIAS_POLICY}
    return tuning.fp8_checkpoint(cosmos3.checkpoint(), folder, runtime=runtime)


@pytest.mark.parametrize("is_stored", [True, False])
def test_it_equals_the_reference_on_one_rank_and_on_an_uneven_mesh(stored, tmp_path, is_stored):
    wide = tuning.widened(cosmos3.checkpoint(), tmp_path / "wide", by_row=not is_stored)
    folder, keys = (stored, {}) if is_stored else (cosmos3.checkpoint(), {"quantization": "fp8"})
    expected = cosmos3.reference(wide, "a kite", seed=7, **CLIP)
    assert (
        abs(expected.astype(int) - cosmos3.reference(cosmos3.checkpoint(), "a kite", seed=7, **CLIP)).max()
        > 1
    )
    rank = OneRank(cosmos3.deployment(folder, **keys), tmp_path)
    assert_same_pixels(*rank.run(REQUEST)[0].frames(), expected)
    assert_same_pixels(
        *generate_on_ranks(cosmos3.deployment(folder, 3, offload=True, **keys), [REQUEST]), expected
    )

    transformer = rank.nodes["dit"].transformer
    blocks = [*transformer.layers.parameters(), *transformer.text_layers.parameters()]
    assert sum(each.nbytes for each in blocks) < 1.05 * sum(each.numel() for each in blocks)
    rank.model.measure()
    held = sum(each.nbytes for each in transformer.parameters())
    assert rank.model.weight_bytes("dit", 1, 0) == pytest.approx(held, rel=0.03)


@pytest.mark.parametrize(("name", "model"), [("wan", "wan"), ("flux", "diffusers")])
def test_other_families_are_quantised_too(tmp_path, name, model):
    base, fields = (
        pipelines.checkpoint(name),
        CLIP if name == "wan" else {"size": "48x32", "num_inference_steps": 3},
    )
    pattern = r"blocks\.\d+\.(?!norm)"
    wide = tuning.widened(base, tmp_path / "wide", by_row=True, pattern=pattern)
    request = REQUEST if name == "wan" else Request("image", "a kite", fields, seed=7)
    (session,) = OneRank(pipelines.deployment(base, model, quantization="fp8"), tmp_path).run(request)
    assert_same_pixels(
        *session.frames(), pipelines.reference(pipelines.stock(wide), "a kite", seed=7, **fields)
    )


def test_products_are_in_fp8_only_between_the_policys_first_and_last_steps(stored, tmp_path, monkeypatch):
    rank, steps = OneRank(cosmos3.deployment(stored), tmp_path), set()
    request = video("a kite", 7, **CLIP | {"num_inference_steps": 8})
    (widened,) = rank.run(request)

    def product(*args):
        steps.add(saves.call_count)
        return fused.PATHS["fp8_product"].faster(*args)

    monkeypatch.setitem(fused.ACTIVE, "fp8_product", product)
    with mock.patch.object(LocalSession, "save_snapshot") as saves:
        (session,) = rank.run(request)
    assert steps == {3, 4}
    assert 0 < abs(session.frames()[0].astype(int) - widened.frames()[0]).mean() < 4


@pytest.mark.parametrize("overlap", ["a16", "native"])
def test_the_policy_is_diffusers_own(overlap):
    theirs = mixed_precision.Cosmos3MixedPrecisionConfig(
        format="fp8", first_steps=3, last_steps=3, overlap=overlap
    )
    ours = StepPolicy(3, 3, overlap == "a16")
    for steps in range(1, 9):
        assert [not theirs.use_high_precision(at, steps) for at in range(steps)] == [
            ours.allows_products(at, steps) for at in range(steps)
        ]


def test_a_product_in_fp8_is_near_the_widened_one():
    torch.manual_seed(0)
    x, weight = torch.randn(9, 32) * torch.logspace(-3, 3, 9)[:, None], torch.randn(48, 32)
    packed = fp8.to_fp8(weight, scales := fp8.scales_of(weight))
    got, expected = fused.PATHS["fp8_product"].faster(x, packed, scales, None), x @ weight.T
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.06


def test_another_kind_of_quantisation_is_refused_by_name(tmp_path):
    folder = tuning.fp8_checkpoint(cosmos3.checkpoint(), tmp_path / "a", quant_algo="NVFP4")
    with pytest.raises(ConfigError, match="modelopt NVFP4, and of quantised checkpoints only"):
        open_model(cosmos3.deployment(folder))
