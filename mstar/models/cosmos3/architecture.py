"""`Cosmos3Architecture`: the JSON configs of a checkpoint. Missing keys take the defaults of diffusers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from mstar.config import ConfigError
from mstar.mesh import HeadShare
from mstar.models.checkpoint import INDEXES, TOKENIZER_FILES, read_json
from mstar.models.diffusion.architecture import Architecture, SchedulerConfig, read_part, read_vae

SIZE_MULTIPLE = 16
TIME_FEATURES = 256
SMALL_FILES = (
    "model_index.json",
    "modular_model_index.json",
    "scheduler/scheduler_config.json",
    *(
        f"{part}/{name}"
        for part in ("transformer", "vae", "sound_tokenizer")
        for name in ("config.json", INDEXES)
    ),
    *(f"text_tokenizer/{name}" for name in TOKENIZER_FILES),
)


class PipelineConfig(BaseModel):
    enable_safety_checker: bool = True
    default_use_system_prompt: bool = True
    use_native_flow_schedule: bool = False
    distilled_sigmas: tuple[Annotated[float, Field(gt=0, le=1)], ...] | None = None


class TransformerConfig(BaseModel):
    num_hidden_layers: PositiveInt = 36
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    vocab_size: PositiveInt = 151936
    hidden_act: Literal["silu", "relu2"] = "silu"
    attention_bias: bool = False
    qk_norm_for_text: bool = True
    use_und_k_norm_for_gen: bool = False
    rms_norm_eps: float = 1e-6
    latent_channel: PositiveInt = 48
    latent_patch_size: PositiveInt = 2
    timestep_scale: float = 0.001
    rope_theta: PositiveFloat = 5e6
    rope_axes_dim: tuple[int, int, int] | None = None
    rope_scaling: dict[str, Any] | None = None
    base_fps: PositiveFloat = 24
    enable_fps_modulation: bool = True
    unified_3d_mrope_reset_spatial_ids: bool = True
    unified_3d_mrope_temporal_modality_margin: int = 15000
    sound_gen: bool = False
    sound_dim: PositiveInt | None = None
    sound_latent_fps: PositiveFloat = 25
    action_gen: bool = False
    action_dim: PositiveInt | None = None
    num_embodiment_domains: PositiveInt = 32
    # NVIDIA's own switches, which diffusers drops.
    video_temporal_causal: Literal[False] | None = None
    temporal_compression_factor_sound: Literal[1] | None = None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        HeadShare.whole(self.num_attention_heads, self.num_key_value_heads)
        return self

    @model_validator(mode="after")
    def _check_rotary_sections(self) -> Self:
        match self.rotary_sections:
            case (int(), int(), int()):
                return self
        raise ValueError("rope_scaling.mrope_section should be three whole numbers")

    @property
    def patch_features(self) -> int:
        return self.latent_channel * self.latent_patch_size**2

    @property
    def rotary_sections(self) -> Sequence[int]:
        """M-RoPE's sections: how many frequencies encode time, height and width."""
        return self.rope_axes_dim or (self.rope_scaling or {}).get("mrope_section", (24, 20, 20))


class SoundConfig(BaseModel):
    """The sound tokenizer's decoder."""

    sampling_rate: PositiveInt = 48000
    vocoder_input_dim: PositiveInt = 64
    dec_dim: PositiveInt = 320
    dec_c_mults: tuple[PositiveInt, ...] = (1, 2, 4, 8, 16)
    dec_strides: tuple[PositiveInt, ...] = (2, 4, 5, 6, 8)
    dec_out_channels: Literal[1, 2] = 2
    hop_size: PositiveInt | None = None

    def tokens(self, seconds: float) -> int:
        """Count the tokens that hold that much sound, and up to one token's more."""
        hop = self.hop_size or math.prod(self.dec_strides)
        return math.ceil(max(1, int(seconds * self.sampling_rate)) / hop)


@dataclass(frozen=True)
class Cosmos3Architecture(Architecture):
    pipeline: PipelineConfig
    transformer: TransformerConfig
    sound: SoundConfig | None

    @property
    def heads(self) -> HeadShare:
        return HeadShare.whole(self.transformer.num_attention_heads, self.transformer.num_key_value_heads)

    @property
    def inputs(self) -> list[str]:
        return ["image", "video"]

    @property
    def patch_size(self) -> int:
        return self.transformer.latent_patch_size

    @property
    def size_multiple(self) -> int:
        """A patch may reach past an odd edge."""
        return SIZE_MULTIPLE

    @property
    def why_no_actions(self) -> str | None:
        if self.pipeline.distilled_sigmas:
            return "this checkpoint is distilled, and makes only images and videos"
        has_them = self.transformer.action_gen and self.transformer.action_dim
        return None if has_them else "this checkpoint's transformer was not trained with action_gen"

    @property
    def why_no_sound(self) -> str | None:
        if self.pipeline.distilled_sigmas:
            return self.why_no_actions
        if not self.transformer.sound_gen:
            return "this checkpoint's transformer was not trained with sound_gen"
        if not self.sound:
            return "this checkpoint has no sound_tokenizer"
        is_its_own = self.sound.vocoder_input_dim == self.transformer.sound_dim
        return None if is_its_own else "this checkpoint's sound_tokenizer does not fit its transformer"

    def __post_init__(self) -> None:
        # Each node warms up alone, so a mismatch would otherwise show only in the first request.
        if self.vae.z_dim != self.transformer.latent_channel:
            raise ConfigError(
                f"checkpoint: the VAE has {self.vae.z_dim} latent channels, but the transformer takes "
                f"{self.transformer.latent_channel}; use the VAE that was published with it"
            )

    @classmethod
    def read(cls, folder: Path) -> Self:
        pipeline = _read_pipeline(folder)
        transformer = read_part(
            folder / "transformer/config.json", "Cosmos3OmniTransformer", TransformerConfig
        )
        vae, sound, file = read_vae(folder), None, folder / "sound_tokenizer/config.json"
        if transformer.sound_gen and not pipeline.distilled_sigmas and _read_if_there(file):
            sound = read_part(file, "Cosmos3AVAEAudioTokenizer", SoundConfig)
        scheduler = "FlowMatchEulerDiscrete" if pipeline.distilled_sigmas else "UniPCMultistep"
        read_part(folder / "scheduler/scheduler_config.json", f"{scheduler}Scheduler", SchedulerConfig)
        return cls(vae, pipeline, transformer, sound)


def _read_pipeline(folder: Path) -> PipelineConfig:
    """A distilled checkpoint says so in its modular index, and may have no other."""
    plain, modular = folder / "model_index.json", folder / "modular_model_index.json"
    for file in (modular, plain):
        index = _read_if_there(file)
        is_distilled = index.get("is_distilled") or "Distilled" in str(index.get("_class_name"))
        if is_distilled or index.get("distilled_sigmas"):
            if not (pipeline := read_part(file, "Cosmos3", PipelineConfig)).distilled_sigmas:
                raise ConfigError(f"checkpoint: {file} is distilled, but has no distilled_sigmas")
            return pipeline
    return read_part(plain, "Cosmos3Omni", PipelineConfig)


def _read_if_there(file: Path) -> dict[str, Any]:
    """Read before looking, since a host keeps what has been deleted since its first start."""
    try:
        return read_json(file)
    except ConfigError:
        if file.is_file():
            raise
        return {}
