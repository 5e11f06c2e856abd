"""From a request to a job: its fields, its picture or clip, and its prompts."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from msgspec import convert

from mstar.config import ConfigError, DeploymentConfig
from mstar.media.picture import check_can_cover
from mstar.media.upload_check import Reading, check_clip, check_picture, rate_of_clip, reading_of
from mstar.media.uploads import Upload, take_upload
from mstar.models.cosmos3 import modes
from mstar.models.cosmos3.architecture import Architecture
from mstar.models.cosmos3.defaults import SIZE_FIELDS, Defaults, kind_of
from mstar.models.cosmos3.job import Job, Source
from mstar.models.cosmos3.modes import refuse
from mstar.models.cosmos3.params import LEAST_FPS, MOST_FPS, Params, merge_extras
from mstar.models.cosmos3.settings import Settings, check_limits, names_size, resolve, with_size_of
from mstar.models.diffusion.wan.config import frames_in
from mstar.models.model import Model, Request
from mstar.refusal import Refused

if TYPE_CHECKING:
    from mstar.models.cosmos3.prompts import PromptEncoder

UNLIMITED = 2**31 - 1


class Intake:
    def __init__(
        self,
        model: Model[Job],
        architecture: Architecture,
        prompts: "PromptEncoder",
        defaults: Defaults,
        *,
        nodes: Collection[str],
        why_silent: str | None,
        has_guardrail: bool,
    ) -> None:
        self._check_text = model.check_text
        self._config: DeploymentConfig = model.config
        self._architecture, self._prompts, self._defaults = architecture, prompts, defaults
        self._nodes, self._why_silent, self._has_guardrail = nodes, why_silent, has_guardrail
        try:
            self._check_defaults()
        except Refused as refusal:
            raise ConfigError(f"request_defaults.{refusal.message}") from None

    def accept(self, request: Request) -> Job:
        """What is cheap is checked first, and the file last, but for a clip's rate."""
        fields, limits, modalities = merge_extras(request.params), self._config.limits, request.modalities
        upload = take_upload(fields, request.files)
        params = Params.parse(fields, has_actions="action" in modalities)
        kind = kind_of(modalities, params)
        params = self._with_rate_of(upload, params, kind)
        settings = resolve(kind, params, self._defaults.of(kind, params.recipe))
        modes.check_robot_state(settings, is_droid=self._defaults.is_droid)
        settings = modes.with_schedule(settings, params, self._architecture)
        settings = modes.with_actions(settings, params, modalities, self._architecture)
        settings = modes.with_sound(settings, params, modalities, self._why_silent, limits)
        settings = self._with_guardrail(settings, params)
        follows_source = bool(upload) and not (names_size(params) or self._defaults.names(kind, *SIZE_FIELDS))
        check_limits(settings, limits, of_size=not (settings.action_mode or follows_source))
        modes.check_source(settings, params, upload)
        if not upload and not request.prompt.strip():
            refuse("prompt", "it is empty; describe what to generate")
        self._check_text(request.prompt, "prompt")
        self._check_text(settings.negative_prompt, "negative_prompt")
        if upload:
            settings = self._with_source(settings, params, upload, follows_source)
        return self._job_of(request, settings, upload, is_new=True)

    def restore(self, request: Request, settings: Mapping[str, Any]) -> Job:
        """It has been accepted, so this server's limits do not apply. Its checkpoint may be another."""
        resolved, upload = (
            convert(settings, Settings),
            take_upload(merge_extras(request.params), request.files),
        )
        if resolved.generate_sound and self._why_silent:
            modes.refuse_mode("generate_sound", f"there is no sound: {self._why_silent}")
        if resolved.action_mode:
            modes.with_actions(resolved, Params(), request.modalities, self._architecture)
        asked = Params(
            num_inference_steps=resolved.num_inference_steps, guidance_scale=resolved.guidance_scale
        )
        modes.with_schedule(resolved, asked, self._architecture)
        return self._job_of(request, resolved, upload, is_new=False)

    def _check_defaults(self) -> None:
        """Those that only the checkpoint shows to fail every request that leaves them in force."""
        for settings in self._defaults:
            if settings.generate_sound and self._why_silent:
                refuse("generate_sound", f"there is no sound: {self._why_silent}")
            if settings.negative_prompt:
                self._check_text(settings.negative_prompt, "negative_prompt")
            if settings.negative_prompt or settings.max_sequence_length:
                self._tokenize("negative_prompt", settings.negative_prompt, settings, is_limited=True)

    def _with_rate_of(self, upload: Upload | None, params: Params, kind: str) -> Params:
        """As with its size, a clip's rate counts unless the request or the operator names one."""
        is_named = params.fps or params.robot_state or self._defaults.names(kind, "fps")
        if is_named or not (upload and upload.is_clip):
            return params
        fps = rate_of_clip(upload.data, self._config.limits)
        return params.model_copy(update={"fps": min(max(fps, LEAST_FPS), MOST_FPS)})

    def _with_guardrail(self, settings: Settings, params: Params) -> Settings:
        """Neither wish is refused, since NVIDIA's cookbook sends one or the other with every request."""
        if params.guardrails in (None, self._has_guardrail):
            return settings
        state = "on" if self._has_guardrail else "off"
        return settings.noting(
            f"the guardrail is {state} on this server, and only its operator can change that"
        )

    def _with_source(
        self, settings: Settings, params: Params, upload: Upload, takes_its_size: bool
    ) -> Settings:
        """Decode all that is needed of it, so that a broken one never reaches a rank."""
        limits = self._config.limits
        if "vae_encoder" not in self._nodes:
            mode = settings.action_mode or f"{upload.field}-to-video"
            refuse(upload.field, f"{mode} needs the node vae_encoder, which is on no rank")
        settings = replace(settings, plays_clip=upload.is_clip)
        if reading := self._reading_of(settings, upload):
            size = check_clip(upload.data, reading, limits.max_decode_s)
        else:
            size = check_picture(upload.data, limits)
        if settings.action_mode:
            check_limits(settings := modes.with_canvas(settings, params, size, upload.field), limits)
            return settings
        if takes_its_size:
            check_limits(settings := with_size_of(size, settings, limits), limits)
        if not upload.is_clip:
            check_can_cover(size, settings.width, settings.height, limits.max_input_pixels)
        return settings

    def _reading_of(self, settings: Settings, upload: Upload) -> Reading | None:
        if not upload.is_clip:
            return None
        from_end = settings.condition_video_keep == "last" and not settings.action_mode
        count = frames_in(max(_clean_frames(settings, upload)) + 1)
        return reading_of(count, settings.fps if settings.plays_clip else None, from_end, self._config.limits)

    def _job_of(self, request: Request, settings: Settings, upload: Upload | None, *, is_new: bool) -> Job:
        prompt_ids = self._tokenize("prompt", request.prompt, settings, is_new)
        negative_ids = self._tokenize("negative_prompt", settings.negative_prompt, settings, is_new)
        source, sound = None, self._architecture.sound
        if upload:
            fitting = "contain" if settings.canvas else "stretch" if upload.is_clip else "cover"
            fitting = "droid" if settings.robot_state else fitting
            if reading := self._reading_of(settings, upload):
                reading["max_pixels"] = reading["max_frames"] = UNLIMITED  # it has been checked
            size = settings.canvas or (settings.width, settings.height)
            source = Source(upload.data, reading, UNLIMITED, fitting, *size)
        return Job(
            request.modalities,
            settings,
            request.seed,
            request.prompt,
            prompt_ids,
            negative_ids if settings.guidance_scale != 1 else None,
            source,
            _clean_frames(settings, upload) if upload else (),
            modes.soundtrack_of(settings, sound) if settings.generate_sound and sound else None,
        )

    def _tokenize(self, name: str, prompt: str, settings: Settings, is_limited: bool) -> list[int]:
        ids = self._prompts.encode(prompt, settings, negative=name == "negative_prompt")
        limits = {
            "max_seq_len": self._config.max_seq_len,
            "max_sequence_length": settings.max_sequence_length,
        }
        for limit, most in limits.items() if is_limited else ():
            if most and len(ids) > most:
                why = f"{len(ids)} tokens, with the templates, are more than the {most} of {limit}"
                refuse(name, why, "context_length_exceeded")
        return ids


def _clean_frames(settings: Settings, upload: Upload) -> tuple[int, ...]:
    if settings.action_mode == "inverse_dynamics":
        return tuple(range(settings.latent_frames))
    is_continued = upload.is_clip and not settings.action_mode
    return tuple(sorted(set(settings.condition_frame_indexes_vision))) if is_continued else (0,)
