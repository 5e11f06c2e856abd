"""Wan in the HTTP process: its checkpoints, its prompts and its flow."""

import html
import math
from pathlib import Path
from typing import Any, ClassVar

from mstar.checkpoint.weight_files import DIFFUSERS_STEM, TRANSFORMERS_STEM
from mstar.config import ConfigError
from mstar.models.checkpoint import pipeline_class, read_json
from mstar.models.diffusion.flow import Flow
from mstar.models.diffusion.model import DiffusionModel
from mstar.models.measuring.profile import Profile
from mstar.models.model import WeightSet
from mstar.models.wan import published
from mstar.models.wan.architecture import PIPELINES, SMALL_FILES, TransformerConfig, WanArchitecture
from mstar.models.wan.request import WanRequest, makers_defaults, makers_shift
from mstar.refusal import refuse_unserved


class WanFlow(Flow[WanRequest]):
    async def encode_prompts(self) -> list[object]:
        return [await self.session.call("text_encoder", "encode", ids=ids) for ids in self.job.prompt_ids]


class Wan(DiffusionModel[WanRequest, WanArchitecture]):
    nodes: ClassVar = {
        "text_encoder": "mstar.models.wan.codecs:TextEncoder",
        "dit": "mstar.models.wan.dit:Dit",
        "vae_encoder": "mstar.models.wan.codecs:Encoder",
        "vae_decoder": "mstar.models.wan.codecs:Decoder",
    }
    default_checkpoint = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    small_files = SMALL_FILES
    request_type = WanRequest
    weight_options = frozenset({"adapters", "offload", "quantization"})
    flow_type = WanFlow
    least_followed_pixels = math.inf  # its makers keep a picture's shape, and never its size
    checkpoint_fields = (*TransformerConfig.model_fields, "boundary_ratio", "expand_timesteps")

    # Until the configs are read, the defaults are checked against this one's.
    architecture = published.ARCHITECTURES[default_checkpoint]

    @classmethod
    def serves(cls, folder: Path) -> bool:
        return pipeline_class(folder) in PIPELINES

    @classmethod
    def usual_fields(cls, folder: Path) -> dict[str, Any]:
        """A converted checkpoint may have a shift of 3 whatever its makers use. Any other was chosen."""
        architecture, scheduler = (
            WanArchitecture.read(folder),
            read_json(folder / "scheduler/scheduler_config.json"),
        )
        shift = makers_shift(architecture, _is_for_720p(str(folder)))
        return (
            {"request_defaults": {"flow_shift": shift}} if scheduler.get("flow_shift") == 3 != shift else {}
        )

    def read_architecture(self, folder: Path) -> WanArchitecture:
        return WanArchitecture.read(folder)

    def published_architecture(self) -> WanArchitecture | None:
        return published.ARCHITECTURES.get(
            (self.config.checkpoint or self.default_checkpoint).partition("@")[0]
        )

    def shipped_profile(self) -> Profile | None:
        is_usual = self.nodes == Wan.nodes and self.bytes_per_weight == 2
        return published.profile_of(self.architecture) if is_usual else None

    def weight_sets(self, folder: Path) -> dict[str, list[WeightSet]]:
        sets = super().weight_sets(folder)
        sets["vae_encoder"] += [WeightSet("image_encoder", TRANSFORMERS_STEM)] * bool(self.architecture.clip)
        return sets | {
            "dit": [WeightSet(name, DIFFUSERS_STEM) for name in self.architecture.experts],
            "text_encoder": [WeightSet("text_encoder", TRANSFORMERS_STEM)],
        }

    def open_tokenizer(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_file(str(file := folder / "tokenizer/tokenizer.json"))
        except Exception as error:  # tokenizers raises the bare class
            raise ConfigError(f"checkpoint: cannot use {file}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def tokenize(self, request: WanRequest, *, negative: bool) -> list[int]:
        """The text is cleaned as it was in the model's training."""
        import ftfy

        text = ftfy.fix_text(request.negative_prompt if negative else request.prompt)
        (encoding,) = self._tokenizer.encode_batch([" ".join(html.unescape(html.unescape(text)).split())])
        return list(encoding.ids)

    def recipe(self, asked: WanRequest, section: WanRequest, top: WanRequest) -> WanRequest:
        video = makers_defaults(self.architecture, _is_for_720p(self.config.checkpoint or ""))
        return video.replace(num_frames=1, output_format="png") if asked.kind == "image" else video

    def check_default(self, request: WanRequest) -> None:
        super().check_default(self.complete(request))

    def complete(self, request: WanRequest) -> WanRequest:
        ratio = self.architecture.pipeline.boundary_ratio
        if ratio is None and request.guidance_scale_2 is not None:
            refuse_unserved("guidance_scale_2", "it is for a second expert, and this checkpoint has one")
        if request.guidance_scale <= 1 and request.asked("guidance_scale_2") not in (None, 1):
            request = request.with_notice("guidance_scale_2 has no weight, since guidance_scale is 1")
        return (
            super()
            .complete(request)
            .replace(
                guidance_scale=max(1.0, request.guidance_scale),
                boundary=1000 * (ratio or 0.0),
                is_given_as_channels=bool(self.architecture.given_channels),
            )
        )


def _is_for_720p(checkpoint: str) -> bool:
    """Only its name tells one of Wan 2.1's image models from its twin for 480p."""
    return "14b-720p" in checkpoint.lower()
