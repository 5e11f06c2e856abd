"""`Denoiser`: the base of the node `dit`, which runs the denoising loop a step at a time.

Each SP rank denoises its own run of the tokens. With `cfg_size: 2`, each half runs one pass of guidance.
Both halves get both results, and take the same step.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

import torch
from diffusers.schedulers.scheduling_unipc_multistep import UniPCMultistepScheduler
from torch import Tensor

from mstar.config import ConfigError
from mstar.models.checkpoint import read_json
from mstar.models.diffusion.defaults import R
from mstar.models.diffusion.node import DiffusionNode
from mstar.models.diffusion.samplers import Sampler, sampler_for
from mstar.models.diffusion.sequence import Segment, SequenceShard, Video
from mstar.models.diffusion.step_cache import Residuals, indicator, relative_change
from mstar.models.diffusion.vae.config import frames_in
from mstar.models.node import NodeContext, RequestState, step


@dataclass
class Denoising(Generic[R]):
    """One output, from its first timestep to its last."""

    request: R
    sequence: SequenceShard
    prompts: list[Any]  # what `condition` made of each. None where the other half runs that pass
    sampler: Sampler
    times: Tensor  # what `embed_timesteps` made of the schedule
    residuals: Residuals | None = None
    indicator: Tensor | None = None  # what the step cache saw of the latents before this step


class Denoiser(DiffusionNode, ABC, Generic[R]):
    """A family loads its transformer in its constructor, and gives `condition` and `predict`."""

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        self.scheduler_config = read_json(self.folder / "scheduler/scheduler_config.json")
        try:  # diffusers validates its config only on use, so use it once before the weights load
            scheduler, x = self.schedule(self.model.request_type(num_inference_steps=2)), torch.zeros(1, 1)
            scheduler.step(x, scheduler.timesteps[0], x)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise ConfigError(f"checkpoint: scheduler_config.json cannot be served: {error}") from None

    # What a family says.

    @abstractmethod
    def condition(self, prompt: Any, sequence: SequenceShard) -> Any:
        """Make what every pass needs of one prompt, such as its keys and values, from `encode_prompts`."""

    @abstractmethod
    def predict(self, denoising: Denoising[R], x: Tensor, prompt: Any) -> Tensor:
        """Run one pass from the result of `embed`, and return the velocity of this rank's tokens."""

    def embed(self, denoising: Denoising[R]) -> Tensor:
        """Do what the passes of one timestep have in common."""
        return denoising.sampler.sample.to(self.context.dtype)

    def bypass(self, denoising: Denoising[R], x: Tensor) -> Tensor:
        """For the step cache: return the velocity that there would be with no transformer block at all."""
        return torch.zeros_like(denoising.sampler.sample)

    def embed_timesteps(self, timesteps: Tensor) -> Tensor:
        """Prepare a whole schedule's timesteps on the device, so that no step waits for a copy."""
        return timesteps.to(self.context.device)

    def segments(self, request: R, given: Tensor | None) -> list[Segment]:
        """Lay out the sequence. It begins with a `Video`, and `given` is the latents of the upload."""
        architecture = self.model.architecture
        return [Video(request, architecture.vae, architecture.patch_size, given)]

    def schedule(self, request: R) -> Any:
        """Return diffusers' scheduler, with its timesteps set."""
        shift = {"flow_shift": request.flow_shift} if request.flow_shift else {}
        scheduler: Any = UniPCMultistepScheduler.from_config(self.scheduler_config | shift)
        scheduler.set_timesteps(request.num_inference_steps)
        return scheduler

    def warm_up_prompt(self) -> object:
        """Return any argument that `condition` takes."""
        return [0, 1]

    # The loop.

    def warm_up(self) -> None:
        context, state, side = (
            self.context,
            RequestState(0, Path()),
            max(32, self.model.architecture.size_multiple),
        )
        passes, frames = context.cfg.world_size, frames_in(context.sp.world_size)
        fields = {"width": side, "height": side, "num_frames": frames, "num_inference_steps": 2}
        self.prepare(state, fields | {"guidance_scale": passes}, [self.warm_up_prompt()] * passes)
        self.start(state, seed=0)
        # The second loads the kernels of the scheduler's corrector. A CPU would only read all weights again.
        for _ in state["denoising"].sampler.timesteps[: 1 if context.device.type == "cpu" else 2]:
            self.denoise(state)
        self.finish(state)

    @step
    def prepare(
        self,
        state: RequestState,
        fields: Mapping[str, Any],
        prompts: Sequence[Any],
        given: Tensor | None = None,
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
        denoising = Denoising(request, sequence, prompts, sampler, self.embed_timesteps(scheduler.timesteps))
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

        def passes_at(index: int) -> int:
            is_guided = denoising.request.guidance_at(sampler.timesteps[index]) != 1
            return len(denoising.prompts) if is_guided else 1

        x, passes = self.embed(denoising), passes_at(sampler.done)
        if residuals:
            bypass = self.bypass(denoising, x).float()
            known = passes_at(sampler.done - age) if age else 0  # guidance may have begun since
            if reuses and passes <= known:
                velocities = [residuals.predict(which, bypass, age) for which in range(passes)]
            else:
                velocities = self._run_passes(denoising, x, passes)
            if not reuses:
                for which, velocity in enumerate(velocities):
                    residuals.record(which, velocity - bypass, age if which < known else None)
        else:
            velocities = self._run_passes(denoising, x, passes)
        velocity, *unguided = velocities
        scale = denoising.request.guidance_at(sampler.timesteps[sampler.done])
        sampler.step(unguided[0] + scale * (velocity - unguided[0]) if unguided else velocity)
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

    def _run_passes(self, denoising: Denoising[R], x: Tensor, passes: int) -> list[Tensor]:
        """Return the velocity with the prompt and with any negative one, in float32. Each half runs one."""
        cfg, prompts = self.context.cfg, denoising.prompts[:passes]
        own = [self.predict(denoising, x, prompt) for prompt in prompts if prompt is not None]
        if cfg.world_size > 1:
            sample = denoising.sampler.sample
            mine = own[0][None] if own else sample.new_empty(0, *sample.shape, dtype=self.context.dtype)
            own = list(cfg.all_gather(mine.to(self.context.dtype), 0, [1, passes - 1]))
        return [each.float() for each in own]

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
