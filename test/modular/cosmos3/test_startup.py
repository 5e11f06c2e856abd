"""What stops a deployment before any weights load, and the guardrail's wiring."""

from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from mstar.checkpoint.weight_files import CheckpointError
from mstar.config import ConfigError, DeploymentConfig, bundled_configs, load_config
from mstar.models import Refused, Request
from mstar.models.cosmos3 import tiny
from mstar.models.registry import load_model
from test.support.cosmos3 import checkpoint, deployment, edited_checkpoint, encoded, photo
from test.support.cosmos3_ranks import OneRank, open_model

CHECKER = "test.support.cosmos3:Checker"
GUARDED = {"model_index.json": {"enable_safety_checker": True}}
SMALL = {"size": "32x32", "num_inference_steps": 1}


def construct(**fields):
    return load_model(DeploymentConfig.model_validate(deployment("unread", **fields)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"request_defaults": {"size": "100x100"}}, r"request_defaults\.size: .*96x96"),
        ({"request_defaults": {"steps": 4}}, r"request_defaults\.steps: .*did you mean num_inference_steps"),
        ({"request_defaults": {"seed": 4}}, r"request_defaults\.seed: .*remove it"),
        ({"request_defaults": {"n": 4}, "limits": {"max_n": 2}}, r"request_defaults\.n: .*limits\.max_n"),
        ({"model_kwargs": {"enable_guardrails": False}}, "did you mean enable_guardrail"),
        (
            {"model_kwargs": {"enable_guardrail": "never"}},
            r"model_kwargs\.enable_guardrail: use true or false",
        ),
        ({"model_kwargs": {"compile": "max-autotune"}}, r"model_kwargs\.compile: use true or false"),
        ({"model_kwargs": {"guardrail_checker": "mine"}}, "package.module:Name"),
        ({"node_groups": [{"node_names": ["dit"], "ranks": [0]}]}, "vae_decoder .* is on no rank"),
    ],
)
def test_a_bad_config_is_refused_without_the_checkpoint(fields, message):
    with pytest.raises(ConfigError, match=message):
        construct(**fields)


@pytest.mark.parametrize("defaults", [{"negative_prompt": "blur " * 9000}, {"generate_sound": True}])
def test_a_default_that_would_fail_every_request_stops_the_start(defaults):
    muted = {"enable_sound": False}
    with pytest.raises(ConfigError, match=rf"^request_defaults\.{next(iter(defaults))}: "):
        open_model(deployment(checkpoint(), request_defaults=defaults, model_kwargs=muted))


def test_a_default_seed_of_minus_one_is_taken():
    assert (
        "seed"
        not in open_model(deployment(checkpoint(), request_defaults={"seed": -1})).config.request_defaults
    )


def test_m_stars_keys_get_one_notice():
    kwargs = {"cuda_graph": True, "graph_max_latent_area": 2000}
    groups = [{"node_names": ["dit", "vae_decoder", "audio_decoder"], "ranks": [0]}]
    [notice] = construct(model_kwargs=kwargs, node_groups=groups).notices()
    assert all(name in notice for name in kwargs) and "audio_decoder" not in notice
    assert construct().notices() == []
    [notice] = construct(model_kwargs={"compiled": True}).notices()
    assert "did you mean compile?" in notice


def test_m_stars_request_defaults_apply_below_our_own():
    kwargs = {"num_inference_steps": 9, "num_inference_steps_video": 7, "num_frames_video": 5, "fps": 10}
    kwargs |= {"num_inference_steps_action": 4, "guidance_scale_action": 3.0, "flow_shift_action": 5}
    picture, robot = (encoded(photo()),), {"domain_name": "av"}

    def settings(**defaults):
        model = open_model(deployment(checkpoint(), model_kwargs=kwargs, request_defaults=defaults))
        assert model.notices() == []
        requests = Request("image", "a"), Request("video", "a"), Request("action", "a", robot, picture)
        return [model.accept(each).request for each in requests]

    image, video, action = settings()
    assert [each.num_inference_steps for each in (image, video, action)] == [9, 7, 4]
    assert (video.num_frames, video.fps, action.guidance_scale, action.flow_shift) == (5, 10, 3, 5)
    image, video, action = settings(num_inference_steps=2, video={"seconds": 1}, action={"guidance_scale": 1})
    assert (image.num_inference_steps, video.num_frames, action.guidance_scale) == (2, 9, 1)


@pytest.mark.parametrize("name", [name for name in bundled_configs() if name.startswith("cosmos3")])
def test_a_shipped_config_is_valid(name):
    assert all(
        "noise" in notice or "demonstration" in notice for notice in load_model(load_config(name)).notices()
    )


def test_only_more_ranks_than_query_heads_are_refused():
    open_model(deployment(checkpoint(), 7, 1))
    with pytest.raises(ConfigError, match=r"9 ranks.*8 query heads.*4x2"):
        open_model(deployment(checkpoint(), 3, 3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transformer/config.json": {"quantization_config": {"quant_type": "FP8"}}}, "FP8"),
        ({"modular_model_index.json": {"is_distilled": True}}, "distilled"),
        ({"model_index.json": {"_class_name": "WanPipeline"}}, "WanPipeline"),
        ({"transformer/config.json": {"hidden_act": "gelu"}}, "hidden_act"),
        ({"transformer/config.json": {"video_temporal_causal": True}}, "video_temporal_causal"),
        ({"scheduler/scheduler_config.json": {"thresholding": True}}, "thresholding"),
        ({"transformer/config.json": {"latent_channel": 16}}, "VAE has 48 latent channels.*takes 16"),
        (
            {"transformer/config.json": {"rope_axes_dim": None, "rope_scaling": {"mrope_section": [6, 2]}}},
            "mrope_section",
        ),
        ({"vae/config.json": {"scale_factor_spatial": 8}}, "scale_factor_spatial is 8.*make 16"),
        ({"vae/config.json": {"latents_std": [1] * 16}}, "latents_std has 16 values, but z_dim is 48"),
        ({"text_tokenizer/tokenizer.json": {"model": 3}}, "tokenizer"),
    ],
)
def test_a_checkpoint_that_is_not_served_is_named(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=f"^checkpoint: .*{message}"):
        open_model(deployment(edited_checkpoint(tmp_path / "edited", changes)))


