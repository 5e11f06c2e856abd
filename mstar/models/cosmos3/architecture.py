"""`Architecture`: a checkpoint's JSON configs, parsed and checked. Missing keys take diffusers' defaults."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from mstar.checkpoint.weight_files import DIFFUSERS_STEM
from mstar.config import ConfigError
from mstar.models.checkpoint import INDEXES, TOKENIZER_FILES, read_json
from mstar.models.diffusion.wan.config import VaeConfig
from mstar.models.heads import check_head_groups
from mstar.models.model import WeightSet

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

Part = TypeVar("Part", bound=BaseModel)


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
        check_head_groups(self.num_attention_heads, self.num_key_value_heads)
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

    @property
    def hop(self) -> int:
        """The samples of one token."""
        return self.hop_size or math.prod(self.dec_strides)


class SchedulerConfig(BaseModel):
    use_karras_sigmas: bool = False
    use_dynamic_shifting: Literal[False] = False
    # Each SP rank runs the scheduler on its own tokens, which is exact only for an elementwise update.
    thresholding: Literal[False] = False


@dataclass(frozen=True)
class Shapes:
    """The part of an `Architecture` that the memory plan needs."""

    pipeline: PipelineConfig
    transformer: TransformerConfig
    vae: VaeConfig
    sound: SoundConfig | None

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


@dataclass(frozen=True)
class Architecture(Shapes):
    scheduler: SchedulerConfig

    def __post_init__(self) -> None:
        # Each node warms up alone, so a mismatch would otherwise show only in the first request.
        if self.vae.z_dim != self.transformer.latent_channel:
            raise ConfigError(
                f"checkpoint: the VAE has {self.vae.z_dim} latent channels, but the transformer takes "
                f"{self.transformer.latent_channel}; use the VAE that was published with it"
            )

    @classmethod
    def read(cls, folder: Path) -> "Architecture":
        """Raises `ConfigError` for what is not served."""
        pipeline, transformer = read_pipeline(folder), read_transformer(folder)
        scheduler = "FlowMatchEulerDiscrete" if pipeline.distilled_sigmas else "UniPCMultistep"
        return cls(
            pipeline,
            transformer,
            read_vae(folder),
            read_sound(folder, pipeline, transformer),
            _read_part(folder / "scheduler/scheduler_config.json", f"{scheduler}Scheduler", SchedulerConfig),
        )


def weight_sets(folder: Path, sound_node: str | None) -> dict[str, list[WeightSet]]:
    vae = WeightSet("vae", DIFFUSERS_STEM)
    dit = WeightSet("transformer", DIFFUSERS_STEM)
    sets = {"dit": [dit], "vae_encoder": [vae], "vae_decoder": [vae], "audio_decoder": []}
    if not Architecture.read(folder).why_no_sound and sound_node:
        way_out = "To serve without sound, set model_kwargs.enable_sound=false"
        sets[sound_node].append(WeightSet("sound_tokenizer", DIFFUSERS_STEM, way_out))
    return sets


def read_pipeline(folder: Path) -> PipelineConfig:
    """A distilled checkpoint says so in its modular index, and may have no other."""
    plain, modular = folder / "model_index.json", folder / "modular_model_index.json"
    for file in (modular, plain):
        index = _read_if_there(file)
        if index.get("is_distilled") or index.get("distilled_sigmas") or "Distilled" in _class_of(index):
            if not (pipeline := _read_part(file, "Cosmos3", PipelineConfig)).distilled_sigmas:
                raise ConfigError(f"checkpoint: {file} is distilled, but has no distilled_sigmas")
            return pipeline
    return _read_part(plain, "Cosmos3Omni", PipelineConfig)


def read_sound(folder: Path, pipeline: PipelineConfig, transformer: TransformerConfig) -> SoundConfig | None:
    file = folder / "sound_tokenizer/config.json"
    has_sound = transformer.sound_gen and not pipeline.distilled_sigmas and _read_if_there(file)
    return _read_part(file, "Cosmos3AVAEAudioTokenizer", SoundConfig) if has_sound else None


def read_transformer(folder: Path) -> TransformerConfig:
    return _read_part(folder / "transformer/config.json", "Cosmos3OmniTransformer", TransformerConfig)


def read_vae(folder: Path) -> VaeConfig:
    return _read_part(folder / "vae/config.json", "AutoencoderKLWan", VaeConfig)


def _read_if_there(file: Path) -> dict[str, Any]:
    """It reads before it looks, since a host keeps what has been deleted since its first start."""
    try:
        return read_json(file)
    except ConfigError:
        if file.is_file():
            raise
        return {}


def _class_of(content: dict[str, Any]) -> str:
    return str(content.get("_class_name", ""))


def _read_part(file: Path, expected: str, schema: type[Part]) -> Part:
    content = read_json(file)
    if not (_class_of(content) or expected).startswith(expected):
        raise ConfigError(
            f"checkpoint: {file} describes a {_class_of(content)}, but Cosmos3 needs {expected}"
        )
    if content.get("quantization_config"):
        raise ConfigError(
            f"checkpoint: {file} has a quantization_config, and FP8 and other quantised checkpoints are not "
            "served; use the bfloat16 one"
        )
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"{part}: " for part in first["loc"][:1])
        fault = first["msg"].removeprefix("Value error, ")
        raise ConfigError(f"checkpoint: {file} cannot be served: {field}{fault}") from None
