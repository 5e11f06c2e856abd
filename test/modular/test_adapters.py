"""`adapters`: each format of LoRA gives what the reference gives on merged weights."""

import json
import re

import pytest
import torch
from diffusers import (
    FluxPipeline,
    FluxTransformer2DModel,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
    WanPipeline,
)
from diffusers.utils import convert_unet_state_dict_to_peft
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from mstar.checkpoint.adapters import digest_with, resolve_adapters
from mstar.checkpoint.lora_format import place_tensors
from mstar.config import ConfigError, DeploymentConfig
from mstar.config.schema import Adapter
from mstar.distributed import GlobalParallelConfig
from mstar.layers.lora import Lora
from mstar.models import Request
from test.support import cosmos3, llama, pipelines, tuning
from test.support.cosmos3 import assert_same_pixels
from test.support.cosmos3_ranks import OneRank, generate_on_ranks, video
from test.support.llama_ranks import Driver
from test.support.tuning import ALPHA, RANK, merged, random_lora, save_lora, updates_of

CLIP = {"size": "48x32", "num_frames": 5, "num_inference_steps": 4, "guidance_scale": 3}
WANS_OWN = {
    "attn1.to_": "self_attn.",
    "attn2.to_": "cross_attn.",
    "out.0": "o",
    "net.0.proj": "0",
    "net.2": "2",
}


def as_wan_names(lora, separator="."):
    def rename(name):
        for ours, theirs in WANS_OWN.items():
            name = name.replace(ours, theirs)
        return name.replace(".", separator)

    return {rename(name): pair for name, pair in lora.items()}


def with_alphas(file, lora, prefix):
    alphas = {f"{prefix}{name}.alpha": torch.tensor(ALPHA) for name in lora}
    return save_lora(file, lora, prefix + "{}.lora_down.weight", prefix + "{}.lora_up.weight", tensors=alphas)


def as_peft(file, lora, **config):
    forms = (f"base_model.model.{{}}.lora_{each}.weight" for each in "AB")
    save_lora(file.with_name("adapter_model.safetensors"), lora, *forms)
    file.with_name("adapter_config.json").write_text(json.dumps({"lora_alpha": ALPHA, "r": RANK} | config))
    return str(file.parent)


FORMATS = {
    "diffusers": lambda file, lora: save_lora(
        file, lora, metadata={"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": ALPHA})}
    ),
    "PEFT": as_peft,
    "ComfyUI": lambda file, lora: with_alphas(file, as_wan_names(lora), "diffusion_model."),
    "kohya": lambda file, lora: with_alphas(file, as_wan_names(lora, "_"), "lora_unet_"),
}


def resolved(*adapters):
    return [each.model_dump() for each in resolve_adapters([Adapter(**each) for each in adapters])]


def pixels(fields, folder, request=None):
    (session,) = OneRank(fields, folder).run(request or video("a kite", 7, **CLIP))
    return session.frames()[0]


def stock_pixels(folder, **fields):
    return pipelines.reference(pipelines.stock(folder), "a kite", seed=7, **fields or CLIP)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    base = pipelines.checkpoint("wan")
    lora = random_lora(base)
    folder = merged(base, tmp_path_factory.mktemp("merged"), transformer=updates_of(lora, 0.8 * ALPHA / RANK))
    assert abs(stock_pixels(folder).astype(int) - stock_pixels(base)).mean() > 2
    return base, lora, stock_pixels(folder)


