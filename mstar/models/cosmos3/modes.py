"""Holding a request's settings to its mode and to what the checkpoint can do. Each check raises `Refused`."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NoReturn

from mstar.config import Limits
from mstar.media.picture import CELL, contained_size, trimmed_size
from mstar.media.uploads import Upload
from mstar.models.cosmos3 import droid
from mstar.models.cosmos3.actions import DOMAINS, canvas_for
from mstar.models.cosmos3.architecture import SIZE_MULTIPLE, Architecture, SoundConfig
from mstar.models.cosmos3.job import Soundtrack
from mstar.models.cosmos3.params import ACTION_FIELDS, CLIP_FIELDS, Params
from mstar.models.cosmos3.settings import Settings
from mstar.models.diffusion.wan.config import frames_in
from mstar.refusal import Refused

DEFAULT_CHUNK = 16


def refuse(name: str, why: str, code: str | None = None) -> NoReturn:
    raise Refused(f"{name}: {why}", name, code=code)


def refuse_mode(name: str, why: str) -> NoReturn:
    refuse(name, why, "unsupported_parameter")


def with_schedule(settings: Settings, params: Params, architecture: Architecture) -> Settings:
    if sigmas := architecture.pipeline.distilled_sigmas:
        fixed = {"num_inference_steps": len(sigmas), "guidance_scale": 1, "flow_shift": None}
        for name, value in (fixed | {"use_karras_sigmas": False}).items():
            if getattr(params, name) not in (None, value):
                how = f"{len(sigmas)} steps on its own schedule, without guidance"
                refuse(name, f"this checkpoint is distilled, and runs {how}; leave it out")
        settings = replace(settings, **fixed, use_karras_sigmas=None)  # type: ignore[arg-type]
    for name in ("negative_prompt", "guidance_interval") if settings.guidance_scale == 1 else ():
        if getattr(params, name):
            settings = settings.noting(f"{name} has no weight, since guidance_scale is 1")
    return settings


def with_sound(
    settings: Settings, params: Params, modalities: Collection[str], why_silent: str | None, limits: Limits
) -> Settings:
    if "audio" in modalities:
        if params.generate_sound is False:
            refuse("generate_sound", "it is false, but output_modalities has audio")
        settings = replace(settings, generate_sound=True)
    if not settings.generate_sound:
        if params.sound_duration:
            refuse("sound_duration", "it needs generate_sound")
        return settings
    if "image" in modalities:
        refuse_mode("generate_sound", "an image has no sound, so ask for a video")
    if why_silent:
        refuse_mode("generate_sound", f"there is no sound: {why_silent}")
    if (seconds := _sound_seconds(settings)) > limits.max_sound_s:
        name = "sound_duration" if settings.sound_duration else "generate_sound"
        refuse(name, f"{seconds:g} s of sound are more than the {limits.max_sound_s:g} of limits.max_sound_s")
    if settings.output_format == "npy" and "audio" not in modalities:
        return settings.noting("an npy file has no sound; ask for mp4, or for audio on /generate")
    return settings


def soundtrack_of(settings: Settings, sound: SoundConfig) -> Soundtrack:
    samples = max(1, int(_sound_seconds(settings) * sound.sampling_rate))
    return Soundtrack(math.ceil(samples / sound.hop), samples, sound.sampling_rate, sound.dec_out_channels)


def _sound_seconds(settings: Settings) -> float:
    return settings.sound_duration or settings.num_frames / settings.fps


def check_source(settings: Settings, params: Params, upload: Upload | None) -> None:
    """Whether the mode has the picture or the clip that it needs. The file itself is not looked at."""
    is_clip = bool(upload and upload.is_clip)
    for name in CLIP_FIELDS if settings.action_mode or not is_clip else ():
        if getattr(params, name):
            refuse(name, "it applies only to video-to-video, which takes a video and no action_mode")
    if settings.action_mode == "inverse_dynamics" and not is_clip:
        refuse("video", "inverse_dynamics finds the actions between a video's frames, so send one")
    if settings.action_mode and not upload:
        refuse(
            "image", f"{settings.action_mode} starts from what the robot sees, so send an image or a video"
        )
    if not upload or settings.action_mode:
        return
    if settings.num_frames == 1:
        why = "it becomes the first frame of a video" if not is_clip else "it is continued as a video"
        refuse(
            upload.field, f"{why}, so ask for {frames_in(2)} frames or more; editing an image is not served"
        )
    indexes, name = settings.condition_frame_indexes_vision, "condition_frame_indexes_vision"
    if is_clip and not (indexes and max(indexes) < settings.latent_frames):
        last = settings.latent_frames - 1
        refuse(
            name,
            f"name one or more of the latent frames 0 to {last}, which {settings.num_frames} frames have",
        )


def with_actions(
    settings: Settings, params: Params, modalities: Collection[str], architecture: Architecture
) -> Settings:
    """The frames follow from the actions. `with_canvas` gives the size."""
    if not settings.action_mode:
        for name in (*ACTION_FIELDS, "domain_id"):
            if getattr(params, name):
                refuse(name, "it needs action_mode")
        return settings
    if "image" in modalities:
        refuse_mode("action_mode", "an image has no actions, so ask for a video")
    if why := architecture.why_no_actions:
        refuse_mode("action_mode", f"there are no actions: {why}")
    given, is_rolled_out = settings.action, settings.action_mode == "forward_dynamics"
    if is_rolled_out and "action" in modalities:
        refuse("action_mode", "forward_dynamics makes a video from actions, and gives no actions")
    if is_rolled_out != bool(given):
        refuse("action", "forward_dynamics needs it" if is_rolled_out else "only forward_dynamics takes it")
    width = _action_width(settings, architecture)
    for at, row in enumerate(given or ()):
        if len(row) != width:
            refuse("action", f"row {at} has a width of {len(row)}, but {_name_domain(settings)} has {width}")
    for name in (
        ("use_resolution_template", "use_duration_template") if settings.recipe == "diffusers" else ()
    ):
        if getattr(params, name) is False:
            refuse(
                name, "with the recipe diffusers the caption of actions always has those facts; leave it out"
            )
    return replace(_with_chunk(settings, params), raw_action_dim=width)


def _with_chunk(settings: Settings, params: Params) -> Settings:
    rows = len(settings.action or ())
    asked = settings.num_frames - 1 if params.num_frames or params.seconds else None
    chunk = params.action_chunk_size or asked or rows or settings.action_chunk_size or DEFAULT_CHUNK
    if asked not in (None, chunk, chunk - 1):  # some clients leave the first frame out of their count
        name = "num_frames" if params.num_frames else "seconds"
        refuse(name, f"{chunk} actions make {chunk + 1} frames, not {settings.num_frames}; leave it out")
    if rows not in (0, chunk):
        mismatch = f"has {rows} rows and action_chunk_size is {chunk}"
        if settings.recipe != "diffusers":
            refuse("action", f"it {mismatch}; send as many, or leave action_chunk_size and num_frames out")
        done = "the last is repeated" if rows < chunk else "the rest are left out"
        settings = settings.noting(f"action {mismatch}, so {done}")
    return replace(settings, num_frames=chunk + 1, seconds=None, action_chunk_size=chunk)


def check_robot_state(settings: Settings, *, is_droid: bool) -> None:
    if not settings.action_mode:
        return
    if is_droid and settings.action_mode != "policy":
        refuse_mode(
            "action_mode", "the DROID checkpoint is trained as a policy alone; serve cosmos3_nano for this"
        )
    if is_droid and not settings.robot_state:
        why = "the DROID policy gives joint targets from the robot's present state"
        refuse("robot_state", f"{why}, so send the positions of its 7 joints and of its gripper")
    if settings.robot_state and not is_droid:
        why = (
            "only the DROID policy takes it, and this model gives poses; serve it with `model: cosmos3_droid`"
        )
        refuse_mode("robot_state", why)


def with_canvas(settings: Settings, params: Params, source: tuple[int, int], field: str) -> Settings:
    """The encoder sees the source on a canvas. The output is the part of the canvas that the source fills."""
    if min(source) < CELL:
        refuse(field, f"{source[0]}x{source[1]} has a side of less than {CELL} pixels")
    content = droid.PICTURE if settings.robot_state else trimmed_size(source)
    canvas = canvas_for(*content, settings.resolution_tier)
    width, height = (max(side, SIZE_MULTIPLE) for side in trimmed_size(contained_size(content, *canvas)))
    # NVIDIA's notebooks send the input's own size, as it is stored and so perhaps before its rotation.
    fitting = source, source[::-1], canvas, (width, height)
    asked = params.size or (params.width, params.height)
    if not any(asked[0] in (None, wide) and asked[1] in (None, high) for wide, high in fitting):
        refuse(
            "size",
            f"with actions the input and resolution_tier set it, here to {width}x{height}; leave it out",
        )
    given, chunk = settings.action, settings.num_frames - 1
    rows = given and (given + given[-1:] * (chunk - len(given)))[:chunk]
    return replace(settings, canvas=canvas, width=width, height=height, action=rows)


def _action_width(settings: Settings, architecture: Architecture) -> int:
    name, config, asked = settings.domain_name, architecture.transformer, settings.raw_action_dim
    if not name and settings.domain_id is None:
        refuse("domain_name", f"name the robot or the camera, by domain_id or as one of {', '.join(DOMAINS)}")
    if name and settings.domain != DOMAINS[name].id:
        refuse("domain_id", f"{name} is domain {DOMAINS[name].id}; give one or the other")
    usual = next((each.width for each in DOMAINS.values() if each.id == settings.domain), None)
    if settings.robot_state:
        usual = droid.WIDTH
    elif settings.domain_id is not None:  # a checkpoint of the user's may give any domain any width
        usual = asked or (len(settings.action[0]) if settings.action else usual)
    if not (width := usual or asked):
        refuse("raw_action_dim", f"{_name_domain(settings)} has no usual width, so give it")
    if asked not in (None, width):
        cure = "" if settings.robot_state else "; for another width, name the domain by domain_id"
        refuse(
            "raw_action_dim",
            f"an action of {_name_domain(settings)} has a width of {width}, not {asked}{cure}",
        )
    if settings.domain >= config.num_embodiment_domains or width > (config.action_dim or 0):
        has = f"{config.num_embodiment_domains} domains with a width of up to {config.action_dim}"
        refuse_mode(
            "domain_name" if name else "domain_id",
            f"this is domain {settings.domain} with a width of {width}, but this checkpoint has {has}",
        )
    return width


def _name_domain(settings: Settings) -> str:
    return settings.domain_name or f"domain {settings.domain_id}"
