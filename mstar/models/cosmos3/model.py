"""Cosmos3 in the HTTP process: its recipes, its modes and its checkpoints."""

import importlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from mstar.checkpoint.cache import build_once, cache_folder
from mstar.checkpoint.locate import Checkpoint, locate
from mstar.checkpoint.weight_files import DIFFUSERS_STEM
from mstar.config import ConfigError, DeploymentConfig
from mstar.layers.compile_cache import prepare_cache
from mstar.layers.toolchain import check_toolchain
from mstar.media.uploads import CONTROL_PREFIX
from mstar.models.checkpoint import pipeline_class
from mstar.models.cosmos3 import control, modes, published, robot
from mstar.models.cosmos3.architecture import (
    SMALL_FILES,
    Cosmos3Architecture,
    PipelineConfig,
    TransformerConfig,
)
from mstar.models.cosmos3.flow import Cosmos3Flow
from mstar.models.cosmos3.guardrail.files import (
    NVIDIA_CHECKER,
    NVIDIA_CHECKER_IN_FULL,
    check_package,
    prepare_checker,
)
from mstar.models.cosmos3.memory import Cosmos3Memory
from mstar.models.cosmos3.options import MSTAR_DEFAULTS, Cosmos3Options, with_mstar_defaults
from mstar.models.cosmos3.recipes import DROID, EDGE_DROID, NVIDIA_BY_HINT, RECIPES
from mstar.models.cosmos3.request import (
    ACTION_FIELDS,
    CLIP_FIELDS,
    CONTROL_FIELDS,
    HINTS,
    Cosmos3Request,
)
from mstar.models.diffusion.flow import DiffusionJob
from mstar.models.diffusion.model import DiffusionModel
from mstar.models.measuring.profile import Profile
from mstar.models.model import Request, Session, WeightSet
from mstar.refusal import Refused, refuse, refuse_unserved

Job = DiffusionJob[Cosmos3Request]

# A robot waits for its actions. Counted this much cheaper, they overtake any video that costs as much.
URGENCY = 10
WITHOUT_SOUND = "To serve without sound, set model_kwargs.enable_sound=false"


