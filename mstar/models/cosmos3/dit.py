"""The node `dit`: the denoising loop. Each SP rank denoises its own run of the tokens.

With `cfg_size: 2`, each half runs one pass of guidance. Both get both results, and take the same step.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteScheduler
from diffusers.schedulers.scheduling_unipc_multistep import UniPCMultistepScheduler
from torch import Tensor

from mstar.checkpoint.weight_files import DIFFUSERS_STEM
from mstar.config import ConfigError
from mstar.layers.weights import Weights
from mstar.models.checkpoint import read_json
from mstar.models.cosmos3.architecture import Architecture
from mstar.models.cosmos3.compiled import compile_layers
from mstar.models.cosmos3.options import Options
from mstar.models.cosmos3.segments import Actions, Sound, Vision, angles
from mstar.models.cosmos3.transformer import Conditioning, Transformer
from mstar.models.diffusion.samplers import FlowEuler, Sampler, UniPC
from mstar.models.diffusion.sequence import Segment, SequenceShard
from mstar.models.diffusion.step_cache import Residuals, indicator, relative_change
from mstar.models.node import Node, NodeContext, RequestState, step


@dataclass(frozen=True)
class DenoiseInputs:
    """What stays the same for all timesteps and all `n` outputs of a request."""

    sequence: SequenceShard
    # The prompt, and with guidance the negative one. None where the other half runs that pass.
    prompts: list[Conditioning | None]


class Dit(Node):
    weight_files = ("transformer/*.safetensors",)
    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        assert context.checkpoint is not None
        folder = context.checkpoint
        self.architecture = Architecture.read(folder)
        self.scheduler_config = read_json(folder / "scheduler/scheduler_config.json")
        self._check_scheduler()
        weights = Weights(
            folder / "transformer", DIFFUSERS_STEM, context.device, context.dtype, context.advance
        )
        self.transformer = Transformer(weights, self.architecture.transformer, context.tp, context.sp)
        if Options.of(context.config.model_kwargs).compile:
            compile_layers(self.transformer, context.sp)

    def warm_up(self) -> None:
        state = RequestState(0, Path())
        negative = [0, 1] if self.context.cfg.world_size > 1 else None
        self.prepare(state, [0, 1], negative, (self.context.sp.world_size, 32, 32), 24.0)
        self.start(state, seed=0, num_inference_steps=2)
        # The second loads the kernels of the scheduler's corrector. A CPU would only read all weights again.
        for _ in state["sampler"].timesteps[: 1 if self.context.device.type == "cpu" else 2]:
            self.denoise(state, 1.0)
        self.finish(state, ["vision"])

    @step
    def prepare(
        self,
        state: RequestState,
        prompt_ids: Sequence[int],
        negative_ids: Sequence[int] | None,
        size: Sequence[int],
        fps: float,
        given: Tensor | None = None,
        clean_frames: Sequence[int] = (),
        sound_tokens: int = 0,
        actions: Mapping[str, Any] | None = None,
    ) -> None:
        """Lay out the sequence and encode the prompts. `size` is the latent frames, height and width."""
        config, scale = self.architecture.transformer, self.architecture.vae.scale_factor_spatial
        latent_size = size[0], size[1] // scale, size[2] // scale
        segments: list[Segment] = [Vision(config, latent_size, fps, given, clean_frames)]
        segments += [Sound(config, sound_tokens)] if sound_tokens else []
        segments += [Actions(config, fps, **actions)] if actions else []
        sequence = SequenceShard(
            segments, self.context.sp.world_size, self.context.sp.rank, self.context.device
        )
        positions = torch.cat([each.positions() for each in segments])[sequence.own]

        def encode(ids: Sequence[int]) -> Conditioning:
            return self.transformer.encode_prompt(ids, angles(config, positions, len(ids)))

        cfg, prompts = self.context.cfg, enumerate(filter(None, [prompt_ids, negative_ids]))
        state["inputs"] = DenoiseInputs(
            sequence, [encode(ids) if which % cfg.world_size == cfg.rank else None for which, ids in prompts]
        )

    @step
    def start(
        self,
        state: RequestState,
        seed: int,
        num_inference_steps: int,
        flow_shift: float | None = None,
        karras: bool | None = None,
        even: bool = False,
        done: int = 0,
        history: Tensor | None = None,
        caches_steps: bool = False,
    ) -> None:
        """Begin an output, or go on with one from what its `done`-th `denoise` returned on any mesh."""
        sequence: SequenceShard = state["inputs"].sequence
        scheduler = self._schedule(num_inference_steps, flow_shift, karras, even)
        kind = FlowEuler if self.architecture.pipeline.distilled_sigmas else UniPC
        state["sampler"] = sampler = kind(scheduler, sequence, seed)
        state["times"] = self.transformer.embed_timesteps(scheduler.timesteps)
        cached = sampler.sample.new_zeros(
            len(sampler.sample), Residuals.TENSORS * caches_steps, sequence.width
        )
        if history is not None:
            own = history[sequence.own].to(self.context.device)
            own, kept = own.tensor_split([own.size(1) - cached.size(1)], 1)
            sampler.restore(done, own)
            cached.copy_(kept)
        if caches_steps:
            state["residuals"] = Residuals(cached)
        if caches_steps and self.context.is_in_first_sp_group:
            whole = self.context.sp.all_gather(sampler.sample, 0, sequence.sizes)
            if self.context.is_first:
                self._watch(state, whole)

    @step
    def denoise(
        self,
        state: RequestState,
        scale: float,
        interval: Sequence[float] | None = None,
        reuses: bool = False,
        age: int = 0,
    ) -> tuple[Tensor | None, float | None]:
        """Denoise for one timestep, with classifier-free guidance if the timestep lies in `interval`.

        With the step cache, the last full step was `age` steps ago, and this one `reuses` it or not.
        Returns the history of all tokens for a snapshot and, with the step cache, how far the latents have
        moved. After the last timestep there is neither.
        """
        inputs: DenoiseInputs = state["inputs"]
        sampler: Sampler = state["sampler"]

        def passes_at(index: int) -> int:
            is_within = interval is None or interval[0] <= sampler.timesteps[index] <= interval[1]
            return len(inputs.prompts) if is_within else 1

        x = self.transformer.embed(inputs.sequence, sampler.sample, state["times"][sampler.done])
        passes = passes_at(sampler.done)
        if residuals := state.get("residuals"):
            bypass = self.transformer.project(x, inputs.sequence).float()
            known = passes_at(sampler.done - age) if age else 0  # guidance may have begun since
            if reuses and passes <= known:
                velocities = [residuals.predict(which, bypass, age) for which in range(passes)]
            else:
                velocities = self._run_passes(x, inputs, passes)
            if not reuses:
                for which, velocity in enumerate(velocities):
                    residuals.record(which, velocity - bypass, age if which < known else None)
        else:
            velocities = self._run_passes(x, inputs, passes)
        velocity, *unguided = velocities
        sampler.step(unguided[0] + scale * (velocity - unguided[0]) if unguided else velocity)
        return self.report(state)

    def _run_passes(self, x: Tensor, inputs: DenoiseInputs, passes: int) -> list[Tensor]:
        """The velocity with the prompt and with any negative one, in float32. Each half runs one of them."""
        cfg, sequence = self.context.cfg, inputs.sequence
        own = [self.transformer(x, prompt, sequence) for prompt in inputs.prompts[:passes] if prompt]
        if cfg.world_size > 1:
            mine = own[0][None] if own else x.new_empty(0, len(x), sequence.width)
            own = list(cfg.all_gather(mine, 0, [1, passes - 1]))
        return [each.float() for each in own]

    def report(self, state: RequestState) -> tuple[Tensor | None, float | None]:
        """Only the first rank's result counts, so only its SP group gathers."""
        sampler: Sampler = state["sampler"]
        if not self.context.is_in_first_sp_group or sampler.done == len(sampler.timesteps):
            return None, None
        history, sizes = sampler.history(), state["inputs"].sequence.sizes
        if not (residuals := state.get("residuals")):
            return self.context.sp.all_gather(history, 0, sizes), None
        history = self.context.sp.all_gather(torch.cat([history, residuals.tensors], 1), 0, sizes)
        if not self.context.is_first:
            return None, None
        before = state["indicator"]
        return history, relative_change(before, self._watch(state, history[:, 0]))

    def _watch(self, state: RequestState, sample: Tensor) -> Tensor:
        """Keep the step cache's indicator of the whole `sample`."""
        sampler, vision = state["sampler"], state["inputs"].sequence.segments[0]
        latents = vision.to_latents(sample[: vision.tokens, : vision.features])
        state["indicator"] = watched = indicator(latents, sampler.sigmas[sampler.done])
        return watched

    @step
    def finish(self, state: RequestState, streams: Collection[str]) -> dict[str, Tensor | bytes] | None:
        """The whole latents of `streams`, or None where any are not finite. Actions come as bytes."""
        sequence: SequenceShard = state["inputs"].sequence
        sample = state.pop("sampler").sample
        for name in "residuals", "indicator":
            state.pop(name, None)
        if not self.context.is_in_first_sp_group:  # the other SP groups hold copies
            return None
        sample = self.context.sp.all_gather(sample, 0, sequence.sizes)
        if not self.context.is_first or not (sample := sample.cpu()).isfinite().all():
            return None
        return {
            name: latents.numpy().astype("<f4").tobytes() if name == Actions.name else latents
            for name, latents in sequence.unpack(sample).items()
            if name in streams
        }

    def _check_scheduler(self) -> None:
        """diffusers validates its config only on use, so use it once before the weights load."""
        try:
            scheduler, x = self._schedule(2, None, None, even=False), torch.zeros(1, 1)
            scheduler.step(x, scheduler.timesteps[0], x)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise ConfigError(f"checkpoint: scheduler_config.json cannot be served: {error}") from None

    def _schedule(
        self, num_inference_steps: int, flow_shift: float | None, karras: bool | None, even: bool
    ) -> Any:
        """`even` spaces the sigmas evenly before their shift, whatever the checkpoint says."""
        config = dict(self.scheduler_config)
        if fixed := self.architecture.pipeline.distilled_sigmas:
            euler: Any = FlowMatchEulerDiscreteScheduler.from_config(config)
            euler.set_timesteps(sigmas=list(fixed))
            return euler
        if flow_shift is not None:
            config["flow_shift"] = flow_shift
        if karras is not None:
            config["use_karras_sigmas"] = karras
        if karras or flow_shift:
            config |= {"use_exponential_sigmas": False, "use_beta_sigmas": False}
        scheduler: Any = UniPCMultistepScheduler.from_config(config)
        sigmas = None
        if even or self.architecture.pipeline.use_native_flow_schedule:
            sigmas = np.linspace(
                1 - 1 / scheduler.config.num_train_timesteps, 0, num_inference_steps, endpoint=False
            )
        scheduler.set_timesteps(num_inference_steps, sigmas=sigmas)
        return scheduler
