"""The configs of a Wan checkpoint in diffusers' layout. Missing keys take diffusers' defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, PositiveInt

from mstar.config import ConfigError
from mstar.mesh import HeadShare
from mstar.models.checkpoint import INDEXES
from mstar.models.diffusion.architecture import Architecture, SchedulerConfig, read_part, read_vae
from mstar.models.diffusion.vae.config import FRAMES_PER_LATENT

PIPELINES = ("WanPipeline", "WanImageToVideoPipeline")
PARTS = ("transformer", "transformer_2", "vae", "text_encoder", "image_encoder")
SMALL_FILES = (
    "model_index.json",
    "scheduler/scheduler_config.json",
    "tokenizer/tokenizer.json",
    "image_processor/preprocessor_config.json",
    *(f"{part}/{name}" for part in PARTS for name in ("config.json", INDEXES)),
)
TEXT_TOKENS = 512


class PipelineConfig(BaseModel):
    class_name: Literal["WanPipeline", "WanImageToVideoPipeline"] = Field("WanPipeline", alias="_class_name")
    boundary_ratio: float | None = None  # of the timesteps, below which the second expert runs
    expand_timesteps: bool = False  # a picture is then a clean first frame, and not further channels


class Scheduler(SchedulerConfig):
    class_name: Literal["UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler"] = Field(
        alias="_class_name"
    )
    num_train_timesteps: Literal[1000] = 1000


class TransformerConfig(BaseModel):
    patch_size: tuple[Literal[1], Literal[2], Literal[2]] = (1, 2, 2)
    num_attention_heads: PositiveInt = 40
    attention_head_dim: PositiveInt = 128
    in_channels: int = 16
    text_dim: int = 4096
    freq_dim: int = 256
    ffn_dim: int = 13824
    num_layers: int = 40
    cross_attn_norm: Literal[True] = True
    eps: float = 1e-6
    image_dim: int | None = None  # the width of CLIP's tokens, where it attends to them
    pos_embed_seq_len: int | None = None  # their count, where they are of the first and the last frame
    rope_max_seq_len: int = 1024

    @property
    def hidden(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


class TextConfig(BaseModel):
    """The sizes of the text encoder, which are UMT5-XXL's."""

    model_type: Literal["umt5"] = "umt5"
    vocab_size: int = 256384
    d_model: int = 4096
    d_kv: int = 64
    d_ff: int = 10240
    num_layers: int = 24
    num_heads: int = 64


class ClipConfig(BaseModel):
    """The sizes of the image encoder, which are those of CLIP's ViT-H/14."""

    hidden_size: int = 1280
    intermediate_size: int = 5120
    num_hidden_layers: int = 32
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 14

    @property
    def tokens(self) -> int:
        return 1 + (self.image_size // self.patch_size) ** 2


@dataclass(frozen=True)
class WanArchitecture(Architecture):
    pipeline: PipelineConfig
    transformer: TransformerConfig
    text: TextConfig
    clip: ClipConfig | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        def transformer_in(name: str) -> TransformerConfig:
            return read_part(folder / name / "config.json", "WanTransformer3DModel", TransformerConfig)

        pipeline, transformer = (
            read_part(folder / "model_index.json", "Wan", PipelineConfig),
            transformer_in("transformer"),
        )
        read_part(folder / "scheduler/scheduler_config.json", "", Scheduler)
        text = read_part(folder / "text_encoder/config.json", "", TextConfig)
        clip = (
            read_part(folder / "image_encoder/config.json", "", ClipConfig) if transformer.image_dim else None
        )
        found = cls(read_vae(folder), pipeline, transformer, text, clip)
        if found.given_channels not in (0, FRAMES_PER_LATENT + found.vae.z_dim):
            raise ConfigError(
                f"checkpoint: a transformer with {transformer.in_channels} input channels, for latents of "
                f"{found.vae.z_dim}, is neither for text nor for a picture; try `model: diffusers`"
            )
        if any(transformer_in(name) != transformer for name in found.experts):
            raise ConfigError(f"checkpoint: the two transformers of {folder} have unlike configs")
        return found

    @property
    def heads(self) -> HeadShare:
        return HeadShare.whole(self.transformer.num_attention_heads, self.transformer.num_attention_heads)

    @property
    def patch_size(self) -> int:
        return 2

    @property
    def experts(self) -> list[str]:
        """The folders of the transformers, in the order in which they run."""
        return ["transformer"] + ["transformer_2"] * (self.pipeline.boundary_ratio is not None)

    @property
    def given_channels(self) -> int:
        """The channels beside the noise: a mask of the frames that are given, and their latents."""
        return self.transformer.in_channels - self.vae.z_dim

    @property
    def needed_inputs(self) -> list[str]:
        return ["image"] * bool(self.given_channels) + ["last_image"] * bool(
            self.transformer.pos_embed_seq_len
        )

    @property
    def inputs(self) -> list[str]:
        """A transformer that attends to CLIP was trained for a fixed number of pictures."""
        if self.given_channels:
            return self.needed_inputs if self.clip else ["image", "last_image"]
        return ["image"] * self.pipeline.expand_timesteps