class Cosmos3(DiffusionModel[Cosmos3Request, Cosmos3Architecture]):
    nodes: ClassVar[Mapping[str, str]] = {
        "dit": "mstar.models.cosmos3.dit:Dit",
        "vae_encoder": "mstar.models.cosmos3.codecs:Encoder",
        "vae_decoder": "mstar.models.cosmos3.codecs:Decoder",
        "audio_decoder": "mstar.models.cosmos3.codecs:AudioDecoder",
    }
    optional_nodes = frozenset({"vae_encoder", "audio_decoder"})
    modalities = frozenset({"image", "video", "audio", "action"})
    joint_modalities = frozenset({"video", "audio", "action"})
    default_checkpoint: ClassVar[str | None] = "nvidia/Cosmos3-Nano"
    small_files = SMALL_FILES
    probes = "mstar.models.cosmos3.codecs:probe"
    request_type = Cosmos3Request
    weight_options = frozenset({"adapters", "offload", "quantization"})
    options_type = Cosmos3Options
    checkpoint_fields = (  # M* lays model_kwargs over the checkpoint's configs
        *TransformerConfig.model_fields,
        *PipelineConfig.model_fields,
        *(
            "vae",
            "joint_attn_implementation",
            "mrope_interleaved",
            "qk_norm_for_diffusion",
            "sound_sample_rate",
        ),
    )

    options: Cosmos3Options
    architecture = published.ARCHITECTURES["nvidia/Cosmos3-Nano"]  # for `/docs`, until the configs are read

    def __init__(self, config: DeploymentConfig) -> None:
        self._policy = _droid_policy(self.default_checkpoint, config.checkpoint)
        super().__init__(config)
        self.sound_node = "audio_decoder" if "audio_decoder" in self.placed_nodes else "vae_decoder"

    @property
    def why_silent(self) -> str | None:
        is_muted = self.options.enable_sound is False
        return "model_kwargs.enable_sound is false" if is_muted else self.architecture.why_no_sound

    @property
    def checker(self) -> str | None:
        is_on, own = self.options.enable_guardrail, self.options.guardrail_checker
        if is_on is None:
            is_on = self.architecture.pipeline.enable_safety_checker or own is not None
        return (NVIDIA_CHECKER if own in (None, NVIDIA_CHECKER_IN_FULL) else own) if is_on else None

    # Starting.

    @property
    def can_offload(self) -> bool:
        return not self.options.compile

    @classmethod
    def serves(cls, folder: Path) -> bool:
        return pipeline_class(folder).startswith("Cosmos3")

    def read_architecture(self, folder: Path) -> Cosmos3Architecture:
        return Cosmos3Architecture.read(folder)

    def published_architecture(self) -> Cosmos3Architecture | None:
        name = self.config.checkpoint or self.default_checkpoint or published.TINY
        return published.architecture_of(name.partition("@")[0])

    def shipped_profile(self) -> Profile | None:
        has_own_nodes = self.nodes != Cosmos3.nodes
        return None if has_own_nodes else published.profile_of(self.architecture, self.bytes_per_weight)

    def request_defaults(self) -> Mapping[str, Any]:
        return with_mstar_defaults(self.config)

    def unread_keys(self) -> list[str]:
        return [key for key in super().unread_keys() if key not in MSTAR_DEFAULTS]

    def result_kwargs(self) -> Mapping[str, Any]:
        kwargs = super().result_kwargs()
        return {key: value for key, value in kwargs.items() if key not in ("enable_sound", "compile")}

    def weight_sets(self, folder: Path) -> dict[str, list[WeightSet]]:
        sets = super().weight_sets(folder)
        sets["audio_decoder"] = []
        if not self.why_silent:
            sets[self.sound_node].append(WeightSet("sound_tokenizer", DIFFUSERS_STEM, WITHOUT_SOUND))
        return sets

    def prepare_nodes(self, folder: Path | None, nodes: Collection[str]) -> None:
        if self.options.compile and self.config.offload is True:
            raise ConfigError(
                "offload: a compiled graph needs its weights on the device; drop one of the two"
            )
        if self.options.compile and "dit" in nodes:
            check_toolchain(self.config.device)
            prepare_cache(cache_folder())
        if folder and "vae_decoder" in nodes:
            self.read_configs(folder)
            prepare_checker(self.checker)

    def open_tokenizer(self, folder: Path) -> None:
        # Imported here, since imports at the top delay the server's first health probe.
        from mstar.models.cosmos3.prompts import PromptEncoder

        self._prompts = PromptEncoder(
            folder / "text_tokenizer", self.architecture.pipeline.default_use_system_prompt
        )

    def check_checker(self, checker: str) -> None:
        check_package(checker)

    def check_default(self, request: Cosmos3Request) -> None:
        if request.generate_sound and self.why_silent:
            refuse("generate_sound", f"there is no sound: {self.why_silent}")
        super().check_default(request)

    def inherit(self, previous: Self) -> None:
        if self.sound_node != previous.sound_node:
            raise ConfigError("node_groups: adding or removing audio_decoder takes a restart of the server")
        super().inherit(previous)

    def weight_bytes(self, node: str, tp_size: int, place: int) -> int | None:
        """The sound decoder is measured as a node of its own, wherever it is placed."""
        own = 0 if node == "audio_decoder" else super().weight_bytes(node, tp_size, place)
        if own is None or not self.profile or node != self.sound_node or self.why_silent:
            return own if self.profile else None
        return own + (super().weight_bytes("audio_decoder", tp_size, place) or 0)

    def memory_model(self) -> Cosmos3Memory | None:
        if not self.profile:
            return None
        parts = self.profile, self.architecture, self.config, self.plan_request
        return Cosmos3Memory(*parts, self.defaults.of("action"), self.checker, self.sound_node)

    # Requests.

    def recipe(self, asked: Cosmos3Request, section: Cosmos3Request, top: Cosmos3Request) -> Cosmos3Request:
        own = asked.asked("recipe") or section.asked("recipe")
        name = own or top.asked("recipe") or "nvidia"
        if name == "nvidia" and asked.kind == "control" and len(asked.hints) == 1:
            return NVIDIA_BY_HINT[asked.hints[0]]
        if not (self._policy and asked.kind == "action"):
            return RECIPES[name][asked.kind]
        if own == "diffusers":
            refuse("recipe", "diffusers cannot run the DROID policy; leave it out")
        return self._policy

    def tokenize(self, request: Cosmos3Request, *, negative: bool) -> list[int]:
        return self._prompts.encode(request, negative=negative)

    def accept(self, request: Request) -> Job:
        if request.modality not in self.modalities:
            made = "images, videos, sound and actions"
            raise Refused(f"Cosmos3 makes {made}; its text reasoner is not served", "output_modalities")
        return super().accept(request)

    def complete(self, request: Cosmos3Request) -> Cosmos3Request:
        if self._policy and request.kind == "action":
            request = request.replace(recipe="nvidia")  # whatever the top of request_defaults says
            modes.check_droid_policy(request, self.defaults.of("action").domain)
        elif request.robot_state and not self._policy:
            why = "only the DROID policy takes it, and this model gives poses"
            refuse_unserved("robot_state", f"{why}; serve it with `model: cosmos3_droid`")
        request = control.with_controls(request, self.architecture)
        request = modes.with_actions(modes.with_schedule(request, self.architecture), self.architecture)
        request = super().complete(modes.with_sound(request, self.why_silent, self.config.limits))
        modes.check_upload(request)
        return modes.with_rate_notice(
            request.replace(plays_clip=request.starts_from == "video" or bool(request.hints))
        )

    def follows_upload(self, request: Cosmos3Request) -> bool:
        return not request.hints and (bool(request.action_mode) or super().follows_upload(request))

    def take_further_inputs(self, fields: dict[str, Any]) -> dict[str, bytes]:
        return control.take_controls(fields)

    def fit_to_further_inputs(self, request: Cosmos3Request, inputs: Mapping[str, bytes]) -> Cosmos3Request:
        if "vae_encoder" not in self.placed_nodes:
            refuse("control_videos", "they need the node vae_encoder, which is on no rank")
        return control.fit_to_controls(request, inputs, self.defaults, self.config.limits)

    def request_of_robot(self, observation: Mapping[str, Any]) -> Request:
        if not self._policy:
            raise Refused("only the DROID policy gives joint targets; serve it with `model: cosmos3_droid`")
        return robot.request_of(observation, self.config.limits)

    def request_fields(self, modality: str) -> Mapping[str, Any]:
        """Leave out what this checkpoint would refuse."""
        fields, unfit = dict(super().request_fields(modality)), set[str]()
        if modality == "video":
            fields |= self.request_type.field_schemas([CONTROL_PREFIX + hint for hint in HINTS])
        else:
            unfit |= {*CONTROL_FIELDS, *CLIP_FIELDS}
        if modality in ("image", "audio") or self.architecture.why_no_actions:
            unfit |= {"action_mode", *ACTION_FIELDS, "domain_id", "format_prompt_as_json"}
        if self.why_silent:
            unfit |= {"generate_sound", "sound_duration"}
        return {name: each for name, each in fields.items() if name not in unfit}

    def follows_clip_rate(self, asked: Cosmos3Request) -> bool:
        return not asked.robot_state and super().follows_clip_rate(asked)

    def fit_to_upload(self, request: Cosmos3Request, size: tuple[int, int]) -> Cosmos3Request:
        return (
            modes.with_canvas(request, size) if request.action_mode else super().fit_to_upload(request, size)
        )

    def restore(self, request: Request, settings: Mapping[str, Any]) -> Job:
        """A job of format 1 may meet another checkpoint than the one that accepted it."""
        job = super().restore(request, settings)
        if job.request.generate_sound and self.why_silent:
            refuse_unserved("generate_sound", f"there is no sound: {self.why_silent}")
        if job.request.action_mode and (why := self.architecture.why_no_actions):
            refuse_unserved("action_mode", f"there are no actions: {why}")
        schedule = job.request.model_dump(include={"num_inference_steps", "guidance_scale"})
        modes.with_schedule(Cosmos3Request(**schedule), self.architecture)
        return job

    def optional_nodes_of(self, job: Job) -> list[str]:
        return super().optional_nodes_of(job) + ["audio_decoder"] * job.request.generate_sound

    def why_node_is_missing(self, node: str, serving: Collection[str]) -> str | None:
        if node == "audio_decoder" and self.why_silent:
            return f"it needs sound, and on this server {self.why_silent}"
        return super().why_node_is_missing(self.sound_node if node == "audio_decoder" else node, serving)

    def results_beside_file(self, job: Job) -> list[str]:
        return ["action"] if "action" in job.request.streams else []

    def cost(self, job: Job) -> float:
        return (
            super().cost(job)
            * (1 + len(job.request.hints))
            / (URGENCY if job.request.modalities == ("action",) else 1)
        )

    def canary(self) -> Request:
        request, steps = super().canary(), len(self.architecture.pipeline.distilled_sigmas or [1])
        shortest = {"use_system_prompt": False, "use_resolution_template": False}
        return Request("image", request.prompt, {**request.params, **shortest, "num_inference_steps": steps})

    async def run(self, session: Session, job: Job) -> None:
        flow = (control.ControlFlow if job.request.hints else Cosmos3Flow)(
            session, job, self.decoders, bool(self.checker)
        )
        flow.sound_node = self.sound_node
        await flow.run()


def _droid_policy(default: str | None, checkpoint: str | None) -> Cosmos3Request | None:
    """Return the policy's recipe. Its files do not tell it from the base model, so a name has to."""
    target = os.path.realpath(checkpoint) if checkpoint and os.access(checkpoint, os.F_OK) else None
    names = f"{default} {checkpoint} {target}".lower()
    return EDGE_DROID if "edge-policy-droid" in names else DROID if "policy-droid" in names else None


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

        if self.config.checkpoint:
            return locate(self.config.checkpoint, self.small_files)
        build_once(
            folder := cache_folder() / "cosmos3_tiny-2", build
        )  # raise it when tiny.py's weights change
        return locate(str(folder), self.small_files)
