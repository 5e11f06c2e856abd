"""The names that Wan, Flux and SDXL have in their makers' code, which LoRA trainers keep, and diffusers'.

All names here have underscores for dots, as kohya's do.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# Given the rows of the original's matrix and of diffusers', it says which of the first make the second.
Rows = Callable[[int, int], Sequence[int]]


class Target(NamedTuple):
    name: str
    rows: Rows = lambda total, _: range(total)


WAN = {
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
FLUX = {
    r"^double_blocks_": "transformer_blocks_",
    r"^single_blocks_": "single_transformer_blocks_",
    r"_img_attn_proj_": "_attn_to_out_0_",
    r"_txt_attn_proj_": "_attn_to_add_out_",
    r"_img_mlp_": "_ff_net_",
    r"_txt_mlp_": "_ff_context_net_",
    r"_net_0_": "_net_0_proj_",
    r"_img_mod_lin_": "_norm1_linear_",
    r"_txt_mod_lin_": "_norm1_context_linear_",
    r"_modulation_lin_": "_norm_linear_",
    r"_linear2_": "_proj_out_",
    r"^img_in_": "x_embedder_",
    r"^txt_in_": "context_embedder_",
    r"^time_in_": "time_text_embed_timestep_embedder_",
    r"^vector_in_": "time_text_embed_text_embedder_",
    r"^guidance_in_": "time_text_embed_guidance_embedder_",
    r"_in_layer_": "_linear_1_",
    r"_out_layer_": "_linear_2_",
    r"^final_layer_linear_": "proj_out_",
}
# Its blocks are numbered straight through, three to a resolution.
SDXL = {
    r"^input_blocks_0_0_": "conv_in_",
    r"^out_2_": "conv_out_",
    r"^time_embed_0_": "time_embedding_linear_1_",
    r"^time_embed_2_": "time_embedding_linear_2_",
    r"^label_emb_0_0_": "add_embedding_linear_1_",
    r"^label_emb_0_2_": "add_embedding_linear_2_",
    **{f"^input_blocks_{3 * n + 3}_0_op_": f"down_blocks_{n}_downsamplers_0_conv_" for n in range(3)},
    **{f"^output_blocks_{3 * n + 2}_[12]_conv_": f"up_blocks_{n}_upsamplers_0_conv_" for n in range(3)},
    **{
        f"^{theirs}_blocks_{first + n}_{index}_": f"{ours}_blocks_{n // 3}_{kind}_{n % 3}_"
        for theirs, ours, first in (("input", "down", 1), ("output", "up", 0))
        for index, kind in enumerate(("resnets", "attentions"))
        for n in range(12)
    },
    r"^middle_block_0_": "mid_block_resnets_0_",
    r"^middle_block_1_": "mid_block_attentions_0_",
    r"^middle_block_2_": "mid_block_resnets_1_",
    r"_in_layers_2_": "_conv1_",
    r"_out_layers_3_": "_conv2_",
    r"_emb_layers_1_": "_time_emb_proj_",
    r"_skip_connection_": "_conv_shortcut_",
}


def _stacked(*names: str) -> list[Target]:
    """All but the last have one height."""

    def nth(index: int) -> Rows:
        return lambda _, count: range(index * count, (index + 1) * count)

    last = Target(names[-1], lambda total, count: range(total - count, total))
    return [*(Target(name, nth(index)) for index, name in enumerate(names[:-1])), last]


# Flux's matrices that diffusers has cut up or reordered.
REARRANGED = {
    "_img_attn_qkv_": _stacked("_attn_to_q_", "_attn_to_k_", "_attn_to_v_"),
    "_txt_attn_qkv_": _stacked("_attn_add_q_proj_", "_attn_add_k_proj_", "_attn_add_v_proj_"),
    "_linear1_": _stacked("_attn_to_q_", "_attn_to_k_", "_attn_to_v_", "_proj_mlp_"),
    # Its shift comes before its scale.
    "final_layer_adaLN_modulation_1_": [
        Target("norm_out_linear_", lambda total, _: [*range(total // 2, total), *range(total // 2)])
    ],
}


def readings_of(name: str) -> Iterator[list[Target]]:
    """Yield, for each of the three models, the weights of diffusers that `name` would stand for."""
    for table in WAN, FLUX, SDXL:
        renamed = name
        for old, new in table.items():
            renamed = re.sub(old, new, renamed)
        old = next((each for each in REARRANGED if each in renamed), "")
        targets = REARRANGED.get(old, [Target("")])
        yield [each._replace(name=renamed.replace(old, each.name)) for each in targets]
