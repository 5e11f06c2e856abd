"""The flow of a diffusion request: encode, denoise with a snapshot after each step, decode and write."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple

from mstar.models.budget import Budget
from mstar.models.diffusion.defaults import R
from mstar.models.diffusion.media_request import MediaRequest
from mstar.models.diffusion.request import LEAST_SIZE_MULTIPLE
from mstar.models.diffusion.vae.strips import MOST_STRIPS
from mstar.models.model import Output, Session
from mstar.protocol.ranks import OUT_OF_MEMORY
from mstar.refusal import Refused

DENOISING_SHARE = 0.9  # of an output's progress; decoding is the rest
NOISE_SEEDS = 2**32  # torch's CPU generator drops a seed's higher bits

# What the guardrail says. The flow refuses, and not the node, since only the node's first rank checks.
Verdict = Literal["allowed", "blocked", "failed"]


@dataclass(frozen=True)
class DiffusionJob(Generic[R]):
    request: R
    prompt_ids: list[list[int]]  # of the prompt and, with guidance, of the negative prompt
    upload: bytes | None = None
    last_image: bytes | None = None
    further_inputs: Mapping[str, bytes] = field(default_factory=dict)


@dataclass
class Snapshot:
    """How far a request has got. The tensors are whole, so it resumes on any mesh."""

    given: object = None  # what `vae_encoder` made of the uploads
    output: int = 0  # the index of the one under way. Those before it have been emitted
    steps_done: int = 0
    history: object = None  # what the sampler carries from one timestep to the next
    latents: dict[str, Any] | None = None  # by stream, once the output is denoised
    gate: Sequence[Any] = ()  # the fields of a `StepGate`


class Flow(Generic[R]):
    """One session of one job, from wherever its last snapshot left off."""

    snapshot_type = Snapshot

    def __init__(
        self, session: Session, job: DiffusionJob[R], decoders: Mapping[int, Budget], has_guardrail: bool
    ) -> None:
        """`decoders` counts the videos on each replica of the decoder."""
        self.session, self.job, self.request = session, job, job.request
        self._decoders, self._has_guardrail = decoders, has_guardrail
        self._at = self.snapshot_type(**session.load_snapshot() or {})
        self._is_prepared = False

    async def encode_prompts(self) -> Sequence[object]:
        """Return what `Denoiser.condition` gets for each prompt. A text encoder is called from here."""
        return self.job.prompt_ids

    async def make_outputs(self, seed: int, latents: Mapping[str, Any]) -> list[Output]:
        """Turn the denoised latents of each of the request's `streams` into what its client gets."""
        return [await self.decode(seed, latents["vision"])] if "vision" in latents else []

    async def run(self) -> None:
        if self._at == Snapshot():
            await self._check_prompts()
            self._at.given = await self._encode_upload()
        while (index := self._at.output) < self.request.n:
            seed = self.request.seed + index
            for output in await self.make_outputs(seed, self._at.latents or await self._denoise(seed)):
                self.session.emit(output)
            self._at = Snapshot(self._at.given, index + 1)
            await self._save(0)

    async def decode(self, seed: int, latents: object, sound: tuple[bytes, int, int] | None = None) -> Output:
        """Make the image or the video. `sound` is 16-bit PCM, its rate and its channels."""
        # A guardrail may change the frames, so it must see them first.
        is_streamed = self.request.output_format == "mp4" and not self._has_guardrail
        await self._decode_frames(
            latents, mp4={"fps": self.request.fps, "sound": sound} if is_streamed else None
        )
        return await self._write(seed, sound)

    async def _decode_frames(self, latents: object, **options: object) -> None:
        """`options` are for `VaeDecoder.start`."""
        request, session = self.request, self.session
        # A video keeps GBs between its steps, so the memory plan counts on one at a time.
        async with contextlib.AsyncExitStack() as turn:
            if request.latent_frames > 1:
                await turn.enter_async_context(self._decoders[session.replica("vae_decoder")].reserve(1))
            await self._decode_in_strips(session.pieces("vae_decoder"), latents, options)

    async def _write(self, seed: int, sound: tuple[bytes, int, int] | None = None) -> Output:
        request, session, modality = self.request, self.session, str(self.request.decoded_modality)
        if self._has_guardrail:
            _refuse_unless_allowed(
                await session.call("vae_decoder", "check_frames"), f"the generated {modality}"
            )
        options = {"output_format": request.output_format, "fps": request.fps}
        file = await session.call(
            "vae_decoder", "write", **options, quality=request.output_compression, sound=sound
        )
        metadata = metadata_of(request, seed) | {"output_format": request.output_format}
        metadata["size"] = request.resolution
        if modality == "video":
            metadata |= {"num_frames": request.output_frames, "fps": request.fps}
        return Output(modality, await session.fetch(file), metadata)

    async def _check_prompts(self) -> None:
        prompts = {"prompt": self.request.prompt}
        if (
            min(self.request.guidance_scale, self.request.guidance_at(0)) < 1
        ):  # it is then followed, not avoided
            prompts["negative_prompt"] = self.request.negative_prompt
        for name, prompt in prompts.items() if self._has_guardrail else ():
            if prompt.strip():  # a checker may block an empty one
                verdict = await self.session.call("vae_decoder", "check_prompt", prompt=prompt)
                _refuse_unless_allowed(verdict, "it", name)

    async def _encode_upload(self) -> object:
        given = filter(None, (self.job.upload, self.job.last_image))
        uploads = [each if type(each) is bytes else memoryview(each) for each in given]  # as msgpack takes
        return (
            await self._encode("read", uploads=uploads, fields=self.request.model_dump()) if uploads else None
        )

    async def _encode(self, first_step: str, **args: object) -> object:
        """Give `vae_encoder` its frames by that step, and return their latents."""
        await self.session.call("vae_encoder", first_step, **args)
        while (latents := await self.session.call("vae_encoder", "encode")) is None:
            pass
        return latents

    async def _prepare(self) -> None:
        fields, prompts = self.request.model_dump(), await self.encode_prompts()
        await self.session.call("dit", "prepare", fields=fields, prompts=prompts, given=self._at.given)

    async def _denoise(self, seed: int) -> dict[str, Any]:
        call, at, steps = self.session.call, self._at, self.request.num_inference_steps
        if not self._is_prepared:
            await self._prepare()
            self._is_prepared = True
        await call("dit", "start", seed=seed, done=at.steps_done, history=at.history)
        while at.steps_done < steps:
            gate = StepGate(*at.gate)
            reuses = gate.reuses(is_last=at.steps_done == steps - 1)
            at.history, change = await call("dit", "denoise", reuses=reuses, age=gate.age)
            at.gate = () if change is None else list(gate.after(reuses, change))
            at.steps_done += 1
            if at.history is not None:
                await self._save(DENOISING_SHARE * at.steps_done / steps)
        latents: dict[str, Any] | None = await call("dit", "finish")
        if latents is None:
            raise not_finite("the latents")
        at.latents = latents
        await self._save(DENOISING_SHARE)
        return latents

    async def _decode_in_strips(self, strips: int, latents: object, options: Mapping[str, object]) -> None:
        """Double the strips if memory runs out, so that too hopeful a plan does not waste the denoising."""
        steps = strips * self.request.latent_frames
        try:
            await self.session.call("vae_decoder", "start", latents=latents, strips=strips, **options)
            for done in range(1, steps + 1):
                if await self.session.call("vae_decoder", "decode") is False:
                    raise not_finite("the decoded frames")
                decoded = done / (steps + 1)  # the file is still to be written
                self.session.report_progress(
                    self._progress(DENOISING_SHARE + (1 - DENOISING_SHARE) * decoded)
                )
        except Refused as refusal:
            most = min(MOST_STRIPS, self.request.height // LEAST_SIZE_MULTIPLE)
            if refusal.code != OUT_OF_MEMORY or strips >= most:
                raise
            await self._decode_in_strips(min(2 * strips, most), latents, options)

    async def _save(self, share: float) -> None:
        await self.session.save_snapshot(self._at, self._progress(share))

    def _progress(self, share: float) -> float:
        """Return the progress of the whole job, with `share` of the present output done."""
        return (self._at.output + share) / self.request.n


def metadata_of(request: MediaRequest, seed: int) -> dict[str, Any]:
    """Return what every output of that seed says of itself."""
    notices = list(request.notices)
    if seed >= NOISE_SEEDS:
        notices.append(f"the noise takes a seed's low 32 bits, so seed {seed % NOISE_SEEDS} gives the same")
    return {"seed": seed} | ({"notice": "; ".join(notices)} if notices else {})


def not_finite(what: str) -> Refused:
    cure = "lower guidance_scale, serve in bfloat16 or float32, or check the weights for NaN"
    return Refused(f"{what} overflowed or are not a number; {cure}", status=422)


def _refuse_unless_allowed(verdict: Verdict, what: str, param: str | None = None) -> None:
    field = f"{param}: " if param else ""
    if verdict == "blocked":
        raise Refused(f"{field}the guardrail blocked {what}", param, code="content_policy_violation")
    if verdict != "allowed":
        message = f"{field}the guardrail failed to check {what}; the server's log says why"
        raise Refused(message, param, status=500, code="guardrail_error")


THRESHOLD = 0.25
MOST_IN_A_ROW = 2


class StepGate(NamedTuple):
    """The state of the step cache before a step."""

    age: int = 0  # how many steps ago the last full one began. 0 before the first
    drift: float = 0.0  # the relative changes of the latents since then, added up

    def reuses(self, is_last: bool) -> bool:
        return 0 < self.age <= MOST_IN_A_ROW and self.drift < THRESHOLD and not is_last

    def after(self, has_reused: bool, change: float) -> "StepGate":
        return StepGate(self.age + 1, self.drift + change) if has_reused else StepGate(1, change)
