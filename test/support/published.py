"""`python -m test.support.published` measures the published checkpoints' shapes, for the package to ship."""

import json
import tempfile
from pathlib import Path

from mstar.config import DeploymentConfig
from mstar.models.cosmos3.published import ARCHITECTURES, PROFILES
from mstar.models.measuring.__main__ import measure
from test.support import cosmos3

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


if __name__ == "__main__":
    profiles = []
    for name in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as scratch:
            for bits, dtype in DTYPES.items():
                quantities = profile_of(configs_of(name, Path(scratch)), dtype).items()
                lines = ",\n".join(f'  "{quantity}": {json.dumps(terms)}' for quantity, terms in quantities)
                profiles.append(f'"{name}, {bits} bits": {{\n{lines}\n}}')
    PROFILES.write_text("{\n" + ",\n".join(profiles) + "\n}\n")
