"""What a stock pipeline's deployment, checkpoint and requests may be."""

import contextlib
import json

import diffusers
import pytest

from mstar.config import ConfigError, DeploymentConfig, Limits
from mstar.models import Refused, Request
from mstar.models.inspection import inspect_checkpoint
from mstar.models.pipeline.request import PipelineRequest
from mstar.models.pipeline.survey import _interface_of
from mstar.models.registry import load_model
from test.support import pipelines
from test.support.cosmos3 import encoded, photo
from test.support.cosmos3_ranks import OneRank, open_model


def opened(name, **fields):
    return open_model(pipelines.deployment(pipelines.checkpoint(name), **fields))


def arguments(model, prompt="a kite", files=(), **params):
    return model.accept(Request(*model.modalities, prompt, params, files)).request.arguments


def test_a_request_gets_the_pipelines_defaults_under_the_operators():
    model = opened("flux", request_defaults={"size": "64x32", "image": {"true_cfg_scale": 2}})
    assert arguments(model, guidance_scale="1.5", height=16, negative_prompt="fog") == {
        **{"prompt": "a kite", "negative_prompt": "fog", "width": 64, "height": 16},
        **{"true_cfg_scale": 2, "guidance_scale": 1.5, "num_inference_steps": 28, "max_sequence_length": 512},
    }
    assert {"true_cfg_scale", "prompt_2", "size"} <= model.request_fields("image").keys()


@pytest.mark.filterwarnings("ignore")  # of importing them
def test_every_pipeline_of_diffusers_has_requests_or_says_what_it_needs():
    served, roomy = {}, Limits(max_steps=10**4, max_frames=10**4, max_video_pixels=10**12)
    for name in (name for name in dir(diffusers) if name.endswith("Pipeline")):
        with contextlib.suppress(ConfigError, RuntimeError):  # the second for a library that it lacks
            if issubclass(kind := getattr(diffusers, name), diffusers.DiffusionPipeline):
                served[name] = interface = _interface_of(kind, {})
                request = (request_type := PipelineRequest.of(interface))().over(request_type())
                request.check_limits(roomy)
                assert (
                    request.fields_to_repeat().keys() <= request_type.field_schemas(interface.inputs).keys()
                )
    assert len(served) > 200
    assert {served[name].modality for name in ("LTXPipeline", "SanaVideoPipeline")} == {"video"}


def test_an_area_follows_the_size_and_is_held_to_the_limits():
    model = opened("flux_kontext", limits={"max_pixels": 2**20})
    assert arguments(model, size="64x32")["max_area"] == 64 * 32
    with pytest.raises(Refused, match=r"limits\.max_pixels"):
        arguments(model, size="64x32", max_area=2**21)


def test_seconds_become_frames_that_any_vae_takes():
    assert arguments(opened("wan"), seconds=2)["num_frames"] == 33
    assert arguments(opened("wan", request_defaults={"seconds": 1}), fps=24)["num_frames"] == 25


def test_a_default_past_the_limit_of_steps_is_lowered_with_a_notice():
    model = opened("ddpm")
    usual, asked = (
        model.accept(Request("image", "", x)).request for x in ({}, {"num_inference_steps": 9, "size": "8x8"})
    )
    assert (usual.num_inference_steps, asked.notices) == (200, ()) and "default is 1000" in usual.notices[0]
    assert arguments(opened("ddpm", limits={"max_steps": 1000}), "") == {"num_inference_steps": 1000}