@pytest.mark.parametrize("change", [{"solver_type": "bh9"}, {"prediction_type": "bh9"}])
def test_a_bad_scheduler_is_named_before_the_weights_are_opened(tmp_path, change):
    folder = edited_checkpoint(tmp_path / "edited", {"scheduler/scheduler_config.json": change})
    (folder / "transformer/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"scheduler_config\.json cannot be served: .*bh9"):
        OneRank(deployment(folder), tmp_path)


@pytest.mark.parametrize("index", ["[]", '{"weight_map": null}'])
def test_a_broken_index_is_named(tmp_path, index):
    folder = edited_checkpoint(tmp_path / "edited", {})
    (folder / "transformer/diffusion_pytorch_model.safetensors.index.json").write_text(index)
    with pytest.raises(CheckpointError, match=r"cannot read .*index\.json"):
        OneRank(deployment(folder), tmp_path)


def test_a_folder_that_holds_no_checkpoint_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"model_index\.json is missing"):
        open_model(deployment(tmp_path))


def test_unused_weights_are_never_read_and_a_missing_one_is_named(tmp_path):
    folder = edited_checkpoint(tmp_path / "edited", {})
    file = folder / "transformer/diffusion_pytorch_model.safetensors"
    last = ("self_attn.to_q.", "self_attn.norm_q.", "self_attn.to_out.", "mlp.", "post_attention_layernorm.")
    unused = ("lm_head.", "norm.", *(f"layers.1.{name}" for name in last))
    tensors = {key: value.clone() for key, value in load_file(file).items() if not key.startswith(unused)}
    save_file(tensors, file)
    OneRank(deployment(folder), tmp_path)
    del tensors["layers.1.self_attn.to_k.weight"]
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match=r"no tensor layers\.1\.self_attn\.to_k\.weight"):
        OneRank(deployment(folder), tmp_path)


def test_a_missing_guardrail_stops_the_start_and_gives_both_ways_forward(tmp_path, monkeypatch):
    for module in "model", "guardrail.files":  # the real one may be installed
        monkeypatch.setattr(f"mstar.models.cosmos3.{module}.NVIDIA_CHECKER", "absent_guardrail:Checker")
    folder = edited_checkpoint(tmp_path, GUARDED)
    with pytest.raises(ConfigError, match=r"absent_guardrail.*mstar\[guardrail\].*enable_guardrail=false"):
        open_model(deployment(folder))
    model = open_model(deployment(folder, model_kwargs={"enable_guardrail": False}))
    assert "guardrail is off" in model.notices()[0]
    with pytest.raises(ConfigError, match="absent_guardrail"):
        open_model(deployment(checkpoint(), model_kwargs={"enable_guardrail": True}))


def test_a_checker_that_does_not_load_stops_the_start(tmp_path):
    with pytest.raises(ConfigError, match=r"did not load.*check_text_safety"):
        OneRank(deployment(checkpoint(), model_kwargs={"guardrail_checker": "pathlib:Path"}), tmp_path)


def test_the_guardrail_checks_prompts_and_frames(tmp_path):
    folder = edited_checkpoint(tmp_path / "edited", GUARDED)
    guarded = OneRank(deployment(folder, model_kwargs={"guardrail_checker": CHECKER}), tmp_path)

    def image(prompt, **params):
        return guarded.run(Request("image", prompt, SMALL | params))[0].frames()[0]

    allowed = image("fog", negative_prompt="forbidden")
    assert not allowed[:, :8, :8].any() and allowed[:, 8:].any()
    for prompt, params, param in [
        ("forbidden fog", {}, "prompt"),
        ("fog", {"negative_prompt": "forbidden", "guidance_scale": 0}, "negative_prompt"),
        ("fog", {"size": "48x32"}, None),
    ]:
        with pytest.raises(Refused, match="guardrail blocked") as caught:
            image(prompt, **params)
        assert (caught.value.param, caught.value.code) == (param, "content_policy_violation")


def test_the_tiny_checkpoint_is_seeded_and_built_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MSTAR_CACHE_DIR", str(tmp_path))
    model = load_model(load_config("cosmos3_tiny"))
    model.measure()
    planned = model.weight_bytes("dit", 1, 0)
    built = model.prepare()
    assert built.digest(["*.json"]) == built._replace(folder=str(checkpoint())).digest(["*.json"])
    monkeypatch.setattr(tiny, "build", None)
    assert model.prepare() == built
    model.open(Path(built.folder))
    model.measure()
    assert model.weight_bytes("dit", 1, 0) == planned > 0
    assert model.weight_bytes("vae_decoder", 1, 1) == 0  # on the second SP row


def test_the_builder_is_a_command(tmp_path, capsys):
    tiny.main([str(tmp_path), "--hidden", "24", "--layers", "1", "--kv-heads", "1", "--attention-bias"])
    assert '"hidden_size": 24' in (tmp_path / "transformer/config.json").read_text()
    for arguments, words in [
        ([str(tmp_path)], "not an empty"),
        ([str(tmp_path / "new"), "--heads", "7"], "7 query heads do not divide by 4"),
    ]:
        with pytest.raises(SystemExit):
            tiny.main(arguments)
        assert words in capsys.readouterr().err
