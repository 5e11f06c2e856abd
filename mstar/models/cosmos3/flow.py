"""The Cosmos3 model, in the HTTP process: validates a request and makes a job of it."""

import asyncio
import dataclasses
import importlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec import convert

from mstar.config import ConfigError, DeploymentConfig
from mstar.mesh import Layout
from mstar.models.checkpoint import Checkpoint, build_once, cache_folder, locate
from mstar.models.cosmos3.architecture import (
    FRAMES_PER_LATENT,
    SIZE_MULTIPLE,
    Architecture,
    PipelineConfig,
    Shapes,
    read_pipeline,
    read_transformer,
    read_vae,
)
from mstar.models.cosmos3.footprint import decoder_bytes, encoder_bytes, transformer_bytes
from mstar.models.cosmos3.generate import Generator, Job
from mstar.models.cosmos3.guardrail.preflight import prepare_checker
from mstar.models.cosmos3.memory import Cosmos3Memory
from mstar.models.cosmos3.options import Options, check_installed
from mstar.models.cosmos3.picture import check_picture, take_picture
from mstar.models.cosmos3.published import PUBLISHED, TINY, WAN_VAE
from mstar.models.cosmos3.settings import Settings, default_settings, resolve
from mstar.models.heads import check_meshes
from mstar.models.model import Model, Refused, Request, Session


class Cosmos3(Model[Job]):
    nodes: ClassVar[Mapping[str, str]] = {
        "dit": "mstar.models.cosmos3.dit:Dit",
        "vae_encoder": "mstar.models.cosmos3.vae:VaeEncoder",
        "vae_decoder": "mstar.models.cosmos3.vae:VaeDecoder",
    }
    optional_nodes = frozenset({"vae_encoder"})
    ignored_nodes = frozenset({"audio_decoder"})
    modalities = frozenset({"image", "video"})
    default_checkpoint: ClassVar[str | None] = "nvidia/Cosmos3-Nano"

    def __init__(self, config: DeploymentConfig) -> None:
        super().__init__(config)
        self._layout = Layout.of(config)
        self._options = Options.of(config.model_kwargs)
        self._defaults = default_settings(config)
        self._decoding_turns: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def inherit(self, previous: Self) -> None:
        self._decoding_turns = previous._decoding_turns

    def notices(self) -> list[str]:
        unused = [f"model_kwargs.{key}" for key in self._options.unused]
        unused += [f"the node {node}" for node in self._layout.nodes if node in self.ignored_nodes]
        notices = [f"Accepted for M*'s files, with no effect here: {', '.join(unused)}."] if unused else []
        if self._options.enable_guardrail is False:
            notices.append("The guardrail is off: prompts and frames are not checked.")
        return notices

    def prepare_nodes(self, folder: Path | None, nodes: Collection[str]) -> None:
        if folder and "vae_decoder" in nodes:
            prepare_checker(self._options.checker(Architecture.read(folder).pipeline))

    def open(self, folder: Path | None) -> None:
        # Imported here, since imports at the top delay the server's first health probe.
        from mstar.models.cosmos3.prompts import PromptEncoder

        assert folder is not None
        self._shapes = self._architecture = Architecture.read(folder)
        check_meshes(self.config, "dit", self._architecture.transformer.num_attention_heads)
        self._checker = self._options.checker(self._architecture.pipeline)
        if self._checker:
            check_installed(self._checker)
        use_system_prompt = self._architecture.pipeline.default_use_system_prompt
        self._prompts = PromptEncoder(folder / "text_tokenizer", use_system_prompt)

    def weight_bytes(self, node: str, tp_size: int, place: int) -> int | None:
        if self._shapes is None or node not in Cosmos3.nodes:
            return None
        transformer, vae = self._shapes.transformer, self._shapes.vae
        itemsize, position = self.bytes_per_weight, place
        if node == "dit":
            fits = tp_size <= transformer.num_attention_heads
            return transformer_bytes(transformer, tp_size, position % tp_size, itemsize) if fits else None
        if position > 0:
            return 0
        return (encoder_bytes if node == "vae_encoder" else decoder_bytes)(vae, itemsize)

    def memory_model(self) -> Cosmos3Memory | None:
        if self._shapes is None:
            return None
        return Cosmos3Memory(
            self._shapes,
            self._options.checker(self._shapes.pipeline),
            self._defaults["video"],
            self.config.limits,
            self.bytes_per_weight,
            is_on_cpu=self.config.device == "cpu",
        )

    def accept(self, request: Request) -> Job:
        if request.modality not in self.modalities:
            raise Refused(f"Cosmos3 makes images and videos, not {request.modality}", "output_modalities")
        fields = dict(request.params)
        picture = take_picture(fields, request.files)
        settings = resolve(request.modality, fields, self._defaults[request.modality], self.config.limits)
        if picture is None and not request.prompt.strip():
            raise Refused("prompt: it is empty; describe what to generate", "prompt")
        prompt_ids = self._tokenize("prompt", request.prompt, settings)
        negative_ids = self._tokenize("negative_prompt", settings.negative_prompt, settings)
        if picture is not None:
            if settings.num_frames == 1:
                raise Refused(
                    f"image: it becomes the first frame of a video, so ask for {1 + FRAMES_PER_LATENT} "
                    "frames or more; editing an image is not served",
                    "image",
                )
            if "vae_encoder" not in self._layout.nodes:
                raise Refused(
                    "image: image-to-video needs the node vae_encoder, which is on no rank", "image"
                )
            check_picture(picture, settings.width, settings.height, self.config.limits.max_input_pixels)
        return _job_of(request, settings, prompt_ids, negative_ids, picture)

    def optional_nodes_of(self, job: Job) -> list[str]:
        return [] if job.picture is None else ["vae_encoder"]

    def settings_of(self, job: Job) -> Mapping[str, Any]:
        return dataclasses.asdict(job.settings)

    def restore(self, request: Request, settings: Mapping[str, Any]) -> Job:
        """It has been accepted, so this server's limits do not apply."""
        resolved, picture = convert(settings, Settings), take_picture(dict(request.params), request.files)
        prompt_ids = self._prompts.encode(request.prompt, resolved, negative=False)
        negative_ids = self._prompts.encode(resolved.negative_prompt, resolved, negative=True)
        return _job_of(request, resolved, prompt_ids, negative_ids, picture)

    def cost(self, job: Job) -> float:
        settings = job.settings
        passes = settings.n * settings.num_inference_steps * (2 if job.negative_ids else 1)
        return float(passes * settings.width * settings.height * settings.latent_frames)

    def canary(self) -> Request:
        """One unguided pass on a small image. Its prompt is the shortest there is, to fit any limit."""
        pixels = min(self.config.limits.max_pixels, self.config.limits.max_video_pixels)
        side = next((side for side in (64, 32) if side**2 <= pixels), SIZE_MULTIPLE)
        params = {
            "size": f"{side}x{side}",
            "n": 1,
            "num_inference_steps": 1,
            "guidance_scale": 1,
            "negative_prompt": "",
            "use_system_prompt": False,
            "use_resolution_template": False,
            "output_format": "png",
        }
        return Request("image", "a", params)

    def describe(self, job: Job) -> Mapping[str, Any]:
        settings = job.settings
        seconds = settings.seconds or round(settings.num_frames / settings.fps, 3)
        return {"size": settings.size, "seconds": f"{seconds:g}", "output_format": settings.output_format}

    async def run(self, session: Session, job: Job) -> None:
        generator = Generator(session, job, self._decoding_turns, has_guardrail=bool(self._checker))
        await generator.run(lambda seed: self._metadata(job, seed))

    def _metadata(self, job: Job, seed: int) -> dict[str, Any]:
        settings = job.settings
        metadata: dict[str, Any] = {
            "seed": seed,
            "output_format": settings.output_format,
            "size": settings.size,
        }
        if job.modality == "video":
            metadata |= {"num_frames": settings.num_frames, "fps": settings.fps}
        karras = settings.use_karras_sigmas
        if settings.flow_shift and (
            self._architecture.scheduler.use_karras_sigmas if karras is None else karras
        ):
            metadata["notice"] = "flow_shift has no effect unless use_karras_sigmas is false"
        return metadata

    def _tokenize(self, name: str, prompt: str, settings: Settings) -> list[int]:
        self.check_text(prompt, name)
        ids = self._prompts.encode(prompt, settings, negative=name == "negative_prompt")
        if len(ids) > self.config.max_seq_len:
            raise Refused(
                f"{name}: {len(ids)} tokens, with the templates, are more than the "
                f"{self.config.max_seq_len} of max_seq_len",
                name,
                code="context_length_exceeded",
            )
        return ids

    @cached_property
    def _shapes(self) -> Shapes | None:
        """Before `open`: from the configs that are on this machine, or else as they were published."""
        try:
            folder = Path(locate(self._source(), ["transformer/config.json"], offline=True).folder)
            return Shapes(
                read_pipeline(folder) if (folder / "model_index.json").is_file() else PipelineConfig(),
                read_transformer(folder),
                read_vae(folder) if (folder / "vae").is_dir() else WAN_VAE,
            )
        except ConfigError:
            return self._published_shapes()

    def _published_shapes(self) -> Shapes | None:
        return PUBLISHED.get(self._source().partition("@")[0])

    def _source(self) -> str:
        return self.config.checkpoint or str(self.default_checkpoint)


