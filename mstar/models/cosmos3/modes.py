"""Holding a request to its mode and to what the checkpoint can do. Each check raises `Refused`."""

from mstar.config import Limits
from mstar.media.picture import CELL, contained_size, trimmed_size
from mstar.models.cosmos3.actions import DOMAINS, DROID_PICTURE, DROID_WIDTH, WIDTH_BY_DATA_SET, canvas_for
from mstar.models.cosmos3.architecture import SIZE_MULTIPLE, Cosmos3Architecture
from mstar.models.cosmos3.request import ACTION_FIELDS, CLIP_FIELDS, Cosmos3Request
from mstar.refusal import refuse, refuse_unserved

DEFAULT_CHUNK = 16
ADVISED_FPS = 10, 30


def with_schedule(request: Cosmos3Request, architecture: Cosmos3Architecture) -> Cosmos3Request:
    if not (sigmas := architecture.pipeline.distilled_sigmas):
        return request
    fixed = {"num_inference_steps": len(sigmas), "guidance_scale": 1, "flow_shift": None}
    for name, value in (fixed | {"use_karras_sigmas": False}).items():
        if request.asked(name) not in (None, value):
            how = f"{len(sigmas)} steps on its own schedule, without guidance"
            refuse(name, f"this checkpoint is distilled, and runs {how}; leave it out")
    return request.replace(**fixed, use_karras_sigmas=None)


def with_sound(request: Cosmos3Request, why_silent: str | None, limits: Limits) -> Cosmos3Request:
    if "audio" in request.modalities:
        if request.asked("generate_sound") is False:
            refuse("generate_sound", "it is false, but output_modalities has audio")
        request = request.replace(generate_sound=True)
    if not request.generate_sound:
        if request.asked("sound_duration"):
            refuse("sound_duration", "it needs generate_sound")
        return request
    if request.kind == "image":
        refuse_unserved("generate_sound", "an image has no sound, so ask for a video")
    if why_silent:
        refuse_unserved("generate_sound", f"there is no sound: {why_silent}")
    if (seconds := request.sound_seconds) > limits.max_sound_s:
        name = "sound_duration" if request.sound_duration else "generate_sound"
        refuse(name, f"{seconds:g} s of sound are more than the {limits.max_sound_s:g} of limits.max_sound_s")
    if request.output_format == "npy" and "audio" not in request.modalities:
        return request.with_notice("an npy file has no sound; ask for mp4, or for audio on /generate")
    return request


def check_upload(request: Cosmos3Request) -> None:
    """Check that the mode has the picture or the clip that it needs. The file itself is not looked at."""
    is_clip, mode = request.starts_from == "video", request.action_mode
    for name in filter(request.asked, CLIP_FIELDS if mode or not is_clip else ()):
        refuse(name, "it applies only to video-to-video, which takes a video and no action_mode")
    if mode == "inverse_dynamics" and not is_clip:
        refuse("video", "inverse_dynamics finds the actions between a video's frames, so send one")
    if mode and not request.starts_from:
        refuse("image", f"{mode} starts from what the robot sees, so send an image or a video")
    indexes, count = request.condition_frame_indexes_vision, request.latent_frames
    if is_clip and not mode and not (indexes and max(indexes) < count):
        why = (
            f"name one or more of the latent frames 0 to {count - 1}, which {request.num_frames} frames have"
        )
        refuse("condition_frame_indexes_vision", why)


def with_rate_notice(request: Cosmos3Request) -> Cosmos3Request:
    """A phone's clip may set a rate that nobody chose."""
    least, most = ADVISED_FPS
    if not request.plays_clip or request.action_mode or least <= request.fps <= most:
        return request
    return request.with_notice(f"NVIDIA advises {least} to {most} fps, and this has {request.fps:g}; set fps")


def check_droid_policy(request: Cosmos3Request, domain: int) -> None:
    """`domain` is the deployment's. Another one's outputs would be taken for joint targets."""
    if request.action_mode != "policy":
        why = "the DROID checkpoint is trained as a policy alone; serve cosmos3_nano for this"
        refuse_unserved("action_mode", why)
    if not request.robot_state:
        why = "the DROID policy gives joint targets from the robot's present state"
        refuse("robot_state", f"{why}, so send the positions of its 7 joints and of its gripper")
    if request.domain != domain:
        name = "domain_name" if request.domain_id is None else "domain_id"
        refuse(name, f"this policy was trained on domain {domain}, and not on {request.domain}; leave it out")


