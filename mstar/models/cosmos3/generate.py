"""The Cosmos3 flow: denoising and decoding each output of a job, from wherever its last snapshot left off."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mstar.models.cosmos3 import droid
from mstar.models.cosmos3.architecture import SIZE_MULTIPLE
from mstar.models.cosmos3.guardrail.verdict import refuse_unless_allowed
from mstar.models.cosmos3.job import Job
from mstar.models.cosmos3.outputs import outputs_of
from mstar.models.diffusion.step_gate import StepGate
from mstar.models.diffusion.wan.strips import MOST_STRIPS
from mstar.models.model import Session
from mstar.protocol.ranks import OUT_OF_MEMORY
from mstar.protocol.values import ResultFile
from mstar.refusal import Refused

DENOISING_SHARE = 0.9  # of an output's progress; decoding is the rest


@dataclass
class Snapshot:
    """Its tensors are whole, so it resumes on any mesh."""

    given: object = None  # the latents of the picture or the clip
    output: int = 0  # the index of the one under way. Those before it have been emitted
    steps_done: int = 0
    history: object = None  # what the sampler carries from one timestep to the next
    latents: dict[str, Any] | None = None  # by stream, once the output is denoised
    gate: Sequence[Any] = ()  # the fields of a `StepGate`


class Generator:
    """One session of one job."""

    def __init__(
        self,
        session: Session,
        job: Job,
        turns: Mapping[int, asyncio.Lock],
        *,
        has_guardrail: bool,
        sound_node: str,
    ) -> None:
        """`turns` has a lock for each replica of the decoder."""
        self._turns = turns
        self._session = session
        self._job = job
        self._settings = job.settings
        self._has_guardrail = has_guardrail
        self._sound_node = sound_node
        self._at = Snapshot(**session.load_snapshot() or {})
        self._is_prepared = False

    async def run(self) -> None:
        if self._at == Snapshot():
            await self._check_prompts()
            await self._encode()
        while (index := self._at.output) < self._settings.n:
            seed = self._job.seed + index
            latents = self._at.latents or await self._denoise(seed)
            pcm = path = None
            if "sound" in latents:
                pcm = await self._session.call(self._sound_node, "decode_sound", latents=latents["sound"])
                if pcm is None:
                    raise _not_finite("the decoded samples of sound")
            if "vision" in latents:
                path = await self._session.fetch(await self._decode(latents["vision"], pcm))
            for output in outputs_of(self._job, seed, path, pcm, latents.get("action")):
                self._session.emit(output)
            self._at = Snapshot(self._at.given, index + 1)
            await self._save(0)

    async def _check_prompts(self) -> None:
        prompts = {"prompt": self._job.prompt}
        if self._settings.guidance_scale < 1:  # the negative prompt is then followed, not avoided
            prompts["negative_prompt"] = self._settings.negative_prompt
        for name, prompt in prompts.items() if self._has_guardrail else ():
            if prompt.strip():  # NVIDIA's blocks an empty one
                verdict = await self._session.call("vae_decoder", "check_prompt", prompt=prompt)
                refuse_unless_allowed(verdict, "it", name)

    async def _encode(self) -> None:
        if source := self._job.source:
            await self._session.call("vae_encoder", "read", **source._asdict())
            for _ in range(max(self._job.clean_frames) + 1):
                self._at.given = await self._session.call("vae_encoder", "encode")

    async def _prepare(self) -> None:
        job, settings, actions = self._job, self._settings, None
        if settings.action_mode:
            actions = {
                "domain": settings.domain,
                "steps": settings.action_chunk_size,
                "width": settings.raw_action_dim,
                "given": settings.action,
                "state": settings.robot_state and droid.flip_gripper(settings.robot_state),
            }
        await self._session.call(
            "dit",
            "prepare",
            prompt_ids=job.prompt_ids,
            negative_ids=job.negative_ids,
            size=(settings.latent_frames, settings.height, settings.width),
            fps=settings.fps,
            given=self._at.given,
            clean_frames=job.clean_frames,
            sound_tokens=job.soundtrack.tokens if job.soundtrack else 0,
            actions=actions,
        )

    async def _denoise(self, seed: int) -> dict[str, Any]:
        settings, call, at = self._settings, self._session.call, self._at
        if not self._is_prepared:
            await self._prepare()
            self._is_prepared = True
        steps = settings.num_inference_steps
        await call(
            "dit",
            "start",
            seed=seed,
            num_inference_steps=steps,
            flow_shift=settings.flow_shift,
            karras=settings.use_karras_sigmas,
            even=settings.recipe == "nvidia" and not settings.use_karras_sigmas,
            done=at.steps_done,
            history=at.history,
            caches_steps=self._job.caches_steps,
        )
        while at.steps_done < steps:
            gate = StepGate(*at.gate)
            reuses = gate.reuses(is_last=at.steps_done == steps - 1)
            at.history, change = await call(
                "dit",
                "denoise",
                scale=settings.guidance_scale,
                interval=settings.guidance_interval,
                reuses=reuses,
                age=gate.age,
            )
            at.gate = () if change is None else list(gate.after(reuses, change))
            at.steps_done += 1
            if at.history is not None:
                await self._save(DENOISING_SHARE * at.steps_done / steps)
        latents: dict[str, Any] | None = await call("dit", "finish", streams=self._job.streams)
        if latents is None:
            raise _not_finite("the latents")
        at.latents = latents
        await self._save(DENOISING_SHARE)
        return latents

    async def _decode(self, latents: object, pcm: bytes | None) -> ResultFile:
        settings, call, track = self._settings, self._session.call, self._job.soundtrack
        # A video keeps GBs between its steps, so the memory plan counts on one at a time.
        is_video = settings.latent_frames > 1
        async with (
            self._turns[self._session.replica("vae_decoder")] if is_video else contextlib.nullcontext()
        ):
            await self._decode_in(self._session.pieces("vae_decoder"), latents)
        if self._has_guardrail:
            verdict = await call("vae_decoder", "check_frames")
            refuse_unless_allowed(verdict, f"the generated {self._job.modality}")
        file: ResultFile = await call(
            "vae_decoder",
            "write",
            output_format=settings.output_format,
            fps=settings.fps,
            quality=settings.output_compression,
            # The last token reaches past the end.
            sound=(pcm[: 2 * track.channels * track.samples], track.rate, track.channels)
            if pcm and track
            else None,
        )
        return file

    async def _decode_in(self, strips: int, latents: object) -> None:
        """Or in more of them, so that a plan that was too hopeful does not waste the denoising."""
        steps = strips * self._settings.latent_frames
        try:
            await self._session.call("vae_decoder", "start", latents=latents, strips=strips)
            for done in range(1, steps + 1):
                if await self._session.call("vae_decoder", "decode") is False:
                    raise _not_finite("the decoded frames")
                decoded = done / (steps + 1)  # the file is still to be written
                self._session.report_progress(
                    self._progress(DENOISING_SHARE + (1 - DENOISING_SHARE) * decoded)
                )
        except Refused as refusal:
            most = min(MOST_STRIPS, self._settings.height // SIZE_MULTIPLE)
            if refusal.code != OUT_OF_MEMORY or strips >= most:
                raise
            await self._decode_in(min(2 * strips, most), latents)

    async def _save(self, share: float) -> None:
        await self._session.save_snapshot(self._at, self._progress(share))

    def _progress(self, share: float) -> float:
        """Of the whole job, with `share` of the present output done."""
        return (self._at.output + share) / self._settings.n


def _not_finite(what: str) -> Refused:
    cure = "lower guidance_scale, serve in bfloat16 or float32, or check the weights for NaN"
    return Refused(f"{what} overflowed or are not a number; {cure}", status=422)
