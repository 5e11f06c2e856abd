"""A Cosmos3 checkpoint with random weights in Nano's shapes, but two layers and a tiny vocabulary."""

import shutil

from filelock import FileLock

from mstar.models.cosmos3.architecture import TransformerConfig

NANO = TransformerConfig()
RECIPE = {
    "layers": 2,
    "hidden": NANO.hidden_size,
    "heads": NANO.num_attention_heads,
    "kv_heads": NANO.num_key_value_heads,
    "head_dim": NANO.head_dim,
    "bf16": True,
    "published_rope": True,
    "published_vae": True,
}


def checkpoint(folder, device):
    """The first process to ask builds it, and the others wait. On the CPU it is the tiny one."""
    with FileLock(folder.with_suffix(".lock"), timeout=180):
        if not folder.exists():
            import torch

            from mstar.models.cosmos3.tiny import build

            draft = folder.with_suffix(".partial")  # a builder that is killed must not leave half of one
            shutil.rmtree(draft, ignore_errors=True)
            build(draft, device=device, **({} if device == "cpu" else RECIPE))
            draft.rename(folder)
            torch.cuda.empty_cache()
    return folder
