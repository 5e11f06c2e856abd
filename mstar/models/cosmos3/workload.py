"""Cosmos3's `Workload`: a denoising step's arithmetic and traffic. A test holds both to real runs."""

from collections.abc import Hashable
from typing import Any, cast

from mstar.mesh import HeadShare, share
from mstar.models.cosmos3.activations import CACHE_TENSORS, FLOAT, SAMPLER_TENSORS
from mstar.models.cosmos3.architecture import Shapes
from mstar.models.cosmos3.memory import Clip
from mstar.models.memory import Place, ShapeFlags
from mstar.models.workload import Mesh, StepWork, Workload


class Cosmos3Workload(Workload):
    def __init__(self, shapes: Shapes, itemsize: int) -> None:
        super().__init__(["dit"])
        self._shapes, self._itemsize = shapes, itemsize

    def meshes(self, ranks: int, shape: Hashable) -> list[Mesh]:
        return [
            Mesh(cfg, ranks // (cfg * tp), tp)
            for cfg in range(1, len(cast(Clip, shape).prompts) + 1)
            for tp in range(1, ranks + 1)
            if ranks % (cfg * tp) == 0
        ]

    def node_groups(self, mesh: Mesh, replicas: int) -> list[dict[str, Any]]:
        """Every rank decodes, so the decode takes the same time on each mesh, and `step` leaves it out."""
        firsts = list(range(0, replicas * mesh.size, mesh.size))
        return [
            mesh.entry(["dit"], replicas),
            Mesh(1, mesh.size, 1).entry(["vae_decoder"], replicas),
            {"node_names": ["vae_encoder"], "ranks": firsts},
        ]

    def request_defaults(self, flags: ShapeFlags) -> dict[str, Any]:
        is_image = flags.frames == 1
        fields = {"size": flags.size, "num_frames": None if is_image else flags.frames}
        given = {name: value for name, value in fields.items() if value}
        return {"image" if is_image else "video": given} if given else {}

    def step(self, shape: Clip, place: Place) -> StepWork:
        config, itemsize = self._shapes.transformer, self._itemsize
        hidden, head_dim, layers = config.hidden_size, config.head_dim, config.num_hidden_layers
        whole = HeadShare.whole(config.num_attention_heads, config.num_key_value_heads)
        projected = whole.part(place.tp_size, place.tp_rank)
        parts = [projected.part(place.sp_size, row) for row in range(place.sp_size)]
        own_heads = parts.pop(place.sp_rank)
        tokens = shape.tokens(self._shapes)
        own = len(share(range(tokens), place.sp_size, place.sp_rank))
        prompts = shape.prompts[place.cfg_rank :: place.cfg_size]
        blocks = len(prompts) * layers

        columns = len(share(range(config.intermediate_size), place.tp_size, place.tp_rank))
        width = 2 * head_dim * (len(projected.queries) + len(projected.kv))
        width += (3 if config.hidden_act == "silu" else 2) * columns
        keys = sum(tokens + prompt for prompt in prompts)
        flops = 2 * blocks * own * hidden * width
        flops += 4 * len(prompts) * own * hidden * config.patch_features  # into the blocks and out of them
        flops += 4 * layers * tokens * keys * len(own_heads.queries) * head_dim

        # An all-reduce in a ring sends all but a rank's own part twice. A block has two.
        reduced = 4 * blocks * own * hidden * (place.tp_size - 1) // place.tp_size
        to_heads = own * sum(len(each.queries) + 2 * len(each.kv) for each in parts)
        to_tokens = (tokens - own) * len(own_heads.queries)
        patches = own * config.patch_features
        history = 1 if self._shapes.pipeline.distilled_sigmas else SAMPLER_TENSORS
        history += CACHE_TENSORS * shape.caches_steps
        snapshot = place.is_in_first_sp_group * len(parts) * history * patches * FLOAT
        return StepWork(
            flops,
            {
                "tp": itemsize * reduced,
                "sp": itemsize * blocks * head_dim * (to_heads + to_tokens) + snapshot,
                "cfg": itemsize * patches * len(prompts) * (place.cfg_size - 1),
            },
        )
