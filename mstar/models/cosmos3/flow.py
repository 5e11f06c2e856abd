"""The Cosmos3 model, in the HTTP process: validates a request and makes a job of it."""

import asyncio
import dataclasses
import importlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from mstar.checkpoint.cache import build_once, cache_folder
from mstar.checkpoint.locate import Checkpoint, locate
from mstar.config import ConfigError, DeploymentConfig
from mstar.layers.compile_cache import prepare_cache
from mstar.layers.toolchain import check_toolchain
from mstar.mesh import Layout
from mstar.models.cosmos3 import droid
from mstar.models.cosmos3.architecture import (
    SIZE_MULTIPLE,
    SMALL_FILES,
    Architecture,
    PipelineConfig,
    Shapes,
    read_pipeline,
    read_sound,
    read_transformer,
    read_vae,
    weight_sets,
)
from mstar.models.cosmos3.defaults import Defaults
from mstar.models.cosmos3.footprint import sound_decoder_bytes, transformer_bytes
from mstar.models.cosmos3.generate import Generator
from mstar.models.cosmos3.guardrail.preflight import prepare_checker
from mstar.models.cosmos3.intake import Intake
from mstar.models.cosmos3.job import Job
from mstar.models.cosmos3.memory import Cosmos3Memory
from mstar.models.cosmos3.options import (
    OWN_KEYS,
    Options,
    check_installed,
    hint_for_unused,
    with_mstar_defaults,
)
from mstar.models.cosmos3.outputs import notice_of
from mstar.models.cosmos3.published import PUBLISHED, TINY, WAN_VAE
from mstar.models.cosmos3.workload import Cosmos3Workload
from mstar.models.diffusion.wan.footprint import decoder_bytes, encoder_bytes
from mstar.models.heads import check_meshes
from mstar.models.model import Model, Request, Session, WeightSet
from mstar.refusal import Refused

# A robot waits for its actions. Counted this much cheaper, they overtake any video that costs as much.
URGENCY = 10


