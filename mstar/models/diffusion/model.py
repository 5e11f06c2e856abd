"""`DiffusionModel`: what a diffusion family subclasses in the HTTP process, and how it accepts a request."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from mstar.checkpoint.weight_files import DIFFUSERS_STEM
from mstar.config import ConfigError, DeploymentConfig
from mstar.config.errors import did_you_mean
from mstar.media.picture import check_can_cover, grey_picture
from mstar.media.upload_check import check_clip, check_picture, length_of_clip
from mstar.media.uploads import LAST_IMAGE, Upload, take_uploads
from mstar.mesh import Layout
from mstar.models.budget import Budget
from mstar.models.checkpoint import read_json
from mstar.models.diffusion.architecture import Architecture
from mstar.models.diffusion.defaults import Defaults, R
from mstar.models.diffusion.flow import DiffusionJob, Flow, metadata_of
from mstar.models.diffusion.foreign_fields import SYNONYMS
from mstar.models.diffusion.limits import check_limits, size_like
from mstar.models.diffusion.media_request import ENVELOPE, LEAST_FPS, MOST_FPS, envelope_of
from mstar.models.diffusion.memory import DiffusionMemory, DiffusionWorkload
from mstar.models.diffusion.options import GUARDRAIL_KEYS, Options, check_installed
from mstar.models.diffusion.request import LEAST_SIZE_MULTIPLE
from mstar.models.diffusion.vae.config import frames_in
from mstar.models.measuring.model import MeasuredModel
from mstar.models.model import Request, Session, WeightSet
from mstar.models.model_kwargs import refuse_unread
from mstar.models.quantization import StepPolicy, read_step_policy
from mstar.refusal import Refused, refuse

A = TypeVar("A", bound=Architecture)

SIZE_FIELDS = ("size", "width", "height")


class DiffusionModel(MeasuredModel[DiffusionJob[R], A], Generic[R, A]):
    """A family gives `nodes`, `request_type`, `read_architecture`, `recipe` and a tokenizer.

    The other public methods have defaults that suit text-to-video and image-to-video.
    """

    nodes: ClassVar[Mapping[str, str]] = {
        "vae_encoder": "mstar.models.diffusion.vae_encoder:VaeEncoder",
        "vae_decoder": "mstar.models.diffusion.vae_decoder:VaeDecoder",
    }
    """A family adds `dit`, its `Denoiser`."""
    optional_nodes = frozenset({"vae_encoder"})
    modalities = frozenset({"image", "video"})
    probes = "mstar.models.diffusion.probes:probe"
    transformer_node = "dit"

    request_type: type[R]
    options_type: ClassVar[type[Options]] = Options
    flow_type: ClassVar[type[Flow[Any]]] = Flow
    least_followed_pixels: ClassVar[float] = 256 * 256
    """An output that takes its size from a smaller upload is enlarged to this, or at most to the default."""
    checkpoint_fields: ClassVar[Collection[str]] = ()
    """Keys of the checkpoint's configs, which `model_kwargs` is not allowed to seem to override."""

    def __init__(self, config: DeploymentConfig) -> None:
        super().__init__(config)
        self.options = self.options_type.of(config.model_kwargs)
        self.placed_nodes = Layout.of(config).nodes
        fields = {name: name for name in self.request_type.client_fields()} | SYNONYMS
        refuse_unread(config, self.default_checkpoint, self.unread_keys(), fields, self.checkpoint_fields)
        self.defaults = self._read_defaults(LEAST_SIZE_MULTIPLE)
        self.decoders: dict[int, Budget] = defaultdict(lambda: Budget(1))

    # What a family says.

    @abstractmethod
    def recipe(self, asked: R, section: R, top: R) -> R:
        """Return its makers' defaults for `asked.kind`. The arguments are the layers that go over them."""

    @abstractmethod
    def open_tokenizer(self, folder: Path) -> None: ...

    @abstractmethod
    def tokenize(self, request: R, *, negative: bool) -> list[int]:
        """Return the tokens of the prompt or of the negative prompt. It runs on several threads."""

    def complete(self, request: R) -> R:
        """Hold a request, with its defaults filled in, to what the checkpoint can do, or raise `Refused`."""
        if request.starts_from and request.num_frames == 1:
            how = "becomes the first frame of" if request.starts_from == "image" else "is continued as"
            cure = "so ask for 5 frames or more; editing an image is not served"
            refuse(request.starts_from, f"it {how} a video, {cure}")
        return request

    def fit_to_upload(self, request: R, size: tuple[int, int]) -> R:
        """Settle the output's size, now that the picture's or the clip's is known."""
        limits = self.config.limits
        if self.follows_upload(request):
            multiple, least = self.architecture.size_multiple, self.least_followed_pixels
            width, height = size_like(size, request, limits, multiple, least)
            request = request.replace(width=width, height=height)
        if request.starts_from == "image":
            check_can_cover(size, request.width, request.height, limits.max_input_pixels)
        return request

    def take_further_inputs(self, fields: dict[str, Any]) -> dict[str, bytes]:
        """Remove the family's own uploads from a request's fields, and return them by name."""
        return {}

    def fit_to_further_inputs(self, request: R, inputs: Mapping[str, bytes]) -> R:
        """Check those uploads, and settle what follows from them."""
        return request

    def follows_upload(self, request: R) -> bool:
        """Whether its size is taken from its picture or clip, since nobody has named one."""
        is_named = any(map(request.asked, SIZE_FIELDS)) or self.defaults.names(request.kind, *SIZE_FIELDS)
        return bool(request.starts_from) and not is_named

    def follows_clip_rate(self, asked: R) -> bool:
        is_named = asked.asked("fps") or self.defaults.names(asked.kind, "fps")
        return asked.starts_from == "video" and not is_named

    def request_defaults(self) -> Mapping[str, Any]:
        return self.config.request_defaults

    def unread_keys(self) -> list[str]:
        return [key for key in self.config.model_kwargs if key not in self.options_type.model_fields]

    @property
    def checker(self) -> str | None:
        """The guardrail's import string, or None where it is off."""
        if self.options.enable_guardrail and not self.options.guardrail_checker:
            raise ConfigError(
                "model_kwargs.enable_guardrail: name a checker in model_kwargs.guardrail_checker"
            )
        return None if self.options.enable_guardrail is False else self.options.guardrail_checker

    # Starting.

    @classmethod
    def usual_nodes(cls) -> list[str]:
        return [node for node in cls.nodes if node == "vae_encoder" or node not in cls.optional_nodes]

    def notices(self) -> list[str]:
        own = self.options_type.model_fields
        unused = [f"model_kwargs.{key}{did_you_mean(key, own, 0.8)}" for key in self.unread_keys()]
        notices = [f"Accepted for M*'s files, with no effect here: {', '.join(unused)}."] if unused else []
        if self.options.enable_guardrail is False:
            notices.append("The guardrail is off: prompts and frames are not checked.")
        return notices

    def read_configs(self, folder: Path) -> None:
        super().read_configs(folder)
        stated = read_step_policy(read_json(file := folder / "transformer/config.json"), file)
        self.step_policy, self.is_stored_in_fp8 = stated or StepPolicy(), stated is not None

    def weight_sets(self, folder: Path) -> dict[str, list[WeightSet]]:
        self.read_configs(folder)
        folders = {"dit": "transformer", "vae_encoder": "vae", "vae_decoder": "vae"}
        return {node: [WeightSet(name, DIFFUSERS_STEM)] for node, name in folders.items()}

    def open(self, folder: Path | None) -> None:
        assert folder
        super().open(folder)
        self.open_tokenizer(folder)
        if self.architecture.needed_inputs:  # a picture is a video's first frame
            self.modalities -= {"image"}
        if self.checker:
            self.check_checker(self.checker)
        self.defaults = self._read_defaults(self.architecture.size_multiple)
        try:
            for request in self.defaults:
                self.check_default(request)
        except Refused as refusal:
            raise ConfigError(f"request_defaults.{refusal.message}") from None

    def check_checker(self, checker: str) -> None:
        check_installed(checker)

    def check_default(self, request: R) -> None:
        """Refuse a default that only the checkpoint shows to fail every request that leaves it in force."""
        if request.negative_prompt or request.max_sequence_length:
            self.check_text(request.negative_prompt, "negative_prompt")
            self._check_length("negative_prompt", self.tokenize(request, negative=True), request)

    def inherit(self, previous: Self) -> None:
        self.decoders = previous.decoders

    def measure(self) -> None:
        super().measure()
        if self.profile:  # the architecture is known now, and the recipe may depend on it
            self.defaults = self._read_defaults(self.architecture.size_multiple)

    def measured_kwargs(self) -> dict[str, Any]:
        return {**self.result_kwargs(), "enable_guardrail": False}

    def memory_model(self) -> DiffusionMemory | None:
        if not self.profile:
            return None
        return DiffusionMemory(self.profile, self.architecture, self.config, self.plan_request)

    def workload(self) -> DiffusionWorkload | None:
        return (
            self.profile and DiffusionWorkload(self.profile, self.architecture, self.usual_nodes())
        ) or None

    def plan_request(self, fields: Mapping[str, Any], modality: str) -> R:
        """Return the request that these fields would make, with no prompt and only a needed picture."""
        asked = self.request_type.parse(fields, [modality])
        asked.check_asked(self.architecture.size_multiple)
        return self.complete(
            self.defaults.fill(
                asked.replace(starts_from="image" if self.architecture.needed_inputs else None)
            )
        )

    # Requests.

    def accept(self, request: Request) -> DiffusionJob[R]:
        """Check what is cheap first, and the upload last, but for a clip's rate."""
        fields, limits = self.request_type.merge_extras(request.params), self.config.limits
        further = self.take_further_inputs(fields)
        upload, last_image = uploads = take_uploads(fields, request.files)
        envelope = envelope_of(request, uploads, further)
        asked = self.request_type.parse(fields, request.modalities).replace(**envelope)
        asked.check_inputs(self.architecture.inputs, self.architecture.needed_inputs)
        asked.check_asked(self.architecture.size_multiple)
        if upload and self.follows_clip_rate(asked):
            fps = min(max(length_of_clip(upload.data, None, limits, "video")[0], LEAST_FPS), MOST_FPS)
            asked = asked.model_copy(update={"fps": fps})  # which then counts as asked for
        whole = self._with_notices(self.complete(self.defaults.fill(asked)))
        whole = self.fit_to_further_inputs(whole, further) if further else whole
        check_limits(whole, limits, of_size=not self.follows_upload(whole))
        if not (upload or further) and not whole.prompt.strip():
            refuse("prompt", "it is empty; describe what to generate")
        self.check_text(whole.prompt, "prompt")
        self.check_text(whole.negative_prompt, "negative_prompt")
        if upload:
            check_limits(whole := self.fit_to_upload(whole, self._try_upload(whole, upload)), limits)
        if last_image:
            check_picture(last_image, limits, LAST_IMAGE)
        prompts = [self.tokenize(whole, negative=negative) for negative in (False, True)]
        for name, ids in zip(("prompt", "negative_prompt"), prompts, strict=True):
            self._check_length(name, ids, whole)
        settled = self.request_type.model_validate(whole.model_dump())  # as the store and the ranks get it
        return DiffusionJob(
            settled, prompts[: 1 + whole.is_guided], upload.data if upload else None, last_image, further
        )

    def request_fields(self, modality: str) -> Mapping[str, Any]:
        fields = self.request_type.field_schemas(self.architecture.inputs if modality != "image" else ())
        unfit = self.request_type.kinds[self._kind_of(modality)] - {"n"}
        return {name: each for name, each in fields.items() if name not in unfit}

    def field_defaults(self, modality: str) -> Mapping[str, Any]:
        return self.defaults.of(self._kind_of(modality)).fields_to_repeat()

    def fields_to_repeat(self, job: DiffusionJob[R]) -> Mapping[str, Any]:
        return job.request.fields_to_repeat()

    def _kind_of(self, modality: str) -> str:
        return self.request_type(modalities=(modality,)).kind

    def settings_of(self, job: DiffusionJob[R]) -> Mapping[str, Any]:
        return job.request.model_dump(exclude=ENVELOPE)

    def restore(self, request: Request, settings: Mapping[str, Any]) -> DiffusionJob[R]:
        """The job has been accepted, so this server's limits and defaults do not apply."""
        further = self.take_further_inputs(fields := self.request_type.merge_extras(request.params))
        upload, last_image = uploads = take_uploads(fields, request.files)
        whole = self.request_type.model_validate({**settings, **envelope_of(request, uploads, further)})
        prompts = [self.tokenize(whole, negative=each) for each in (False, True)[: 1 + whole.is_guided]]
        return DiffusionJob(whole, prompts, upload.data if upload else None, last_image, further)

    def optional_nodes_of(self, job: DiffusionJob[R]) -> list[str]:
        return ["vae_encoder"] if job.upload or job.further_inputs else []

    def result_options(self) -> Mapping[str, Any]:
        return {**self.result_kwargs(), "guardrail": self.checker}

    def result_kwargs(self) -> Mapping[str, Any]:
        """Return the `model_kwargs` that may change a result, other than those of the guardrail."""
        return {
            key: value
            for key, value in super().result_options().items()
            if key not in (*GUARDRAIL_KEYS, "fused_kernels")
        }

    def cost(self, job: DiffusionJob[R]) -> float:
        request = job.request
        passes = request.n * request.num_inference_steps * len(job.prompt_ids)
        return passes * request.width * request.height * request.latent_frames

    def canary(self) -> Request:
        """Ask for one unguided pass on a small image or video. Its prompt fits any limit."""
        frames = frames_in(2) if self.architecture.needed_inputs else 1
        pixels = min(self.config.limits.max_pixels, self.config.limits.max_video_pixels // frames)
        side = next((side for side in (64, 32) if side**2 <= pixels), self.architecture.size_multiple)
        params = {
            "size": f"{side}x{side}",
            "n": 1,
            "num_inference_steps": 1,
            "guidance_scale": 1,
            "step_cache": False,
            "max_sequence_length": self.request_type().max_sequence_length or self.config.max_seq_len,
            "negative_prompt": "",
            "output_format": "png",
        }
        if not self.architecture.needed_inputs:
            return Request("image", "a", params)
        video = {"num_frames": frames, "output_format": "npy"}
        return Request(
            "video", "a", params | video | dict.fromkeys(self.architecture.needed_inputs, grey_picture())
        )

    def describe(self, job: DiffusionJob[R]) -> Mapping[str, Any]:
        request = job.request
        seconds = request.seconds or round(request.output_frames / request.fps, 3)
        shown = {
            "size": request.resolution,
            "seconds": f"{seconds:g}",
            "output_format": request.output_format,
        }
        return shown | metadata_of(request, request.seed)

    async def run(self, session: Session, job: DiffusionJob[R]) -> None:
        await self.flow_type(session, job, self.decoders, bool(self.checker)).run()

    def _read_defaults(self, size_multiple: int) -> Defaults[R]:
        given, limits = self.request_defaults(), self.config.limits
        return Defaults(self.request_type, self.recipe, given, limits, size_multiple)

    def _with_notices(self, request: R) -> R:
        for name in () if request.is_guided else ("negative_prompt", "guidance_interval"):
            if request.asked(name):
                request = request.with_notice(f"{name} has no weight, since guidance_scale is 1")
        # Neither wish is refused, since some clients send one or the other with every request.
        if request.asked("guardrails") not in (None, bool(self.checker)):
            state = "on" if self.checker else "off"
            notice = f"the guardrail is {state} on this server, and only its operator can change that"
            request = request.with_notice(notice)
        return request

    def _try_upload(self, request: R, upload: Upload) -> tuple[int, int]:
        """Decode all that is needed of it, so that a broken one never reaches a rank. Returns its size."""
        limits = self.config.limits
        if "vae_encoder" not in self.placed_nodes:
            refuse(upload.field, f"{upload.field}-to-video needs the node vae_encoder, which is on no rank")
        if not upload.is_clip:
            return check_picture(upload.data, limits)
        reading = request.reading(limits.max_input_pixels, limits.max_input_frames)
        return check_clip(upload.data, reading, limits.max_decode_s)

    def _check_length(self, name: str, ids: Sequence[int], request: R) -> None:
        limits = {"max_seq_len": self.config.max_seq_len, "max_sequence_length": request.max_sequence_length}
        for limit, most in limits.items():
            if most and len(ids) > most:
                why = f"{len(ids)} tokens, with the templates, are more than the {most} of {limit}"
                refuse(name, why, "context_length_exceeded")
