"""The half that runs on each rank. `python -m examples.two_experts.nodes FOLDER` writes random weights."""

import json
import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler
from safetensors.torch import save_file
from torch import Tensor, nn

from examples.two_experts.model import BOUNDARY, STEM, Request
from mstar.layers.attention import Heads
from mstar.layers.linear import Linear
from mstar.layers.weights import Weights
from mstar.models import NodeContext, RequestState, step
from mstar.models.diffusion.denoiser import Denoiser, Denoising
from mstar.models.diffusion.node import DiffusionNode
from mstar.models.diffusion.sequence import SequenceShard
from mstar.models.loading import open_weights

HIDDEN, FEATURES = 48, 64  # a token is 2 x 2 latents of 16 channels


class TextEncoder(DiffusionNode):
    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        self.table = open_weights(context, "text_encoder").whole("table", 256, HIDDEN)

    @step
    def encode(self, state: RequestState, ids: list[int]) -> Tensor:
        return self.table[torch.tensor(ids, device=self.context.device)]


class Block(nn.Module):
    def __init__(self, weights: Weights, name: str, heads: Heads) -> None:
        super().__init__()
        self.own, self.cross = (
            heads.load_projection(weights, HIDDEN, *(f"{name}.{kind}.{part}" for part in "qkv"), bias=False)
            for kind in ("own", "cross")
        )
        self.output = heads.load_output(weights, HIDDEN, f"{name}.output", bias=False)

    def forward(self, x: Tensor, text: Tensor, heads: Heads, sizes: list[int]) -> Tensor:
        among_tokens = heads.attend(*heads.to_own_heads(*heads.split(self.own(x)), sizes), heads.own)
        (q, _, _), (_, k, v) = heads.split(self.cross(x)), heads.split(self.cross(text))
        to_text = heads.attend(
            q, k, v, heads.projected
        )  # every rank has all the text, so nothing is exchanged
        return x + self.output(heads.to_own_tokens(among_tokens, sizes) + to_text.flatten(1))


class Expert(nn.Module):
    def __init__(self, weights: Weights, layers: int, heads: Heads) -> None:
        super().__init__()
        self.into = Linear.whole(weights, "into", FEATURES + 4, HIDDEN, bias=False)
        self.blocks = nn.ModuleList(Block(weights, f"blocks.{at}", heads) for at in range(layers))
        self.out_of = Linear.whole(weights, "out_of", HIDDEN, FEATURES, bias=False)


class Dit(Denoiser[Request]):
    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        config = self.model.architecture.transformer
        self.heads = Heads(
            config.heads, config.heads, config.head_dim, context.tp, context.sp, context.device
        )
        self.experts = [
            Expert(open_weights(context, folder), config.layers, self.heads)
            for folder in ("transformer", "transformer_2")
        ]

    def condition(self, prompt: Tensor, sequence: SequenceShard) -> tuple[Tensor, ...]:
        return tuple(
            x.to(self.context.device, self.context.dtype) for x in (prompt, sequence.positions().cos())
        )

    def predict(self, denoising: Denoising[Request], x: Tensor, prompt: tuple[Tensor, ...]) -> Tensor:
        (text, positions), timestep = prompt, denoising.sampler.timesteps[denoising.sampler.done]
        expert = self.experts[timestep < BOUNDARY]
        x = expert.into(torch.cat([x, positions, x.new_full((len(x), 1), timestep / 1000)], 1))
        for block in expert.blocks:
            x = block(x, text, self.heads, denoising.sequence.sizes)
        return expert.out_of(x)

    def warm_up_prompt(self) -> Tensor:
        return torch.zeros(1, HIDDEN)


def write_checkpoint(folder: Path) -> None:
    torch.manual_seed(0)
    AutoencoderKLWan(base_dim=8, num_res_blocks=1).save_pretrained(folder / "vae")
    UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True).save_pretrained(
        folder / "scheduler"
    )
    parts = [*(f"{kind}.{part}" for kind in ("own", "cross") for part in "qkv"), "output"]
    expert = {f"blocks.{at}.{part}.weight": (HIDDEN, HIDDEN) for at in range(2) for part in parts}
    expert |= {"into.weight": (HIDDEN, FEATURES + 4), "out_of.weight": (FEATURES, HIDDEN)}
    for name, shapes in (
        ("transformer", expert),
        ("transformer_2", expert),
        ("text_encoder", {"table": (256, HIDDEN)}),
    ):
        (folder / name).mkdir()
        tensors = {key: torch.randn(shape) / shape[1] ** 0.5 for key, shape in shapes.items()}
        save_file(tensors, folder / name / f"{STEM}.safetensors")
    (folder / "transformer/config.json").write_text(json.dumps({"heads": 6, "head_dim": 8, "layers": 2}))


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]))
