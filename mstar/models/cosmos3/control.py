"""Control videos, such as depth or edges, which a video follows frame by frame, in chunks if it is long."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mstar import bounded_json
from mstar.config import Limits
from mstar.config.errors import did_you_mean
from mstar.media.upload_check import check_clip, length_of_clip
from mstar.media.uploads import CONTROL_PREFIX, from_data_uri
from mstar.models.cosmos3.architecture import SIZE_MULTIPLE, Cosmos3Architecture
from mstar.models.cosmos3.flow import Cosmos3Flow
from mstar.models.cosmos3.request import CONTROL_FIELDS, HINTS, Cosmos3Request
from mstar.models.diffusion.defaults import Defaults
from mstar.models.diffusion.flow import Snapshot
from mstar.models.diffusion.limits import check_limits, size_like
from mstar.models.diffusion.media_request import LEAST_FPS, MOST_FPS
from mstar.models.diffusion.model import SIZE_FIELDS, DiffusionModel
from mstar.refusal import refuse, refuse_unserved

FIELD = "control_videos"


def take_controls(fields: dict[str, Any]) -> dict[str, bytes]:
    """Remove the control videos from a request's fields, and return them in the model's order."""
    given = fields.pop(FIELD, None) or {}
    with contextlib.suppress(ValueError):
        given = bounded_json.loads(given) if isinstance(given, str) else given
    if not isinstance(given, dict):
        refuse(FIELD, 'should be an object such as {"depth": "data:video/mp4;base64,..."}')
    for hint in given.keys() - HINTS.keys():
        refuse(FIELD, f"{hint[:40]!a} is not one of {', '.join(HINTS)}{did_you_mean(hint[:40], HINTS)}")
    controls = {}
    for hint in HINTS:
        alone = fields.pop(name := CONTROL_PREFIX + hint, None)
        if alone and hint in given:
            refuse(name, f"it is in {FIELD} too; send it once")
        if alone or hint in given:
            controls[hint] = from_data_uri(name, alone or given[hint]).data
    return controls


def with_controls(request: Cosmos3Request, architecture: Cosmos3Architecture) -> Cosmos3Request:
    """Hold a request to what goes with control videos, or to having none."""
    if not request.hints:
        for name in filter(request.asked, CONTROL_FIELDS):
            if name != "control_guidance" or request.control_guidance != 1:
                refuse(name, f"it needs {FIELD}")
        return request
    unfit = {
        "an image": request.kind == "image",
        "sound": request.generate_sound or "audio" in request.modalities,
        "actions": request.action_mode or "action" in request.modalities,
        "a clip to go on from; send a first frame as image": request.starts_from == "video",
        "n above 1": request.n > 1,
        "a distilled checkpoint": architecture.pipeline.distilled_sigmas,
    }
    for what in filter(unfit.get, unfit):
        refuse_unserved(FIELD, f"they do not go with {what}")
    if request.asked("step_cache"):
        request = request.with_notice("step_cache has no weight with control videos")
    return request.replace(step_cache=False, guidance_scale=max(1.0, request.guidance_scale))


def fit_to_controls(
    request: Cosmos3Request, controls: Mapping[str, bytes], defaults: Defaults[Cosmos3Request], limits: Limits
) -> Cosmos3Request:
    """Take the rate, the length and the size from the first control video, where nobody has named them."""

    def is_named(*fields: str) -> bool:
        return any(map(request.asked, fields)) or defaults.names("control", *fields)

    hint, first = next(iter(controls.items()))
    keeps_rate = is_named("fps") or (request.recipe, request.hints) == ("nvidia", ("wsm",))
    fps, frames = length_of_clip(first, request.fps if keeps_rate else None, limits, CONTROL_PREFIX + hint)
    if not LEAST_FPS <= fps <= MOST_FPS:
        refuse(CONTROL_PREFIX + hint, f"it has {fps:g} frames a second, so set fps")
    if is_named("num_frames", "seconds"):
        asked = max(1, round(request.seconds * fps)) if request.seconds else request.num_frames
        if asked > frames:
            request = request.with_notice(f"it has the {frames} frames of its control video, and not {asked}")
        frames = min(frames, asked)
    request = request.replace(fps=fps, num_frames=frames, seconds=None)
    if frames > request.chunk_frames <= request.num_conditional_frames:
        refuse("num_conditional_frames", f"it must be below a chunk's {request.chunk_frames} frames")
    longest = request.replace(num_frames=max(frames, request.chunk_frames))
    check_limits(longest, limits, of_size=False)
    reading = request.reading(limits.max_input_pixels, limits.max_input_frames)
    reading["count"] = frames
    sizes = [
        check_clip(clip, reading, limits.max_decode_s, CONTROL_PREFIX + at) for at, clip in controls.items()
    ]
    if not is_named(*SIZE_FIELDS):
        width, height = size_like(
            sizes[0], longest, limits, SIZE_MULTIPLE, DiffusionModel.least_followed_pixels
        )
        request = request.replace(width=width, height=height)
    check_limits(request.chunk(0), limits)
    return request


@dataclass
class ControlSnapshot(Snapshot):
    """`given` and the rest of its base are about the chunk under way."""

    finished: list[object] = field(default_factory=list)  # the latents of the chunks before it
    tail: object = None  # the pixels that it starts from, until they are encoded
    controls: list[object] = field(default_factory=list)  # the latents of its control videos


class ControlFlow(Cosmos3Flow):
    """A snapshot keeps finished chunks as latents, which are small. After a fault they are decoded again."""

    snapshot_type = ControlSnapshot
    _at: ControlSnapshot

    async def run(self) -> None:
        whole, resumed = self.job.request, list(self._at.finished)
        if self._at == ControlSnapshot():
            await self._check_prompts()
        while True:
            self.request, self._is_prepared = whole.chunk(index := len(self._at.finished)), False
            if not self._at.controls:
                await self._encode_chunk(index)
            latents = (self._at.latents or await self._denoise(whole.seed))["vision"]
            tail = await self._decode_chunk(index, latents)
            if index == len(whole.chunk_starts) - 1:
                break
            self._at = ControlSnapshot(finished=[*self._at.finished, latents], tail=tail)
            await self._save(0)
        for index, latents in enumerate(resumed):
            await self._decode_chunk(index, latents)
        await self.session.call("vae_decoder", "join_chunks")
        self.request = whole
        self.session.emit(await self._write(whole.seed))

    async def encode_prompts(self) -> Sequence[object]:
        prompts = self.job.prompt_ids
        return prompts + prompts[:1] * (self.request.control_guidance != 1)

    async def _prepare(self) -> None:
        await super()._prepare()
        await self.session.call("dit", "add_controls", controls=self._at.controls)

    async def _encode_chunk(self, index: int) -> None:
        whole, at = self.job.request, self._at
        if at.tail is not None:
            at.given, at.tail = await self._encode("take_frames", frames=at.tail), None
        elif not index:
            at.given = await self._encode_upload()
        where = {"fields": whole.model_dump(), "start": whole.chunk_starts[index]}
        at.controls = [
            await self._encode("read_control", clip=clip, hint=hint, **where)
            for hint, clip in self.job.further_inputs.items()
        ]

    async def _decode_chunk(self, index: int, latents: object) -> object:
        """Return the frames that the next chunk starts from."""
        whole = self.job.request
        starts, overlap = whole.chunk_starts, whole.num_conditional_frames
        await self._decode_frames(latents, tail=overlap * (index < len(starts) - 1))
        where = {"start": starts[index], "skip": overlap * (index > 0), "total": whole.num_frames}
        return await self.session.call("vae_decoder", "keep_chunk", **where)

    def _progress(self, share: float) -> float:
        return (len(self._at.finished) + share) / len(self.job.request.chunk_starts)