class Cosmos3(Model[Job]):
    nodes: ClassVar[Mapping[str, str]] = {
        "dit": "mstar.models.cosmos3.dit:Dit",
        "vae_encoder": "mstar.models.cosmos3.encoder:VaeEncoder",
        "vae_decoder": "mstar.models.cosmos3.vae:VaeDecoder",
        "audio_decoder": "mstar.models.cosmos3.sound:AudioDecoder",
    }
    optional_nodes = frozenset({"vae_encoder", "audio_decoder"})
    modalities = frozenset({"image", "video", "audio", "action"})
    joint_modalities = frozenset({"video", "audio", "action"})
    default_checkpoint: ClassVar[str | None] = "nvidia/Cosmos3-Nano"
    small_files = SMALL_FILES

    def __init__(self, config: DeploymentConfig) -> None:
        super().__init__(config)
        self._layout = Layout.of(config)
        self._options = Options.of(config.model_kwargs)
        self._options.check_unused(config, self.default_checkpoint)
        is_droid = droid.is_named_by(f"{self.default_checkpoint} {config.checkpoint}")
        self._defaults = Defaults(with_mstar_defaults(config), is_droid=is_droid)
        self._sound_node = "audio_decoder" if "audio_decoder" in self._layout.nodes else "vae_decoder"
        self._decoding_turns: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def inherit(self, previous: Self) -> None:
        if self._sound_node != previous._sound_node:
            raise ConfigError("node_groups: adding or removing audio_decoder takes a restart of the server")
        self._decoding_turns = previous._decoding_turns

    def notices(self) -> list[str]:
        unused = [f"model_kwargs.{key}{hint_for_unused(key)}" for key in self._options.unused]
        notices = [f"Accepted for M*'s files, with no effect here: {', '.join(unused)}."] if unused else []
        if self._options.enable_guardrail is False:
            notices.append("The guardrail is off: prompts and frames are not checked.")
        return notices

    def weight_sets(self, folder: Path) -> Mapping[str, Sequence[WeightSet]]:
        sets = weight_sets(folder, None if self._options.enable_sound is False else self._sound_node)
        # A subclass's own node may read other files.
        return {node: each for node, each in sets.items() if self.nodes.get(node) == Cosmos3.nodes[node]}

    def prepare_nodes(self, folder: Path | None, nodes: Collection[str]) -> None:
        if self._options.compile and "dit" in nodes:
            check_toolchain(self.config.device)
            prepare_cache(cache_folder())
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
        is_muted = self._options.enable_sound is False
        self._why_silent = (
            "model_kwargs.enable_sound is false" if is_muted else self._architecture.why_no_sound
        )
        self._intake = Intake(
            self,
            self._architecture,
            PromptEncoder(folder / "text_tokenizer", use_system_prompt),
            self._defaults,
            nodes=self._layout.nodes,
            why_silent=self._why_silent,
            has_guardrail=bool(self._checker),
        )

    def weight_bytes(self, node: str, tp_size: int, place: int) -> int | None:
        if self._shapes is None or node not in Cosmos3.nodes:
            return None
        transformer, vae = self._shapes.transformer, self._shapes.vae
        itemsize, position = self.bytes_per_weight, place
        if node == "dit":
            fits = tp_size <= transformer.num_attention_heads
            return transformer_bytes(transformer, tp_size, position % tp_size, itemsize) if fits else None
        if position > 0:
            return decoder_bytes(vae, itemsize) if self._shares_decoding(node, tp_size, position) else 0
        has_sound = node == self._sound_node and self._options.enable_sound is not False
        sound = sound_decoder_bytes(self._shapes.sound, itemsize) if has_sound and self._shapes.sound else 0
        halves = {"vae_encoder": encoder_bytes(vae, itemsize), "vae_decoder": decoder_bytes(vae, itemsize)}
        return halves.get(node, 0) + sound

    def _shares_decoding(self, node: str, tp_size: int, position: int) -> bool:
        half = max((tp_size * each.sp_size for each in self._layout.replicas(node)), default=0)
        return node == "vae_decoder" and position % tp_size == 0 and position < half

    def memory_model(self) -> Cosmos3Memory | None:
        if self._shapes is None:
            return None
        return Cosmos3Memory(
            self._shapes,
            self._options.checker(self._shapes.pipeline),
            self._sound_node,
            self._defaults,
            self.config.limits,
            self.bytes_per_weight,
            is_on_cpu=self.config.device == "cpu",
        )

    def workload(self) -> Cosmos3Workload | None:
        return Cosmos3Workload(self._shapes, self.bytes_per_weight) if self._shapes else None

    def accept(self, request: Request) -> Job:
        if request.modality not in self.modalities:
            made = "images, videos, sound and actions"
            raise Refused(f"Cosmos3 makes {made}; its text reasoner is not served", "output_modalities")
        return self._intake.accept(request)

    def optional_nodes_of(self, job: Job) -> list[str]:
        return ["vae_encoder"] * bool(job.source) + ["audio_decoder"] * bool(job.soundtrack)

    def why_node_is_missing(self, node: str, serving: Collection[str]) -> str | None:
        if node == "audio_decoder" and self._why_silent:
            return f"it needs sound, and on this server {self._why_silent}"
        return super().why_node_is_missing(self._sound_node if node == "audio_decoder" else node, serving)

    def result_options(self) -> Mapping[str, Any]:
        others = {key: value for key, value in super().result_options().items() if key not in OWN_KEYS}
        return others | {"guardrail": self._checker}

    def results_beside_file(self, job: Job) -> list[str]:
        return ["action"] if "action" in job.streams else []

    def settings_of(self, job: Job) -> Mapping[str, Any]:
        return dataclasses.asdict(job.settings)

    def restore(self, request: Request, settings: Mapping[str, Any]) -> Job:
        return self._intake.restore(request, settings)

    def cost(self, job: Job) -> float:
        settings = job.settings
        passes = settings.n * settings.num_inference_steps * (2 if job.negative_ids else 1)
        work = passes * settings.width * settings.height * settings.latent_frames
        return work / (URGENCY if job.modalities == ("action",) else 1)

    def canary(self) -> Request:
        """One unguided pass on a small image. Its prompt is the shortest there is, to fit any limit."""
        pixels = min(self.config.limits.max_pixels, self.config.limits.max_video_pixels)
        side = next((side for side in (64, 32) if side**2 <= pixels), SIZE_MULTIPLE)
        params = {
            "size": f"{side}x{side}",
            "n": 1,
            "num_inference_steps": len(self._architecture.pipeline.distilled_sigmas or [1]),
            "guidance_scale": 1,
            "step_cache": False,
            "max_sequence_length": self.config.max_seq_len,
            "negative_prompt": "",
            "use_system_prompt": False,
            "use_resolution_template": False,
            "output_format": "png",
        }
        return Request("image", "a", params)

    def describe(self, job: Job) -> Mapping[str, Any]:
        settings = job.settings
        seconds = settings.seconds or round(settings.output_frames / settings.fps, 3)
        described = {
            "size": settings.size,
            "seconds": f"{seconds:g}",
            "output_format": settings.output_format,
        }
        return described | notice_of(job, job.seed)

    async def run(self, session: Session, job: Job) -> None:
        await Generator(
            session, job, self._decoding_turns, has_guardrail=bool(self._checker), sound_node=self._sound_node
        ).run()

    @cached_property
    def _shapes(self) -> Shapes | None:
        """Before `open`: from the configs that are on this machine, or else as they were published."""
        try:
            folder = Path(locate(self._source(), ["transformer/config.json"], offline=True).folder)
            pipeline = read_pipeline(folder) if any(folder.glob("*model_index.json")) else PipelineConfig()
            transformer, vae = (
                read_transformer(folder),
                read_vae(folder) if (folder / "vae").is_dir() else WAN_VAE,
            )
            return Shapes(pipeline, transformer, vae, read_sound(folder, pipeline, transformer))
        except ConfigError:
            return self._published_shapes()

    def _published_shapes(self) -> Shapes | None:
        return PUBLISHED.get(self._source().partition("@")[0])

    def _source(self) -> str:
        return self.config.checkpoint or str(self.default_checkpoint)


class Cosmos3Super(Cosmos3):
    default_checkpoint = "nvidia/Cosmos3-Super"


class Cosmos3Droid(Cosmos3):
    default_checkpoint = "nvidia/Cosmos3-Nano-Policy-DROID"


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
        return self.config.checkpoint or str(cache_folder() / "cosmos3_tiny-2")
