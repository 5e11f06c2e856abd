"""LoRAs and FP8 checkpoints for the tests, each with a plain checkpoint that holds the same weights."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK, ALPHA = 4, 2.0
IN_BLOCKS = r"(blocks|layers)\.\d+\..*(attn|ffn|mlp).*\.weight"
NVIDIAS_POLICY = {"first_steps": {"count": 3}, "last_steps": {"count": 3}, "overlap": "a16"}


def weights_file(folder, part="transformer"):
    (file,) = (Path(folder) / part).glob("*.safetensors")
    return file


def matrices(folder, part="transformer", pattern=IN_BLOCKS):
    tensors = load_file(weights_file(folder, part))
    return {key: each for key, each in tensors.items() if each.ndim == 2 and re.search(pattern, key)}


def random_lora(folder, part="transformer", pattern=IN_BLOCKS, seed=0):
    """A and B for each module. B A is about as large as the weight, so that it shows."""
    generator = torch.Generator().manual_seed(seed)
    return {
        key.removesuffix(".weight"): (
            torch.randn(RANK, each.size(1), generator=generator) * each.float().std(),
            torch.randn(each.size(0), RANK, generator=generator) / RANK**0.5,
        )
        for key, each in matrices(folder, part, pattern).items()
    }


def save_lora(file, lora, down="transformer.{}.lora_A.weight", up="transformer.{}.lora_B.weight", **more):
    tensors = {
        form.format(name): pair[at] for name, pair in lora.items() for at, form in enumerate((down, up))
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors | more.get("tensors", {}), file, more.get("metadata"))
    return str(file)


def updates_of(lora, factor=1.0):
    return {f"{name}.weight": factor * up @ down for name, (down, up) in lora.items()}


def merged(source, folder, **updates_by_part):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for part, updates in updates_by_part.items():
        tensors = load_file(file := weights_file(folder, part.replace("root", "")))
        for key, update in updates.items():
            tensors[key] = (tensors[key].float() + update).to(tensors[key].dtype)
        save_file(tensors, file, {"format": "pt"})
    return folder


def in_fp8(weight, *, by_row):
    scale = (weight.float().abs().amax(1, keepdim=True) if by_row else weight.float().abs().max()) / 448
    return (weight / scale).to(torch.float8_e4m3fn), scale


def widened(source, folder, part="transformer", *, by_row, pattern=IN_BLOCKS):
    """With the values that the blocks' matrices have once they have been rounded to FP8."""
    updates = {}
    for key, weight in matrices(source, part, pattern).items():
        values, scale = in_fp8(weight, by_row=by_row)
        updates[key] = values.float() * scale - weight
    return merged(source, folder, **{part or "root": updates})


def fp8_checkpoint(source, folder, **stated):
    """As ModelOpt writes it. The scales are in another shard than their weights, as some of NVIDIA's are."""
    rounded = {key: in_fp8(each, by_row=False) for key, each in matrices(source).items()}
    tensors = load_file(file := weights_file(shutil.copytree(source, folder)))
    shards = {
        "weights.safetensors": tensors | {key: values for key, (values, _) in rounded.items()},
        "scales.safetensors": {f"{key}_scale": scale for key, (_, scale) in rounded.items()}
        | {key.replace(".weight", ".input_scale"): torch.tensor(0.03) for key in rounded},
    }
    file.unlink()
    for name, content in shards.items():
        save_file(content, file.with_name(name))
    index = {"weight_map": {key: name for name, content in shards.items() for key in content}}
    file.with_name(f"{file.name}.index.json").write_text(json.dumps(index))
    config = json.loads(file.with_name("config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"} | stated
    file.with_name("config.json").write_text(json.dumps(config))
    return folder