@pytest.mark.parametrize("model", ["wan", "diffusers"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format(tuned, tmp_path, name, model):
    base, lora, expected = tuned
    adapters = resolved({"path": FORMATS[name](tmp_path / "lora/style.safetensors", lora), "scale": 0.8})
    assert_same_pixels(pixels(pipelines.deployment(base, model, adapters=adapters), tmp_path), expected)


@pytest.mark.parametrize("name", ["ComfyUI", "kohya"])
def test_diffusers_reads_those_names_as_we_do(tuned, tmp_path, name):
    base, lora, _ = tuned
    tensors = load_file(path := FORMATS[name](tmp_path / "style.safetensors", lora))
    theirs, parts = (
        WanPipeline.lora_state_dict({key: each.clone() for key, each in tensors.items()}),
        ["transformer"],
    )
    placed = place_tensors(Adapter(path=path), tensors, *parts, tuning.matrices(base), parts, parts)
    assert len(placed) == len(lora) == 20
    for key, (names, _) in placed.items():
        down, up = (theirs[f"transformer.{key[:-7]}.lora_{each}.weight"] for each in "AB")
        torch.testing.assert_close(up @ down, tensors[names["up"]] @ tensors[names["down"]] * ALPHA / RANK)


def assert_read_as_diffusers_does(file, model, part, originals, theirs_of):
    """`originals` has the shape of each weight by its name there. The model is on the meta device."""
    generator, weights = torch.Generator().manual_seed(0), dict(model.named_parameters())
    lora = {
        name: (torch.randn(RANK, *rest, generator=generator), torch.randn(rows, RANK, generator=generator))
        for name, (rows, *rest) in originals.items()
    }
    tensors = load_file(path := save_lora(file, lora, "{}.lora_down.weight", "{}.lora_up.weight"))
    ours, theirs = Lora(Adapter(path=path), part, weights, [part], [part]), theirs_of(tensors)
    modules = {key.removeprefix(f"{part}.").split(".lora_")[0]: key.split(".lora_")[0] for key in theirs}
    assert {f"{each}.weight" for each in modules} == {key for key in weights if key in ours}
    for module, stem in modules.items():
        shape = weights[f"{module}.weight"].shape
        down, up = (theirs[f"{stem}.lora_{each}.weight"] for each in "AB")
        corner = (up @ down[:, :2].flatten(1)).view(shape[0], 2, *shape[2:])
        ours.add_to(
            values := torch.zeros_like(corner), f"{module}.weight", shape, [range(shape[0]), range(2)]
        )
        torch.testing.assert_close(values, corner)


def test_fluxs_own_names_at_the_published_width(tmp_path):
    with torch.device("meta"):
        model = FluxTransformer2DModel(num_layers=1, num_single_layers=2, guidance_embeds=True)
    width = 3072
    of_a_stream = {
        "attn_qkv": (3, 1),
        "attn_proj": (1, 1),
        "mlp_0": (4, 1),
        "mlp_2": (1, 4),
        "mod_lin": (6, 1),
    }
    widths = {
        f"double_blocks_0_{each}_{name}": x for each in ("img", "txt") for name, x in of_a_stream.items()
    }
    widths |= {"single_blocks_1_linear1": (7, 1), "single_blocks_1_linear2": (1, 5)}
    widths |= {"single_blocks_1_modulation_lin": (3, 1), "final_layer_adaLN_modulation_1": (2, 1)}
    shapes = {name: (width * rows, width * columns) for name, (rows, columns) in widths.items()}
    shapes |= {"img_in": (width, 64), "txt_in": (width, 4096), "final_layer_linear": (64, width)}
    for name, inputs in {"time": 256, "guidance": 256, "vector": 768}.items():
        shapes |= {f"{name}_in_in_layer": (width, inputs), f"{name}_in_out_layer": (width, width)}
    named = {f"lora_unet_{name}": each for name, each in shapes.items()}
    file = tmp_path / "a.safetensors"
    assert_read_as_diffusers_does(file, model, "transformer", named, FluxPipeline.lora_state_dict)


def test_sdxls_own_names(tmp_path):
    with torch.device("meta"):
        model = UNet2DConditionModel(
            block_out_channels=(32, 64, 128),
            down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
            up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
            transformer_layers_per_block=(1, 1, 2),
            use_linear_projection=True,
        )
    shapes = {
        "input_blocks_1_0_in_layers_2": (32, 32, 3, 3),
        "input_blocks_3_0_op": (32, 32, 3, 3),
        "input_blocks_4_0_skip_connection": (64, 32, 1, 1),
        "input_blocks_5_1_proj_in": (64, 64),
        "input_blocks_8_1_transformer_blocks_1_attn2_to_k": (128, 1280),
        "middle_block_1_transformer_blocks_0_ff_net_2": (128, 512),
        "middle_block_2_emb_layers_1": (128, 128),
        "output_blocks_2_1_transformer_blocks_1_attn1_to_out_0": (128, 128),
        "output_blocks_3_1_proj_out": (64, 64),
        "output_blocks_5_2_conv": (64, 64, 3, 3),
        "output_blocks_8_0_out_layers_3": (32, 32, 3, 3),
    }

    def theirs_of(tensors):
        return convert_unet_state_dict_to_peft(
            StableDiffusionXLPipeline.lora_state_dict(tensors, unet_config=model.config)[0]
        )

    named = {f"lora_unet_{name}": each for name, each in shapes.items()}
    assert_read_as_diffusers_does(tmp_path / "a.safetensors", model, "unet", named, theirs_of)


def test_a_flux_lora_as_comfyui_has_it(tmp_path):
    base, fields = pipelines.checkpoint("flux"), {"size": "48x32", "num_inference_steps": 3}
    lora = random_lora(base, pattern=r"single_transformer_blocks\.1\.(attn\.to_|proj_mlp)")
    names = [
        f"single_transformer_blocks.1.{each}" for each in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    ]
    lora = {name: (lora[names[0]][0], lora[name][1]) for name in names}
    fused = {"single_blocks.1.linear1": (lora[names[0]][0], torch.cat([up for _, up in lora.values()]))}
    path = with_alphas(tmp_path / "a.safetensors", fused, "diffusion_model.")
    ours = pixels(
        pipelines.deployment(base, adapters=path), tmp_path, Request("image", "a kite", fields, seed=7)
    )
    expected = stock_pixels(
        merged(base, tmp_path / "merged", transformer=updates_of(lora, ALPHA / RANK)), **fields
    )
    assert abs(expected.astype(int) - stock_pixels(base, **fields)).max() > 2
    assert_same_pixels(ours, expected)


@pytest.mark.parametrize(
    ("name", "part", "module"),
    [
        ("unet.mid.attn1.processor.to_out_lora.{}.weight", "unet", "mid.attn1.to_out.0"),
        (
            "lora_transformer_transformer_blocks_0_attn_to_k.lora_{}.weight",
            "unet",
            "transformer_blocks.0.attn.to_k",
        ),
        ("text_encoder.text_model.q_proj.lora_linear_layer.{}.weight", "text_encoder", "q_proj"),
        (
            "text_encoders.clip_l.transformer.text_model.q_proj.lora_{}.weight",
            "text_encoder",
            "text_model.q_proj",
        ),
        ("lora_te3_encoder_block_0_q.lora_{}.weight", "text_encoder_2", "encoder.block.0.q"),
    ],
)
def test_the_names_of_further_trainers(name, part, module):
    names, parts = (
        {role: name.format(role) for role in ("down", "up")},
        ["unet", "text_encoder", "text_encoder_2"],
    )
    placed = place_tensors(
        Adapter(path="a"), names.values(), part, [key := f"{module}.weight"], parts, parts[:1]
    )
    assert placed[key].names == names


def test_two_adapters_with_differences_and_a_target_on_an_uneven_mesh(tmp_path):
    base = pipelines.checkpoint("wan_experts")
    for_both, for_one, step = random_lora(base), random_lora(base, seed=1), torch.linspace(-0.5, 0.5, 80)
    differences = {  # as lightx2v's files have them
        "blocks.0.self_attn.norm_q.diff": ("blocks.0.attn1.norm_q.weight", step),
        "blocks.1.cross_attn.v.diff_b": ("blocks.1.attn2.to_v.bias", step.flip(0)),
        "blocks.1.diff_m": ("blocks.1.scale_shift_table", step.repeat(1, 6, 1)),
    }
    named = {f"diffusion_model.{name}": each.clone() for name, (_, each) in differences.items()}
    adapters = resolved(
        {"path": save_lora(tmp_path / "a.safetensors", for_both, tensors=named)},
        {"path": save_lora(tmp_path / "b.safetensors", for_one), "scale": -0.5, "target": "transformer_2"},
    )
    first, more = updates_of(for_both) | dict(differences.values()), updates_of(for_one, -0.5)
    second = {key: each + more.get(key, 0) for key, each in first.items()}
    expected = stock_pixels(merged(base, tmp_path / "merged", transformer=first, transformer_2=second))
    fields = pipelines.deployment(base, "wan", tp=2, adapters=adapters, offload=True)
    assert_same_pixels(*generate_on_ranks(fields, [video("a kite", 7, **CLIP)]), expected)


def test_cosmos3(tmp_path):
    lora = random_lora(base := cosmos3.checkpoint())
    folder = merged(base, tmp_path / "merged", transformer=updates_of(lora))
    fields = cosmos3.deployment(base, adapters=[save_lora(tmp_path / "a.safetensors", lora)])
    assert_same_pixels(pixels(fields, tmp_path), cosmos3.reference(folder, "a kite", seed=7, **CLIP))


def test_a_stock_pipelines_text_encoder_too(tmp_path):
    base, fields = pipelines.checkpoint("stable_diffusion"), {"size": "48x32", "num_inference_steps": 3}
    loras = {part: random_lora(base, part, "attn.*weight") for part in ("unet", "text_encoder")}
    flat = {
        f"lora_{'unet' if part == 'unet' else 'te_text_model'}_{name.removeprefix('text_model.')}": pair
        for part, lora in loras.items()
        for name, pair in lora.items()
    }
    path = with_alphas(tmp_path / "a.safetensors", {k.replace(".", "_"): v for k, v in flat.items()}, "")
    updates = {part: updates_of(lora, ALPHA / RANK) for part, lora in loras.items()}
    ours = pixels(
        pipelines.deployment(base, adapters=path), tmp_path, Request("image", "a kite", fields, seed=7)
    )
    assert_same_pixels(ours, stock_pixels(merged(base, tmp_path / "merged", **updates), **fields))


@torch.inference_mode()
def test_a_text_model_with_rank_stabilised_alphas(tmp_path):
    base_model = llama.save_checkpoint(base := tmp_path / "base", "llama")
    lora, prompt = random_lora(base, ""), [5, 9, 2, 7]
    path = as_peft(tmp_path / "lora/file", lora, use_rslora=True, alpha_pattern={"v_proj": 1})
    updates = {
        key: each * (1 if "v_proj" in key else ALPHA) for key, each in updates_of(lora, RANK**-0.5).items()
    }
    reference = AutoModelForCausalLM.from_pretrained(merged(base, tmp_path / "merged", root=updates))
    groups = [{"node_names": ["LLM"], "ranks": [0]}]
    config = DeploymentConfig(model="llama", adapters=resolved({"path": path}), node_groups=groups)
    (ours,) = Driver(GlobalParallelConfig(config).per_worker_config["worker-0"], base).generate([prompt], [8])
    assert ours == llama.generate(reference, prompt, 8) != llama.generate(base_model, prompt, 8)


STRAY = {"transformer.blocks.9.attn1.to_q.lora_A.weight": torch.zeros(RANK, 80)}
QUERY = "blocks.0.attn1.to_q"
FAULTS = {
    "1 of its 41 tensors, such as transformer.blocks.9.attn1.to_q": lambda lora: (lora, STRAY),
    "such as vae.x.lora_A.weight, find no place": lambda lora: (lora, {"vae.x.lora_A.weight": torch.ones(1)}),
    "to_q.dora_scale, find no place": lambda lora: (
        lora,
        {f"transformer.{QUERY}.dora_scale": torch.ones(80)},
    ),
    "to_q.lora_A.weight, find no place": lambda _: (
        {},
        {f"transformer.{QUERY}.lora_A.weight": torch.ones(1)},
    ),
    "a model of another size": lambda _: ({QUERY: (torch.ones(RANK, 64), torch.ones(64, RANK))}, {}),
    "it is empty": lambda _: ({}, {}),
}


@pytest.mark.parametrize("model", ["wan", "diffusers"])
@pytest.mark.parametrize("message", FAULTS)
def test_a_tensor_that_finds_no_place_stops_the_start(tuned, tmp_path, message, model):
    lora, tensors = FAULTS[message](tuned[1])
    path = save_lora(tmp_path / "a.safetensors", lora, tensors=tensors)
    with pytest.raises(ConfigError, match=re.escape(message)):
        OneRank(pipelines.deployment(tuned[0], model, adapters=path), tmp_path)


def test_a_path_that_gives_no_one_file_is_refused_with_the_cause(tuned, tmp_path):
    for name in "ab":
        save_lora(tmp_path / f"{name}.safetensors", tuned[1])
    (tmp_path / "old.pt").write_bytes(b"\x80\x04" * 40)
    causes = {"": "name one, as in", "c.safetensors": "there is no file", "old.pt": "not a safetensors file"}
    for name, cause in causes.items():
        with pytest.raises(ConfigError, match=rf"adapters\[0\].path: .*{cause}"):
            resolved({"path": str(tmp_path / name)})


def test_the_digest_covers_values_scale_target_and_alpha_but_no_path(tuned, tmp_path):
    base, lora, _ = tuned
    first, copy = (save_lora(tmp_path / f"{name}.safetensors", lora) for name in "ab")
    others = [
        {"path": first, "scale": 0.5},
        {"path": first, "target": "transformer"},
        {"path": save_lora(tmp_path / "c.safetensors", random_lora(base, seed=1))},
        *({"path": as_peft(tmp_path / f"{alpha}/file", lora, lora_alpha=alpha)} for alpha in (1, 2)),
    ]
    digests = [
        digest_with("base", resolve_adapters([Adapter(**each)]))
        for each in ({"path": first}, {"path": copy}, *others)
    ]
    assert digests[0] == digests[1] and len({*digests, "base"}) == len(digests)
    assert digest_with("base", []) == "base"
