"""`Denoiser`: the base of the node `dit`, which runs the denoising loop a step at a time.

Each SP rank denoises its own run of the tokens. With `cfg_size: 2`, each half runs one pass of guidance.
Both halves get both results, and take the same step.
"""

import contextlib
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from mstar.config import ConfigError
from mstar.layers import fp8, fused
from mstar.layers.video_attention import advice_for, choose_video_kernel
from mstar.models.checkpoint import read_json
from mstar.models.diffusion.defaults import R
from mstar.models.diffusion.memory import BATCHED_TOKENS
from mstar.models.diffusion.node import DiffusionNode
from mstar.models.diffusion.samplers import SCHEDULERS, Sampler, sampler_for
from mstar.models.diffusion.sequence import Segment, SequenceShard, Video
from mstar.models.diffusion.step_cache import Residuals, indicator, relative_change
from mstar.models.diffusion.vae.config import frames_in
from mstar.models.node import NodeContext, RequestState, step
from mstar.models.quantization import StepPolicy

log = logging.getLogger("mstar.kernels")


@dataclass
class Denoising(Generic[R]):
    """One output, from its first timestep to its last."""

    request: R
    sequence: SequenceShard
    prompts: list[Any]  # what `condition` made of each. None where the other half runs that pass
    sampler: Sampler
    times: Tensor  # what `embed_timesteps` made of the schedule
    policy: StepPolicy
    residuals: Residuals | None = None
    indicator: Tensor | None = None  # what the step cache saw of the latents before this step