def test_a_stored_job_keeps_its_settings():
    request = Request("image", "a kite", {"size": "32x32"}, seed=5)
    job = (first := opened("flux", request_defaults={"num_inference_steps": 3})).accept(request)
    restored = opened("flux").restore(request, json.loads(json.dumps(first.settings_of(job))))
    assert (restored.request.arguments, restored.request.seed) == (job.request.arguments, 5)


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("flux", {"true_cfg_scal": 2}, "no such parameter.*true_cfg_scale"),
        ("flux", {"true_cfg_scale": "much"}, "true_cfg_scale: should be a valid number"),
        ("flux", {"output_type": "latent"}, "output_type: there is no such"),
        ("flux", {"num_images_per_prompt": 99}, "ask for several with n"),
        ("flux", {"num_inference_steps": 201}, "limits.max_steps"),
        ("flux", {"width": 5000}, "limits.max_pixels"),
        ("flux", {"prompt_2": "x" * 200_001}, "prompt_2.*max_prompt_chars"),
        ("flux", {"prompt": " "}, "prompt: it is empty"),
        ("flux", {"files": (encoded(photo()),)}, "image: this checkpoint takes no picture"),
        ("flux", {"output_format": "mp4"}, "images come as"),
        ("wan", {"num_frames": 1005}, "limits.max_frames"),
        ("wan_image", {}, "image: it is missing"),
        ("stable_diffusion_from_image", {}, "image: it is missing"),
        (
            "stable_diffusion_from_image",
            {"files": (encoded(photo(4100, 4100), "JPEG"),)},
            "limits.max_pixels",
        ),
        ("ddpm", {}, "prompt: DDPMPipeline takes none"),
        ("ddpm", {"prompt": "", "size": "64x64"}, "makes only 8x8"),
        ("ddpm", {"prompt": "", "batch_size": 10**6}, "no such parameter"),
    ],
)
def test_a_bad_request_is_refused_before_the_queue(name, given, words):
    with pytest.raises(Refused, match=words):
        arguments(opened(name), **given)


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("stable_diffusion", {"sp": 2}, "no SP plan for UNet2DConditionModel; use replicas"),
        ("wan", {"tp": 2}, "no TP plan for WanTransformer3DModel; use sp_size or replicas"),
        ("flux", {"tp": 3}, "must divide the 4 heads"),
        ("flux", {"tp": 2, "sp": 3}, "too few for 6 ranks"),
        ("flux", {"cfg": 2}, "cfg_size"),
        ("flux", {"request_defaults": {"flow_shift": 3}}, "request_defaults.flow_shift: there is no such"),
        ("flux", {"request_defaults": {"num_inference_steps": 300}}, "limits.max_steps"),
        ("flux", {"model_kwargs": {"safety_checker": None}}, "model_kwargs.safety_checker"),
    ],
)
def test_a_bad_deployment_is_refused_before_any_weights(name, fields, words):
    with pytest.raises(ConfigError, match=words):
        opened(name, **fields)


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ({"_class_name": ["own_pipeline", "Own"]}, "its pipeline is code that comes with the checkpoint"),
        ({"unet": ["own_unet", "Own"]}, r"unet is code that comes with the checkpoint \(own_unet\)"),
        ({"unet": ["os", "system"]}, "none is run"),
        ({"_class_name": "NextYearsPipeline"}, "upgrade them"),
        ({"_class_name": "DiTPipeline"}, "needs class_labels"),
        ({"unet": [None, None]}, "no transformer and no unet"),
    ],
)
def test_no_code_of_a_checkpoint_is_run(tmp_path, index, words):
    folder = pipelines.edited("ddpm", tmp_path, {"model_index.json": index})
    for name in "own_pipeline.py", "unet/own_unet.py":
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ConfigError, match=words):
        open_model(pipelines.deployment(folder))
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_refused_and_a_variant_is_loaded(tmp_path):
    folder = pipelines.edited("ddpm", tmp_path / "copy", {})
    weights = (folder / "unet/diffusion_pytorch_model.safetensors").rename(
        folder / "unet/diffusion_pytorch_model.bin"
    )
    model = load_model(DeploymentConfig.model_validate(pipelines.deployment(folder)))
    with pytest.raises(ConfigError, match="no format but safetensors"):
        inspect_checkpoint(model, model.prepare(), ["pipeline"])
    weights.rename(folder / "unet/diffusion_pytorch_model.fp16.safetensors")
    (session,) = OneRank(pipelines.deployment(folder), tmp_path).run(
        Request("image", "", {"num_inference_steps": 2})
    )
    assert session.frames()[0].shape == (1, 8, 8, 3)