def _job_of(
    request: Request,
    settings: Settings,
    prompt_ids: list[int],
    negative_ids: list[int],
    picture: bytes | None,
) -> Job:
    guiding_ids = negative_ids if settings.guidance_scale != 1 else None
    return Job(request.modality, settings, request.seed, request.prompt, prompt_ids, guiding_ids, picture)


class Cosmos3Super(Cosmos3):
    default_checkpoint = "nvidia/Cosmos3-Super"


class Cosmos3Tiny(Cosmos3):
    """Seeded random weights, built once and then read like any other checkpoint."""

    default_checkpoint = None

    def notices(self) -> list[str]:
        noise = "cosmos3_tiny has random weights, so its pictures are noise."
        return super().notices() + ([] if self.config.checkpoint else [noise])

    def prepare(self) -> Checkpoint:
        def build(folder: Path) -> None:
            importlib.import_module("mstar.models.cosmos3.tiny").build(folder)  # by name: it imports torch

        if not self.config.checkpoint:
            build_once(Path(self._source()), build)
        return locate(self._source(), self.small_files)

    def _published_shapes(self) -> Shapes | None:
        return super()._published_shapes() if self.config.checkpoint else TINY

    def _source(self) -> str:
        # The suffix is a cache version: raise it when tiny.py's weights change.
        return self.config.checkpoint or str(cache_folder() / "cosmos3_tiny-1")
