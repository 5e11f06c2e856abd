"""Holding a request's settings to its mode and to what the checkpoint can do. Each check raises `Refused`."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NoReturn

from mstar.config import Limits
from mstar.models.cosmos3.actions import DOMAINS, canvas_for
from mstar.models.cosmos3.architecture import SIZE_MULTIPLE, Architecture, SoundConfig
from mstar.models.cosmos3.job import Soundtrack
from mstar.models.cosmos3.params import ACTION_FIELDS, CLIP_FIELDS, Params
from mstar.models.cosmos3.settings import Settings
from mstar.models.diffusion.picture import CELL, contained_size, trimmed_size
from mstar.models.diffusion.uploads import Upload
from mstar.models.diffusion.wan.config import frames_in
from mstar.models.model import Refused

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
        return replace(settings, **fixed, use_karras_sigmas=None)  # type: ignore[arg-type]
    if params.flow_shift and not params.use_karras_sigmas:
        return replace(settings, use_karras_sigmas=False)  # they would take the place of the shifted ones
    karras = settings.use_karras_sigmas
    if settings.flow_shift and (architecture.scheduler.use_karras_sigmas if karras is None else karras):
        return settings.noting("flow_shift has no effect unless use_karras_sigmas is false")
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
        for name in ACTION_FIELDS:
            if getattr(params, name):
                refuse(name, "it needs action_mode")
        return settings
    if "image" in modalities:
        refuse_mode("action_mode", "an image has no actions, so ask for a video")
    if why := architecture.why_no_actions:
        refuse_mode("action_mode", f"there are no actions: {why}")
    width = _action_width(settings, architecture)
    given, is_rolled_out = settings.action, settings.action_mode == "forward_dynamics"
    if is_rolled_out and "action" in modalities:
        refuse("action_mode", "forward_dynamics makes a video from actions, and gives no actions")
    if is_rolled_out != bool(given):
        refuse("action", "forward_dynamics needs it" if is_rolled_out else "only forward_dynamics takes it")
    for at, row in enumerate(given or ()):
        if len(row) != width:
            refuse("action", f"row {at} has a width of {len(row)}, but {settings.domain_name} has {width}")
    asked = settings.num_frames - 1 if params.num_frames or params.seconds else None
    chunk = (
        params.action_chunk_size or asked or len(given or ()) or settings.action_chunk_size or DEFAULT_CHUNK
    )
    if asked not in (None, chunk):
        name = "num_frames" if params.num_frames else "seconds"
        refuse(name, f"{chunk} actions make {chunk + 1} frames, not {settings.num_frames}; leave it out")
    if given and len(given) != chunk:
        done = "the last is repeated" if len(given) < chunk else "the rest are left out"
        settings = settings.noting(
            f"action has {len(given)} rows and action_chunk_size is {chunk}, so {done}"
        )
    if params.size or params.width or params.height:
        settings = settings.noting(
            "size has no effect with action_mode: the input and resolution_tier set it"
        )
    return replace(
        settings, num_frames=chunk + 1, seconds=None, action_chunk_size=chunk, raw_action_dim=width
    )


def with_canvas(settings: Settings, source: tuple[int, int], field: str) -> Settings:
    """The encoder sees the source on a canvas. The output is the part of the canvas that the source fills."""
    if min(source) < CELL:
        refuse(field, f"{source[0]}x{source[1]} has a side of less than {CELL} pixels")
    canvas = canvas_for(*trimmed_size(source), settings.resolution_tier)
    width, height = (max(side, SIZE_MULTIPLE) for side in trimmed_size(contained_size(source, *canvas)))
    given, chunk = settings.action, settings.num_frames - 1
    rows = given and (given + given[-1:] * (chunk - len(given)))[:chunk]
    return replace(settings, canvas=canvas, width=width, height=height, action=rows)


def _action_width(settings: Settings, architecture: Architecture) -> int:
    name, config = settings.domain_name, architecture.transformer
    if not name:
        refuse("domain_name", f"name the robot or the camera, as one of {', '.join(DOMAINS)}")
    domain = DOMAINS[name]
    if not (width := domain.width or settings.raw_action_dim):
        refuse("raw_action_dim", f"the domain {name} has no usual width, so give it")
    if settings.raw_action_dim not in (None, width):
        refuse("raw_action_dim", f"an action of {name} has a width of {width}, not {settings.raw_action_dim}")
    if domain.id >= config.num_embodiment_domains or width > (config.action_dim or 0):
        has = f"{config.num_embodiment_domains} domains with a width of up to {config.action_dim}"
        refuse_mode(
            "domain_name",
            f"{name} is domain {domain.id} with a width of {width}, but this checkpoint has {has}",
        )
    return width
