"""The names in LoRA files, as diffusers, PEFT, ComfyUI, kohya and lightx2v write them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from mstar.checkpoint.weight_files import CheckpointError
from mstar.config.schema import Adapter

# By a name's ending: its role, and the ending of the weight that it changes.
ENDINGS = {
    r"lora_A(\.default)?\.weight|lora[._]down\.weight": ("down", "weight"),
    r"lora_B(\.default)?\.weight|lora[._]up\.weight": ("up", "weight"),
    r"alpha": ("alpha", "weight"),
    r"diff": ("diff", "weight"),
    r"diff_b": ("diff", "bias"),
    r"diff_m": ("diff", "scale_shift_table"),
}
# From here on, names have underscores for dots, as kohya's do.
OF_THE_DENOISER = re.compile(
    r"(base_model_model_)?((model_)?diffusion_model_|lora_unet_|transformer_(?!2_)|unet_)?"
)
OF_OTHER_PARTS = {
    "transformer_2": r"transformer_2_",
    "text_encoder_2": r"text_encoder_2_|lora_te2_",
    "text_encoder": r"text_encoder_|lora_te1?_",
}
# The names of Wan's own repository, and diffusers' for them.
RENAMED = {
    r"_attn_([qkv])_(weight|bias)": r"_attn_to_\1_\2",
    r"_attn_o_": "_attn_to_out_0_",
    r"_attn_([kv])_img": r"_attn_add_\1_proj",
    r"norm_k_img": "norm_added_k",
    r"_self_attn_": "_attn1_",
    r"_cross_attn_": "_attn2_",
    r"_ffn_0_": "_ffn_net_0_proj_",
    r"_ffn_2_": "_ffn_net_2_",
    r"_norm3_": "_norm2_",
    r"_modulation_weight": "_scale_shift_table",
    r"^head_head_": "proj_out_",
    r"^head_scale": "scale",
    r"^(text|time)_embedding_0_": r"condition_embedder_\1_embedder_linear_1_",
    r"^(text|time)_embedding_2_": r"condition_embedder_\1_embedder_linear_2_",
    r"^time_projection_1_": "condition_embedder_time_proj_",
    **{
        f"^img_emb_proj_{index}_": f"condition_embedder_image_embedder_{name}_"
        for index, name in ((0, "norm1"), (1, "ff_net_0_proj"), (3, "ff_net_2"), (4, "norm2"))
    },
}


def place_tensors(
    adapter: Adapter,
    names: Collection[str],
    part: str,
    keys: Iterable[str],
    parts: Sequence[str],
    denoisers: Sequence[str],
) -> dict[str, dict[str, str]]:
    """Return, for each of the `keys` of `part` that the adapter changes, its tensors' `names` by their role.

    Raises `CheckpointError` unless each tensor is placed here, or belongs to another of `parts`.
    """
    if adapter.target not in (None, *denoisers):
        raise CheckpointError(f"adapters: the target {adapter.target!r} is not one of {', '.join(denoisers)}")
    has_second = any(name.startswith("transformer_2.") for name in names)
    targets = [adapter.target] if adapter.target else denoisers[:1] if has_second else denoisers
    known = {key.replace(".", "_"): key for key in keys}
    updates: dict[str, dict[str, str]] = defaultdict(dict)
    unplaced = []
    for name in names:
        owners, rest = _owners_of(name, targets)
        if part not in owners and set(owners) <= set(parts):
            continue
        role, spellings = _meaning_of(name, rest)
        key = next((known[each] for each in spellings if each in known), None)
        if part in owners and key and role not in updates[key]:
            updates[key][role] = name
        else:
            unplaced.append(name)
    for roles in updates.values():
        unplaced += roles.values() if roles.keys() - {"diff"} and not {"down", "up"} <= roles.keys() else ()
    if unplaced or not names:
        found = (
            f"{len(unplaced)} of its {len(names)} tensors, such as {min(unplaced)}, find"
            if names
            else "it is empty, so it finds"
        )
        raise CheckpointError(
            f"adapters: {adapter.path}: {found} no place in {part or 'the model'}; it is for another model, "
            "of another kind than LoRA, or has names that only diffusers' load_lora_weights() converts"
        )
    return dict(updates)


def _owners_of(name: str, targets: Sequence[str]) -> tuple[Sequence[str], list[str]]:
    """Return the parts that a tensor is for, and how its name may go on past the prefix that says so."""
    flat = name.replace(".", "_")
    for part, prefix in OF_OTHER_PARTS.items():
        if found := re.match(prefix, flat):
            rest = flat[found.end() :]
            return [part], [
                rest,
                rest.removeprefix("text_model_"),
            ]  # which transformers has dropped from CLIP
    found = OF_THE_DENOISER.match(flat)
    assert found
    # What seems to be the prefix may belong to the name, as in `transformer_blocks`.
    return targets, [flat[found.end() :], flat.removeprefix("base_model_model_")]


def _meaning_of(name: str, rests: Sequence[str]) -> tuple[str, list[str]]:
    for pattern, (role, ending) in ENDINGS.items():
        if found := re.search(rf"\.({pattern})$", name):
            spellings = [f"{rest[: -len(found[0])]}_{ending}" for rest in rests]
            renamed = spellings[0]
            for old, new in RENAMED.items():
                renamed = re.sub(old, new, renamed)
            return role, [*spellings, renamed]
    return "", []


class Settings(NamedTuple):
    """What PEFT's config says of the updates' sizes."""

    alpha: float | None
    alphas: Mapping[str, float]  # by a pattern for the end of a module's name
    is_rank_stabilised: bool

    @classmethod
    def of(cls, config: Mapping[str, Any], part: str, file: Path) -> Self:
        """diffusers puts a part's name before each key, and calls either expert `transformer`."""
        values = dict(config)
        for prefix in f"{part.removesuffix('_2')}.", f"{part}.":
            values |= {
                key.removeprefix(prefix): value for key, value in config.items() if key.startswith(prefix)
            }
        if values.get("use_dora") or values.get("fan_in_fan_out"):
            raise CheckpointError(
                f"adapters: {file} uses DoRA or fan_in_fan_out, and only plain LoRA is served"
            )
        return cls(
            values.get("lora_alpha"), values.get("alpha_pattern") or {}, bool(values.get("use_rslora"))
        )

    def factor(self, module: str, rank: int, alpha: float | None) -> float:
        """`alpha` is the module's own tensor, if it has one."""
        matching = (value for end, value in self.alphas.items() if re.fullmatch(rf"(.*\.)?({end})", module))
        alpha = next(matching, self.alpha) if alpha is None else alpha
        return 1.0 if alpha is None else alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)
