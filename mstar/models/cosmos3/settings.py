"""`Settings`: a request's `Params` with the defaults filled in, checked against the deployment's limits."""

import math
from dataclasses import dataclass, replace

from mstar.config import Limits
from mstar.models.cosmos3.actions import DOMAINS, Mode, ViewPoint
from mstar.models.cosmos3.architecture import SIZE_MULTIPLE
from mstar.models.cosmos3.params import ACTION_FIELDS, CLIP_FIELDS, Params, Recipe
from mstar.models.diffusion.wan.config import FRAMES_PER_LATENT, frames_in, latent_frames_in
from mstar.refusal import Refused

FORMATS = {"image": ("png", "jpeg", "webp"), "video": ("mp4", "npy")}
LONGEST_SIDE = 16368  # WebP and H.264 end at about 2**14
# The bounds of a size that is taken from a picture or a clip.
LEAST_FOLLOWED_PIXELS = 256 * 256
MOST_FOLLOWED_RATIO = 4
SAME_NAME = {
    "n",
    "fps",
    "negative_prompt",
    "num_inference_steps",
    "guidance_scale",
    "guidance_interval",
    "flow_shift",
    "use_karras_sigmas",
    "use_system_prompt",
    "use_resolution_template",
    "use_duration_template",
    "output_format",
    "output_compression",
    "max_sequence_length",
    "step_cache",
    "generate_sound",
    "sound_duration",
    "action_mode",
    "domain_id",
    "format_prompt_as_json",
    *CLIP_FIELDS,
    *ACTION_FIELDS,
}


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to the checkpoint. A stored job that lacks a field means its default here."""

    output_format: str
    num_frames: int
    seconds: float | None = None  # set if the request gave its length in seconds
    recipe: Recipe = "diffusers"
    width: int = 1024
    height: int = 1024
    n: int = 1
    fps: float = 24.0
    negative_prompt: str = ""
    num_inference_steps: int = 35
    guidance_scale: float = 6.0
    guidance_interval: tuple[float, float] | None = None
    flow_shift: float | None = None
    use_karras_sigmas: bool | None = None
    use_system_prompt: bool | None = None
    use_resolution_template: bool = True
    use_duration_template: bool = True
    output_compression: int = 100
    max_sequence_length: int | None = None
    step_cache: bool = False
    condition_frame_indexes_vision: tuple[int, ...] = (0, 1)
    condition_video_keep: str = "first"
    plays_clip: bool = False  # by time, with square pixels. Format 1's jobs took frames as they are stored
    generate_sound: bool = False
    sound_duration: float | None = None
    action_mode: Mode | None = None
    domain_name: str | None = None
    domain_id: int | None = None
    action_chunk_size: int | None = None
    raw_action_dim: int | None = None
    action: tuple[tuple[float, ...], ...] | None = None
    robot_state: tuple[float, ...] | None = None  # set for the DROID policy alone
    format_prompt_as_json: bool = True
    resolution_tier: int = 480
    view_point: ViewPoint = "ego_view"
    canvas: tuple[int, int] | None = None  # with actions, the size at which the source is encoded
    notices: tuple[str, ...] = ()  # for the client

    def noting(self, notice: str) -> "Settings":
        return replace(self, notices=(*self.notices, notice))

    @property
    def size(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def medium(self) -> str:
        return "image" if self.num_frames == 1 else "video"

    @property
    def domain(self) -> int:
        return DOMAINS[str(self.domain_name)].id if self.domain_id is None else self.domain_id

    @property
    def latent_frames(self) -> int:
        return latent_frames_in(self.num_frames)

    @property
    def output_frames(self) -> int:
        """Fewer than `num_frames` for a chunk of actions that does not fill its last latent frame."""
        return frames_in(self.latent_frames)


def names_size(params: Params) -> bool:
    return bool(params.size or params.width or params.height)


def with_size_of(source: tuple[int, int], settings: Settings, limits: Limits) -> Settings:
    """The source's size, or its shape where it is tiny or has more pixels than the default or the limits."""
    most = min(
        settings.width * settings.height, limits.max_pixels, limits.max_video_pixels // settings.num_frames
    )
    pixels = min(max(math.prod(source), LEAST_FOLLOWED_PIXELS), most)
    ratio = min(max(source[0] / source[1], 1 / MOST_FOLLOWED_RATIO), MOST_FOLLOWED_RATIO)
    sides = math.sqrt(pixels * ratio), math.sqrt(pixels / ratio)
    for rounded in (round, math.floor):
        width, height = (max(1, rounded(side / SIZE_MULTIPLE)) * SIZE_MULTIPLE for side in sides)
        if width * height <= most:
            break
    return replace(settings, width=width, height=height)