def with_actions(request: Cosmos3Request, architecture: Cosmos3Architecture) -> Cosmos3Request:
    """The frames follow from the actions. `with_canvas` gives the size."""
    if not request.action_mode:
        for name in filter(request.asked, (*ACTION_FIELDS, "domain_id", "format_prompt_as_json")):
            refuse(name, "it needs action_mode")
        return request
    if request.kind == "image":
        refuse_unserved("action_mode", "an image has no actions, so ask for a video")
    if why := architecture.why_no_actions:
        refuse_unserved("action_mode", f"there are no actions: {why}")
    given, is_rolled_out = request.action, request.action_mode == "forward_dynamics"
    if is_rolled_out and "action" in request.modalities:
        refuse("action_mode", "forward_dynamics makes a video from actions, and gives no actions")
    if is_rolled_out != bool(given):
        refuse("action", "forward_dynamics needs it" if is_rolled_out else "only forward_dynamics takes it")
    width = _action_width(request, architecture)
    for at, row in enumerate(given or ()):
        if len(row) != width:
            refuse("action", f"row {at} has a width of {len(row)}, but {_name_domain(request)} has {width}")
    for name in "use_resolution_template", "use_duration_template":
        if request.recipe == "diffusers" and request.asked(name) is False:
            why = "with the recipe diffusers the caption of actions always has those facts; leave it out"
            refuse(name, why)
    if request.asked("view_point") and request.recipe == "nvidia" and not request.prompt.strip():
        request = request.with_notice("view_point has no weight, since an empty prompt gets no caption")
    return _with_chunk(request).replace(raw_action_dim=width)


def with_canvas(request: Cosmos3Request, upload: tuple[int, int]) -> Cosmos3Request:
    """The encoder sees the upload on a canvas. The output is the part of the canvas that the upload fills."""
    if min(upload) < CELL:
        refuse(str(request.starts_from), f"{upload[0]}x{upload[1]} has a side of less than {CELL} pixels")
    content = DROID_PICTURE if request.robot_state else trimmed_size(upload)
    canvas = canvas_for(*content, request.resolution_tier)
    width, height = (max(side, SIZE_MULTIPLE) for side in trimmed_size(contained_size(content, *canvas)))
    # NVIDIA's notebooks send the input's own size, as it is stored and so perhaps before its rotation.
    fitting = upload, upload[::-1], canvas, (width, height)
    asked = request.size or (request.asked("width"), request.asked("height"))
    if not any(asked[0] in (None, wide) and asked[1] in (None, high) for wide, high in fitting):
        why = f"with actions the input and resolution_tier set it, here to {width}x{height}; leave it out"
        refuse("size", why)
    given, chunk = request.action, request.num_frames - 1
    rows = given and (given + given[-1:] * (chunk - len(given)))[:chunk]
    return request.replace(canvas=canvas, width=width, height=height, action=rows)


def _with_chunk(request: Cosmos3Request) -> Cosmos3Request:
    rows, name = len(request.action or ()), next(filter(request.asked, ("num_frames", "seconds")), None)
    asked = request.num_frames - 1 if name else None
    chunk = request.asked("action_chunk_size") or asked or rows or request.action_chunk_size or DEFAULT_CHUNK
    if name and asked not in (chunk, chunk - 1):  # some clients leave the first frame out of their count
        refuse(name, f"{chunk} actions make {chunk + 1} frames, not {request.num_frames}; leave it out")
    if rows not in (0, chunk):
        mismatch = f"has {rows} rows and action_chunk_size is {chunk}"
        if request.recipe != "diffusers":
            refuse("action", f"it {mismatch}; send as many, or leave action_chunk_size and num_frames out")
        done = "the last is repeated" if rows < chunk else "the rest are left out"
        request = request.with_notice(f"action {mismatch}, so {done}")
    return request.replace(num_frames=chunk + 1, seconds=None, action_chunk_size=chunk)


def _action_width(request: Cosmos3Request, architecture: Cosmos3Architecture) -> int:
    name, config, asked = request.domain_name, architecture.transformer, request.raw_action_dim
    if not name and request.domain_id is None:
        refuse("domain_name", f"name the robot or the camera, by domain_id or as one of {', '.join(DOMAINS)}")
    if name and request.domain != DOMAINS[name].id:
        refuse("domain_id", f"{name} is domain {DOMAINS[name].id}; give one or the other")
    usual = next((each.width for each in DOMAINS.values() if each.id == request.domain), None)
    if request.robot_state:
        usual = DROID_WIDTH
    elif request.domain_id is not None or name in WIDTH_BY_DATA_SET:  # by its id, a domain has any width
        usual = asked or (len(request.action[0]) if request.action else usual)
    if not (width := usual or asked):
        refuse("raw_action_dim", f"{_name_domain(request)} has no usual width, so give it")
    if asked not in (None, width):
        cure = "" if request.robot_state else "; for another width, name the domain by domain_id"
        refuse(
            "raw_action_dim",
            f"an action of {_name_domain(request)} has a width of {width}, not {asked}{cure}",
        )
    if request.domain >= config.num_embodiment_domains or width > (config.action_dim or 0):
        has = f"{config.num_embodiment_domains} domains with a width of up to {config.action_dim}"
        why = f"this is domain {request.domain} with a width of {width}, but this checkpoint has {has}"
        refuse_unserved("domain_name" if name else "domain_id", why)
    return width


def _name_domain(request: Cosmos3Request) -> str:
    return request.domain_name or f"domain {request.domain_id}"
