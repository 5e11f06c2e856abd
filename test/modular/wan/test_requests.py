"""What Wan's checkpoints take, what a request gets by default, and the published models' sizes."""

import pytest

from mstar.config import ConfigError, bundled_configs, load_config
from mstar.memory.plan import Planner
from mstar.mesh import Layout
from mstar.models import Place, Refused, ShapeFlags
from mstar.models.measuring.rank import MetaRank
from mstar.models.registry import load_model
from mstar.models.wan.published import ARCHITECTURES
from test.support import meta, pipelines, published
from test.support.cosmos3 import data_uri, encoded, photo
from test.support.cosmos3_ranks import open_model, video

PICTURE = encoded(photo(90, 160))
LAST = {"last_image": data_uri(PICTURE)}


def opened(name, **fields):
    return open_model(pipelines.deployment(pipelines.checkpoint(name), "wan", **fields))


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("wan", (), ("832x480", 81, 16, 50, 5, 5)),
        ("wan_experts", (), ("832x480", 81, 16, 40, 4, 3)),
        ("wan_experts_image", (PICTURE,), ("464x832", 81, 16, 40, 3.5, 3.5)),
        ("wan_5b", (), ("1280x704", 121, 24, 50, 5, 5)),
    ],
)
def test_a_request_gets_its_makers_defaults(name, files, expected):
    got = opened(name).accept(video("a kite", 0, files)).request
    guidance = got.guidance_at(1000), got.guidance_at(0)
    assert (got.resolution, got.num_frames, got.fps, got.num_inference_steps, *guidance) == expected


@pytest.mark.parametrize(
    ("name", "files", "fields", "words"),
    [
        ("wan", (PICTURE,), {}, "image: this checkpoint takes no picture"),
        ("wan", (), {"guidance_scale_2": 3}, "second expert"),
        ("wan", (), {"step_cache": True}, "step_cache"),
        ("wan", (), {"max_sequence_length": 5}, "prompt: 8 tokens"),
        ("wan", (), {"size": "840x480"}, "multiples of 16"),
        ("wan_5b", (), {"size": "1280x720"}, "multiples of 32"),
        ("wan_5b", (PICTURE,), LAST, "takes image, but no last_image"),
        ("wan_image", (), {}, "image: it is missing"),
        ("wan_image", (PICTURE,), LAST, "but no last_image"),
        ("wan_first_and_last", (PICTURE,), {}, "last_image: it is missing"),
        ("wan_experts_image", (PICTURE,), {"last_image": data_uri(b"text")}, "last_image: it cannot be read"),
    ],
)
def test_what_a_checkpoint_cannot_do_is_refused(name, files, fields, words):
    with pytest.raises(Refused, match=words):
        opened(name).accept(video("a kite", 0, files, **fields))


@pytest.mark.parametrize("name", pipelines.WANS)
def test_the_canary_is_accepted(name):
    model = opened(name)
    assert model.accept(canary := model.canary()).request.num_inference_steps == 1
    assert canary.modality in model.modalities


def test_another_kind_of_wan_is_pointed_to_its_stock_pipeline(tmp_path):
    folder = pipelines.edited("wan", tmp_path, {"transformer/config.json": {"in_channels": 48}})
    with pytest.raises(ConfigError, match="model: diffusers"):
        open_model(pipelines.deployment(folder, "wan"))


@pytest.mark.parametrize("name", [name for name in bundled_configs() if name.startswith("wan")])
def test_a_bundled_file_fits_devices_of_80_gb(name):
    config = load_config(name)
    plan = Planner(load_model(config), "cuda").plan(Layout.of(config), lambda _: 80 * 10**9)
    shape = plan.requests.planned_shape(ShapeFlags())
    assert shape.frames == (121 if "5b" in name else 81) and bool(shape.encoded_frames) == ("_i2v" in name)
    assert all(rank.fits(shape) for rank in plan.ranks.values())


@pytest.mark.parametrize(
    ("name", "billions"), [*zip(ARCHITECTURES, (1.42, 14.29, 16.39, 28.58, 28.58, 5.0), strict=True)]
)
def test_the_published_shapes_are_diffusers_own_and_weigh_what_the_plan_says(tmp_path, name, billions):
    import torch
    from diffusers import WanTransformer3DModel

    folder = published.wan_configs_of(name, tmp_path)
    model = open_model(pipelines.deployment(folder, "wan", tp=4, dtype="bfloat16"))
    with torch.device("meta"):
        theirs = WanTransformer3DModel.from_config(WanTransformer3DModel.load_config(folder / "transformer"))
    assert theirs.num_parameters() * len(model.architecture.experts) / 1e9 == pytest.approx(
        billions, abs=0.011
    )
    model.measure()
    assert model.weight_bytes("dit", 1, 0) == pytest.approx(2e9 * billions, rel=0.02)
    (rank := MetaRank(model, folder, Place(4, 1, 3))).node("dit")
    assert model.weight_bytes("dit", 4, 3) == pytest.approx(rank.weight_bytes["dit"], rel=0.01)


def test_the_shipped_profile_foretells_a_full_size_step(tmp_path):
    folder = published.wan_configs_of("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", tmp_path)
    model = open_model(pipelines.deployment(folder, "wan", sp=4, dtype="bfloat16"))
    planner, request = Planner(model, "cuda"), video("a kite", num_inference_steps=3)
    plan = planner.plan(Layout.of(model.config), lambda _: None)
    usage = plan.ranks[0].usage(planner.requests.shape_of(model.accept(request)))
    peaks = meta.MetaRank(model, 0).run(request, until="vae_decoder.start").trace.peak_bytes
    assert usage.lasting["kv"] + usage.phases["activations"] == pytest.approx(peaks["dit.denoise"], rel=0.15)
