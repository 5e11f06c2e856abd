"""A video family in Wan's shape: a text encoder, cross-attention and two experts. This half has no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from mstar.mesh import HeadShare
from mstar.models import WeightSet
from mstar.models.diffusion.architecture import Architecture, read_part, read_vae
from mstar.models.diffusion.flow import Flow
from mstar.models.diffusion.media_request import Number
from mstar.models.diffusion.model import DiffusionModel
from mstar.models.diffusion.request import DiffusionRequest

BOUNDARY = 875  # the first expert runs down to this timestep
STEM = "diffusion_pytorch_model"


class TransformerConfig(BaseModel):
    heads: int
    head_dim: int
    layers: int


@dataclass(frozen=True)
class Configs(Architecture):
    transformer: TransformerConfig

    @property
    def heads(self) -> HeadShare:
        return HeadShare.whole(self.transformer.heads, self.transformer.heads)

    @property
    def patch_size(self) -> int:
        return 2


class Request(DiffusionRequest):
    guidance_scale_2: Number[float] = 3.0  # of the second expert

    def guidance_at(self, timestep: float) -> float:
        return super().guidance_at(timestep) if timestep >= BOUNDARY else self.guidance_scale_2


class TextEncoderFlow(Flow[Request]):
    async def encode_prompts(self) -> list[object]:
        return [await self.session.call("text_encoder", "encode", ids=ids) for ids in self.job.prompt_ids]


class TwoExperts(DiffusionModel[Request, Configs]):
    nodes: ClassVar = {
        **DiffusionModel.nodes,
        "text_encoder": "examples.two_experts.nodes:TextEncoder",
        "dit": "examples.two_experts.nodes:Dit",
    }
    small_files = ("*/config.json", "scheduler/scheduler_config.json")
    request_type = Request
    flow_type = TextEncoderFlow

    def read_architecture(self, folder: Path) -> Configs:
        return Configs(read_vae(folder), read_part(folder / "transformer/config.json", "", TransformerConfig))

    def weight_sets(self, folder: Path) -> dict[str, list[WeightSet]]:
        experts = [WeightSet("transformer", STEM), WeightSet("transformer_2", STEM)]
        return super().weight_sets(folder) | {
            "dit": experts,
            "text_encoder": [WeightSet("text_encoder", STEM)],
        }

    def recipe(self, asked: Request, section: Request, top: Request) -> Request:
        video = Request(width=64, height=48, num_frames=9, fps=16, num_inference_steps=8, flow_shift=12)
        return video.replace(num_frames=1, output_format="png") if asked.kind == "image" else video

    def open_tokenizer(self, folder: Path) -> None:
        """Its tokens are bytes, so there is nothing to read."""

    def tokenize(self, request: Request, *, negative: bool) -> list[int]:
        return [*(request.negative_prompt if negative else request.prompt).encode(), 0]
