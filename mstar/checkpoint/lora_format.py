"""The names in LoRA files, as diffusers, PEFT, ComfyUI, kohya and lightx2v write them."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from mstar.checkpoint.original_names import Rows, Target, readings_of
from mstar.checkpoint.weight_files import CheckpointError
from mstar.config.schema import Adapter

# By a name's ending: its role, and the ending of the weight that it changes.
ENDINGS = {
    r"lora_A(\.default)?\.weight|lora(_linear_layer)?[._]down\.weight": ("down", "weight"),
    r"lora_B(\.default)?\.weight|lora(_linear_layer)?[._]up\.weight": ("up", "weight"),
    r"alpha": ("alpha", "weight"),
    r"diff": ("diff", "weight"),
    r"diff_b": ("diff", "bias"),
    r"diff_m": ("diff", "scale_shift_table"),
}
OF_A_PROCESSOR = re.compile(r"\.processor\.(to_(?:[qkv]|out))_lora\.")  # as diffusers' first LoRAs have it
# From here on, names have underscores for dots, as kohya's do.
OF_THE_DENOISER = re.compile(
    r"(base_model_model_)?((model_)?diffusion_model_|lora_unet_|lora_transformer_|transformer_(?!2_)|unet_)?"
)
OF_OTHER_PARTS = {
    "transformer_2": r"transformer_2_",
    "text_encoder_3": r"text_encoder_3_|lora_te3_|text_encoders_t5xxl_transformer_",
    "text_encoder_2": r"text_encoder_2_|lora_te2_|text_encoders_clip_g_transformer_",
    "text_encoder": r"text_encoder_|lora_te1?_|text_encoders_clip_l_transformer_",
}


class Update(NamedTuple):
    """What an adapter holds for one weight."""

    names: dict[str, str]  # of its tensors, by their role
    rows: Rows


def place_tensors(
    adapter: Adapter,
    names: Collection[str],
    part: str,
    keys: Iterable[str],
    parts: Sequence[str],
    denoisers: Sequence[str],
) -> dict[str, Update]:
    """Return an update, out of the tensors with `names`, for each of the `keys` of `part` that they change.

    Raises `CheckpointError` unless each tensor is placed here, or belongs to another of `parts`.
    """
    if adapter.target not in (None, *denoisers):
        raise CheckpointError(f"adapters: the target {adapter.target!r} is not one of {', '.join(denoisers)}")
    has_second = any(name.startswith("transformer_2.") for name in names)
    targets = [adapter.target] if adapter.target else denoisers[:1] if has_second else denoisers
    known = {key.replace(".", "_"): key for key in keys}
    updates: dict[str, Update] = {}
    unplaced = set()
    for name in names:
        plain = OF_A_PROCESSOR.sub(lambda found: f".{found[1].replace('out', 'out.0')}.lora.", name)
        owners, rest = _owners_of(plain, targets, parts)
        if part not in owners and set(owners) <= set(parts):
            continue
        role, readings = _meaning_of(plain, rest)
        found = next((each for each in readings if all(target.name in known for target in each)), [])
        if part not in owners or not found:
            unplaced.add(name)
            continue
        for target in found:
            update = updates.setdefault(known[target.name], Update({}, target.rows))
            if update.names.setdefault(role, name) != name:  # another tensor has that place
                unplaced.add(name)
    for roles, _ in updates.values():
        if roles.keys() - {"diff"} and not {"down", "up"} <= roles.keys():
            unplaced.update(roles.values())
    if unplaced or not names:
        count = (
            f"{len(unplaced)} of its {len(names)} tensors, such as {min(unplaced)}, find"
            if names
            else "it is empty, so it finds"
        )
        raise CheckpointError(
            f"adapters: {adapter.path}: {count} no place in {part or 'the model'}; it is for another model, "
            "of another kind than LoRA, or has unknown names. If diffusers loads it, serve what fuse_lora() "
            "and save_pretrained make of it"
        )
    return updates


def _owners_of(name: str, targets: Sequence[str], parts: Sequence[str]) -> tuple[Sequence[str], list[str]]:
    """Return the parts that a tensor is for, and how its name may go on past the prefix that says so."""
    flat = name.replace(".", "_")
    for part, prefix in OF_OTHER_PARTS.items():
        if found := re.match(prefix, flat):
            rest = flat[found.end() :]
            part = part if part in parts else part.replace("_3", "_2")  # Flux's T5, which trainers call third
            # transformers has dropped that level from one class of CLIP.
            return [part], [rest, rest.removeprefix("text_model_")]
    found = OF_THE_DENOISER.match(flat)
    assert found
    # What seems to be the prefix may belong to the name, as in `transformer_blocks`.
    return targets, [flat[found.end() :], flat.removeprefix("base_model_model_")]


def _meaning_of(name: str, rests: Sequence[str]) -> tuple[str, Iterable[list[Target]]]:
    """Return a tensor's role, and each set of weights that it may be for."""
    for pattern, (role, ending) in ENDINGS.items():
        if found := re.search(rf"\.({pattern})$", name):
            spellings = [f"{rest[: -len(found[0])]}_{ending}" for rest in rests]
            return role, itertools.chain(([Target(each)] for each in spellings), readings_of(spellings[0]))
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
