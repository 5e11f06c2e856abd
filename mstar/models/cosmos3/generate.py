"""The Cosmos3 flow: denoising and decoding each output of a job, from wherever its last snapshot left off."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mstar.models.cosmos3.architecture import SIZE_MULTIPLE
from mstar.models.cosmos3.guardrail.verdict import refuse_unless_allowed
from mstar.models.cosmos3.settings import Settings
from mstar.models.cosmos3.strips import MOST_STRIPS
from mstar.models.model import Output, Refused, Session
from mstar.protocol.ranks import OUT_OF_MEMORY
from mstar.protocol.values import ResultFile

DENOISING_SHARE = 0.9  # of an output's progress; decoding is the rest


@dataclass(frozen=True)
class Job:
    modality: str
    settings: Settings
    seed: int
    prompt: str
    prompt_ids: list[int]
    negative_ids: list[int] | None  # None where there is no guidance
    picture: bytes | None


@dataclass
class Snapshot:
    """Its tensors are whole, so it resumes on any mesh."""

    first_frame: object = None
    output: int = 0  # the index of the one under way. Those before it have been emitted
    steps_done: int = 0
    history: object = None  # what the sampler carries from one timestep to the next
    latents: object = None  # once the output is denoised


class Generator:
    """One session of one job."""

    def __init__(
        self, session: Session, job: Job, turns: Mapping[int, asyncio.Lock], *, has_guardrail: bool
    ) -> None:
        """`turns` has a lock for each replica of the decoder."""
        self._turns = turns
        self._session = session
        self._job = job
        self._settings = job.settings
        self._has_guardrail = has_guardrail
        self._at = Snapshot(**session.load_snapshot() or {})
        self._is_prepared = False

    async def run(self, metadata_of: Callable[[int], Mapping[str, Any]]) -> None:
        if self._at == Snapshot():
            await self._begin()
        while (index := self._at.output) < self._settings.n:
            seed = self._job.seed + index
            if self._at.latents is None:
                await self._denoise(seed)
            path = await self._session.fetch(await self._decode())
            self._session.emit(Output(self._job.modality, path, metadata_of(seed)))
            self._at = Snapshot(self._at.first_frame, index + 1)
            await self._save(0)

    async def _begin(self) -> None:
        job, settings, call = self._job, self._settings, self._session.call
        prompts = {"prompt": job.prompt}
        if settings.guidance_scale < 1:  # the negative prompt is then followed, not avoided
            prompts["negative_prompt"] = settings.negative_prompt
        for name, prompt in prompts.items() if self._has_guardrail else ():
            if prompt.strip():  # NVIDIA's blocks an empty one
                refuse_unless_allowed(await call("vae_decoder", "check_prompt", prompt=prompt), "it", name)
        if job.picture is not None:
            self._at.first_frame = await call(
                "vae_encoder", "encode", picture=job.picture, width=settings.width, height=settings.height
            )

    async def _denoise(self, seed: int) -> None:
        job, settings, call, at = self._job, self._settings, self._session.call, self._at
        if not self._is_prepared:
            await call(
                "dit",
                "prepare",
                prompt_ids=job.prompt_ids,
                negative_ids=job.negative_ids,
                size=(settings.latent_frames, settings.height, settings.width),
                fps=settings.fps,
                first_frame=at.first_frame,
            )
            self._is_prepared = True
        steps = settings.num_inference_steps
        await call(
            "dit",
            "start",
            seed=seed,
            num_inference_steps=steps,
            flow_shift=settings.flow_shift,
            karras=settings.use_karras_sigmas,
            done=at.steps_done,
            history=at.history,
        )
        while at.steps_done < steps:
            at.history = await call(
                "dit", "denoise", scale=settings.guidance_scale, interval=settings.guidance_interval
            )
            at.steps_done += 1
            if at.history is not None:
                await self._save(DENOISING_SHARE * at.steps_done / steps)
        at.latents = await call("dit", "finish")
        if at.latents is None:
            message = "the latents overflowed; lower guidance_scale, or serve in bfloat16 or float32"
            raise Refused(message, status=422)
        await self._save(DENOISING_SHARE)

    async def _decode(self) -> ResultFile:
        settings, call = self._settings, self._session.call
        # A video keeps GBs between its steps, so the memory plan counts on one at a time.
        is_video = settings.num_frames > 1
        async with (
            self._turns[self._session.replica("vae_decoder")] if is_video else contextlib.nullcontext()
        ):
            await self._decode_in(self._session.pieces("vae_decoder"), self._at.latents)
        if self._has_guardrail:
            verdict = await call("vae_decoder", "check_frames")
            refuse_unless_allowed(verdict, f"the generated {self._job.modality}")
        file: ResultFile = await call(
            "vae_decoder",
            "write",
            output_format=settings.output_format,
            fps=settings.fps,
            quality=settings.output_compression,
        )
        return file

    async def _decode_in(self, strips: int, latents: object) -> None:
        """Or in more of them, so that a plan that was too hopeful does not waste the denoising."""
        steps = strips * self._settings.latent_frames
        try:
            await self._session.call("vae_decoder", "start", latents=latents, strips=strips)
            for done in range(1, steps + 1):
                await self._session.call("vae_decoder", "decode")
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
