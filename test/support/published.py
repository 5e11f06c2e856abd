"""`python -m test.support.published [FAMILY]` measures the published checkpoints, for the package to ship."""

import json
import sys
import tempfile
from pathlib import Path

from mstar.config import DeploymentConfig
from mstar.models.cosmos3.published import ARCHITECTURES, PROFILES
from mstar.models.measuring.__main__ import measure
from mstar.models.wan import published as wan
from test.support import cosmos3, pipelines

DTYPES = {16: "bfloat16", 32: "float32"}


def configs_of(name, folder, **transformer):
    """The tiny checkpoint, with the configs of that one."""
    architecture = ARCHITECTURES[name]
    changes = {
        "transformer/config.json": architecture.transformer.model_dump(mode="json") | transformer,
        "vae/config.json": architecture.vae.model_dump(mode="json", exclude_none=True),
        "sound_tokenizer/config.json": architecture.sound.model_dump(mode="json"),
    }
    return cosmos3.edited_checkpoint(folder, changes)


def profile_of(folder, dtype):
    fields = cosmos3.deployment(folder, dtype=dtype, model_kwargs={"enable_guardrail": False})
    fields["node_groups"][1]["node_names"].append("audio_decoder")
    return measure(DeploymentConfig.model_validate(fields))


def wan_configs_of(name, folder):
    architecture = wan.ARCHITECTURES[name]
    tiny = "wan_image" if architecture.clip else "wan_experts"
    changes = {
        "model_index.json": architecture.pipeline.model_dump(by_alias=True),
        "vae/config.json": architecture.vae.model_dump(mode="json"),
        "text_encoder/config.json": architecture.text.model_dump(),
        **{
            f"{each}/config.json": architecture.transformer.model_dump(mode="json")
            for each in architecture.experts
        },
    }
    vae, transformer = changes["vae/config.json"], changes["transformer/config.json"]
    vae |= {
        "out_channels": vae["in_channels"],
        "latents_mean": [0] * vae["z_dim"],
        "latents_std": [1] * vae["z_dim"],
    }
    transformer |= {"out_channels": vae["z_dim"]}
    if architecture.clip:
        transformer |= {"added_kv_proj_dim": architecture.transformer.hidden}
        changes["image_encoder/config.json"] = architecture.clip.model_dump()
    return pipelines.edited(tiny, folder, changes)


def wan_profile_of(folder, dtype):
    return measure(DeploymentConfig.model_validate(pipelines.deployment(folder, "wan", dtype=dtype)))


def write(file, names, sizes, configs_of, profile_of):
    profiles = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            for bits in sizes:
                quantities = profile_of(configs_of(name, Path(scratch)), DTYPES[bits]).items()
                lines = ",\n".join(f'  "{quantity}": {json.dumps(terms)}' for quantity, terms in quantities)
                profiles.append(f'"{name}, {bits} bits": {{\n{lines}\n}}')
    file.write_text("{\n" + ",\n".join(profiles) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1:] != ["wan"]:
        write(PROFILES, ARCHITECTURES, DTYPES, configs_of, profile_of)
    if sys.argv[1:] != ["cosmos3"]:
        write(wan.PROFILES, wan.ARCHITECTURES, [16], wan_configs_of, wan_profile_of)