class Denoiser(DiffusionNode, ABC, Generic[R]):
    """A family loads its transformer in its constructor, and gives `condition` and `predict`."""

    head_dim = 128
    """Of its attention, for the trial of the kernels."""

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        self.scheduler_config = read_json(self.folder / "scheduler/scheduler_config.json")
        try:  # diffusers validates its config only on use, so use it once before the weights load
            scheduler, x = self.schedule(self.model.request_type(num_inference_steps=2)), torch.zeros(1, 1)
            scheduler.step(x, scheduler.timesteps[0], x)
        except (LookupError, ValueError, TypeError, NotImplementedError) as error:
            raise ConfigError(f"checkpoint: scheduler_config.json cannot be served: {error}") from None

    # What a family says.

    @abstractmethod
    def condition(self, prompt: Any, sequence: SequenceShard) -> Any:
        """Make what every pass needs of one prompt, such as its keys and values, from `encode_prompts`."""

    @abstractmethod
    def predict(self, denoising: Denoising[R], x: Tensor, prompt: Any) -> Tensor:
        """Run one pass from the result of `embed`, and return the velocity of this rank's tokens."""

    def predict_together(self, denoising: Denoising[R], x: Tensor, prompts: Sequence[Any]) -> list[Tensor]:
        """Run the passes of a small request, which would leave a GPU waiting for its host, as one batch."""
        return [self.predict(denoising, x, prompt) for prompt in prompts]

    def embed(self, denoising: Denoising[R]) -> Tensor:
        """Do what the passes of one timestep have in common."""
        return denoising.sampler.sample.to(self.context.dtype)

    def bypass(self, denoising: Denoising[R], x: Tensor) -> Tensor:
        """For the step cache: return the velocity that there would be with no transformer block at all."""
        return torch.zeros_like(denoising.sampler.sample)

    def embed_timesteps(self, timesteps: Tensor) -> Tensor:
        """Prepare a whole schedule's timesteps on the device, so that no step waits for a copy."""
        return timesteps.to(self.context.device)

    def segments(self, request: R, given: Any) -> list[Segment]:
        """Lay out the sequence, which begins with a `Video`. `given` is from `vae_encoder`, or None."""
        architecture = self.model.architecture
        return [Video(request, architecture.vae, architecture.patch_size, given)]

    def schedule(self, request: R) -> Any:
        """Return the checkpoint's scheduler, with its timesteps set."""
        kind, shift = SCHEDULERS[self.scheduler_config["_class_name"]]
        scheduler = kind.from_config(
            self.scheduler_config | ({shift: request.flow_shift} if request.flow_shift else {})
        )
        scheduler.set_timesteps(request.num_inference_steps)
        return scheduler

    def warm_up_prompt(self) -> object:
        """Return any argument that `condition` takes."""
        return [0, 1]

    # The loop.

    def warm_up(self) -> None:
        context = self.context
        if context.device.type != "cuda":
            return self._run_small()
        kernel = choose_video_kernel(context.device, context.dtype, self.head_dim)
        if context.is_first:
            log.info("a full-size video's attention runs on %s", kernel)
            if advice := advice_for(kernel, context.device):
                log.warning("%s", advice)
        with fused.on_trial() if self.model.options.fused_kernels is not False else contextlib.nullcontext():
            return self._run_small()

    def _run_small(self) -> None:
        context, state = self.context, RequestState()
        # One token would not show a wrong stride in a kernel that is on trial.
        side = max(32, self.model.architecture.size_multiple) * (4 if context.device.type == "cuda" else 1)
        passes, frames = context.cfg.world_size, frames_in(context.sp.world_size)
        fields = {"width": side, "height": side, "num_frames": frames, "num_inference_steps": 2}
        self.prepare(state, fields | {"guidance_scale": passes}, [self.warm_up_prompt()] * passes)
        self.start(state, seed=0)
        # The second loads the kernels of the scheduler's corrector. A CPU would only read all weights again.
        for _ in state["denoising"].sampler.timesteps[: 1 if context.device.type == "cpu" else 2]:
            state["denoising"].policy = StepPolicy(0, 0)  # so that FP8 products are tried too
            self.denoise(state)
        self.finish(state)

    @step
    def prepare(
        self,
        state: RequestState,
        fields: Mapping[str, Any],
        prompts: Sequence[Any],
        given: Any = None,
    ) -> None:
        """Make what stays the same for all timesteps and all outputs of a request."""
        request, cfg, sp = self.request_of(fields), self.context.cfg, self.context.sp
        sequence = SequenceShard(self.segments(request, given), sp.world_size, sp.rank, self.context.device)
        own = [
            self.condition(prompt, sequence) if which % cfg.world_size == cfg.rank else None
            for which, prompt in enumerate(prompts)
        ]
        state["prepared"] = request, sequence, own

    @step
    def start(self, state: RequestState, seed: int, done: int = 0, history: Tensor | None = None) -> None:
        """Begin an output, or go on with one from what its `done`-th `denoise` returned on any mesh."""
        request, sequence, prompts = state["prepared"]
        scheduler = self.schedule(request)
        sampler = sampler_for(scheduler, sequence, seed)
        times = self.embed_timesteps(scheduler.timesteps)
        denoising = Denoising(request, sequence, prompts, sampler, times, self.model.step_policy)
        state["denoising"] = denoising
        tensors = Residuals.TENSORS if request.caches_steps else 0
        cached = sampler.sample.new_zeros(len(sampler.sample), tensors, sequence.width)
        if history is not None:
            own = history[sequence.own].to(self.context.device)
            own, kept = own.tensor_split([own.size(1) - tensors], 1)
            sampler.restore(done, own)
            cached.copy_(kept)
        if request.caches_steps:
            denoising.residuals = Residuals(cached)
        if request.caches_steps and self.context.is_in_first_sp_group:
            whole = self.context.sp.all_gather(sampler.sample, 0, sequence.sizes)
            denoising.indicator = _indicator_of(denoising, whole) if self.context.is_first else None

    @step
    def denoise(
        self, state: RequestState, reuses: bool = False, age: int = 0
    ) -> tuple[Tensor | None, float | None]:
        """Denoise for one timestep. With the step cache, it `reuses` the full step of `age` steps ago or not.

        Returns the history of all tokens for a snapshot and, with the step cache, how far the latents have
        moved. After the last timestep there is neither.
        """
        denoising: Denoising[R] = state["denoising"]
        sampler, residuals = denoising.sampler, denoising.residuals
        request, timestep = denoising.request, sampler.timesteps[sampler.done]
        x, passes = self.embed(denoising), request.passes_at(timestep)
        if residuals:
            bypass = self.bypass(denoising, x).float()
            # Guidance may have begun since.
            known = request.passes_at(sampler.timesteps[sampler.done - age]) if age else []
            if reuses and set(passes) <= set(known):
                velocities = {which: residuals.predict(which, bypass, age) for which in passes}
            else:
                velocities = self._run_passes(denoising, x, passes)
            if not reuses:
                for which, velocity in velocities.items():
                    residuals.record(which, velocity - bypass, age if which in known else None)
        else:
            velocities = self._run_passes(denoising, x, passes)
        sampler.step(request.guide(velocities, timestep))
        return self._report(denoising)

    @step
    def finish(self, state: RequestState) -> dict[str, Tensor | bytes] | None:
        """Return the whole latents of the request's `streams`, or None where any are not finite."""
        request, sequence, _ = state["prepared"]
        sample = state.pop("denoising").sampler.sample
        if not self.context.is_in_first_sp_group:  # the other SP groups hold copies
            return None
        sample = self.context.sp.all_gather(sample, 0, sequence.sizes)
        if not self.context.is_first or not (sample := sample.cpu()).isfinite().all():
            return None
        return {name: each for name, each in sequence.unpack(sample).items() if name in request.streams}

    def _run_passes(self, denoising: Denoising[R], x: Tensor, passes: list[int]) -> dict[int, Tensor]:
        """Return each pass's velocity, in float32. One half runs the even passes, and the other the odd."""
        cfg, sampler = self.context.cfg, denoising.sampler
        halves = [[which for which in passes if which % cfg.world_size == at] for at in range(cfg.world_size)]
        prompts = [denoising.prompts[which] for which in halves[cfg.rank]]
        with fp8.products(allowed=denoising.policy.allows_products(sampler.done, len(sampler.timesteps))):
            if len(prompts) > 1 and sum(denoising.sequence.sizes) <= BATCHED_TOKENS:
                own = self.predict_together(denoising, x, prompts)
            else:
                own = [self.predict(denoising, x, prompt) for prompt in prompts]
        if cfg.world_size > 1:
            sample = denoising.sampler.sample
            mine = torch.stack(own) if own else sample.new_empty(0, *sample.shape, dtype=self.context.dtype)
            own = list(cfg.all_gather(mine.to(self.context.dtype), 0, list(map(len, halves))))
        return {which: each.float() for which, each in zip(itertools.chain(*halves), own, strict=True)}

    def _report(self, denoising: Denoising[R]) -> tuple[Tensor | None, float | None]:
        """Only the first rank's result counts, so only its SP group gathers."""
        sampler, sizes = denoising.sampler, denoising.sequence.sizes
        if not self.context.is_in_first_sp_group or sampler.done == len(sampler.timesteps):
            return None, None
        if not denoising.residuals:
            return self.context.sp.all_gather(sampler.history(), 0, sizes), None
        history = torch.cat([sampler.history(), denoising.residuals.tensors], 1)
        history = self.context.sp.all_gather(history, 0, sizes)
        if (before := denoising.indicator) is None:
            return None, None
        denoising.indicator = _indicator_of(denoising, history[:, 0])
        return history, relative_change(before, denoising.indicator)


def _indicator_of(denoising: Denoising[Any], whole_sample: Tensor) -> Tensor:
    sampler, video = denoising.sampler, denoising.sequence.segments[0]
    latents = video.to_latents(whole_sample[: video.tokens, : video.features])
    return indicator(latents, sampler.sigmas[sampler.done])
