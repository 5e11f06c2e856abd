"""A key of `model_kwargs` that is not read stops the start if it would change the result."""

import pytest

from mstar.config import ConfigError, DeploymentConfig
from mstar.models.registry import MODELS, load_model, model_class

FAMILIES = [name for name in MODELS if name != "diffusers"]  # which takes no key at all


def load(model, **kwargs):
    groups = [{"node_names": sorted(model_class(model).needed_nodes()), "ranks": [0]}]
    return load_model(DeploymentConfig(model=model, node_groups=groups, model_kwargs=kwargs))


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize(
    ("key", "value", "cure"),
    [
        ("lora_path", "style.safetensors", "top-level adapters"),
        ("adapters", [{"path": "style"}], "top-level adapters"),
        ("quantization", "fp8", "top-level quantization"),
        ("load_in_8bit", True, "top-level quantization"),
        ("torch_dtype", "float16", "top-level dtype"),
        ("revision", "fp8", "top-level checkpoint"),
        ("hf_overrides", {"rope_theta": 1}, "change it in a copy"),
        ("rope_scaling", 2, "change it in a copy"),
        ("system_prompt", "Be brief.", "request_defaults"),
        ("sigma_max", 80, "request_defaults"),
        ("seed", 0, "request_defaults.seed"),
    ],
)
def test_every_family_refuses(model, key, value, cure):
    with pytest.raises(ConfigError, match=f"^model_kwargs.{key}: .*{cure}"):
        load(model, **{key: value})


@pytest.mark.parametrize(
    ("model", "key", "cure"),
    [
        ("cosmos3", "use_system_prompt", "request_defaults.use_system_prompt"),
        ("cosmos3", "guidance_scales", "request_defaults.guidance_scale"),
        ("cosmos3", "guidance_scale_actions", "did you mean guidance_scale_action"),
        ("cosmos3", "steps", "request_defaults.num_inference_steps"),
        ("llama", "temperature", "request_defaults.temperature"),
        ("llama", "max_new_tokens", "request_defaults.max_tokens"),
        ("cosmos3", "rms_norm_eps", "change it in a copy"),
        ("llama", "rms_norm_eps", "change it in a copy"),
        ("llama", "num_beams", "not served"),
    ],
)
def test_a_request_default_is_sent_to_its_place(model, key, cure):
    with pytest.raises(ConfigError, match=cure):
        load(model, **{key: 0})


@pytest.mark.parametrize("model", FAMILIES)
def test_keys_that_change_no_result_are_only_named(model):
    idle = {"lora_path": None, "enable_lora": False, "quantization": "none", "dtype": "auto"}
    speed = {
        "cuda_graph": True,
        "compile_denoise": True,
        "attention_backend": "fa3",
        "max_inference_steps": 99,
    }
    kwargs = idle | speed | {"gradient_checkpointing": True, "team": "flora"}
    notice = load(model, **kwargs).notices()[0]
    assert all(key in notice for key in kwargs)


@pytest.mark.parametrize("model", ["cosmos3", "llama"])
def test_a_key_that_asks_for_what_is_served_is_only_named(model):
    kwargs = {"torch_dtype": "bf16", "model_path": model_class(model).default_checkpoint}
    notice = load(model, **kwargs).notices()[0]
    assert all(key in notice for key in kwargs)