def resolve(kind: str, params: Params, base: Settings) -> Settings:
    if kind == "image" and (params.seconds or (params.num_frames or 1) > 1):
        name = "seconds" if params.seconds else "num_frames"
        raise Refused(f"{name}: an image has one frame, so ask for a video", name)
    settings, medium = apply(params, base), "image" if kind == "image" else "video"
    if settings.output_format not in FORMATS[medium]:
        formats = " or ".join(FORMATS[medium])
        raise Refused(
            f"output_format: {medium}s come as {formats}, not {params.output_format}", "output_format"
        )
    if params.output_compression not in (None, 100) and settings.output_format not in ("jpeg", "webp"):
        raise Refused("output_compression: it applies only to jpeg and webp", "output_compression")
    return settings


def apply(params: Params, base: Settings) -> Settings:
    width, height = params.size or (params.width or base.width, params.height or base.height)
    if (params.width or width, params.height or height) != (width, height):
        raise Refused(f"size: {width}x{height} contradicts width and height; give one or the other", "size")
    settings = replace(
        base, width=width, height=height, **params.model_dump(include=SAME_NAME, exclude_none=True)
    )
    if params.flow_shift and params.use_karras_sigmas:
        raise Refused(
            "flow_shift: Karras sigmas have no shift; leave it or use_karras_sigmas out", "flow_shift"
        )
    if params.flow_shift or params.use_karras_sigmas:  # each takes the other's place
        settings = replace(settings, flow_shift=params.flow_shift, use_karras_sigmas=not params.flow_shift)
    if params.domain_name or params.domain_id is not None:
        settings = replace(settings, domain_name=params.domain_name, domain_id=params.domain_id)
    seconds = params.seconds or (None if params.num_frames else base.seconds)
    frames = params.num_frames or base.num_frames
    if seconds:
        frames = 1 + FRAMES_PER_LATENT * max(1, round((seconds * settings.fps - 1) / FRAMES_PER_LATENT))
        if params.num_frames not in (None, frames):
            raise Refused(
                f"seconds: {seconds:g} at {settings.fps:g} fps is {frames} frames, but num_frames is "
                f"{params.num_frames}; give one or the other",
                "seconds",
            )
    return replace(settings, num_frames=frames, seconds=seconds)


def check_limits(settings: Settings, limits: Limits, *, of_size: bool = True) -> None:
    pixels, frames = settings.width * settings.height if of_size else 0, settings.num_frames
    length = "action_chunk_size" if settings.action_mode else "seconds" if settings.seconds else "num_frames"
    for name, amount, unit, limit in (
        ("n", settings.n, "outputs", "max_n"),
        ("num_inference_steps", settings.num_inference_steps, "steps", "max_steps"),
        ("size", pixels, f"pixels ({settings.size})", "max_pixels"),
        (length, frames, f"frames at {settings.fps:g} fps" if settings.seconds else "frames", "max_frames"),
        (length if frames > 1 else "size", pixels * frames, "pixels x frames", "max_video_pixels"),
    ):
        if amount > (most := getattr(limits, limit)):
            raise Refused(f"{name}: {amount} {unit} are more than the {most} of limits.{limit}", name)
    if of_size and max(settings.width, settings.height) > LONGEST_SIDE:
        raise Refused(f"size: {settings.size} has a side longer than {LONGEST_SIDE}", "size")
