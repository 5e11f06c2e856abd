"""The node `dit`: the denoising loop. Each SP rank denoises its own run of the tokens."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteScheduler
from diffusers.schedulers.scheduling_unipc_multistep import UniPCMultistepScheduler
from torch import Tensor

from mstar.config import ConfigError
from mstar.layers.weights import Weights
from mstar.models.checkpoint import read_json
from mstar.models.cosmos3.architecture import Architecture
from mstar.models.cosmos3.segments import Actions, Sound, Vision, angles
from mstar.models.cosmos3.transformer import Conditioning, Transformer
from mstar.models.diffusion.loading import WEIGHTS_STEM
from mstar.models.diffusion.samplers import FlowEuler, Sampler, UniPC
from mstar.models.diffusion.sequence import Segment, SequenceShard
from mstar.models.node import Node, NodeContext, RequestState, step


@dataclass(frozen=True)
class DenoiseInputs:
    """What stays the same for all timesteps and all `n` outputs of a request."""

    sequence: SequenceShard
    prompt: Conditioning
    negative: Conditioning | None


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
            folder / "transformer", WEIGHTS_STEM, context.device, context.dtype, context.advance
        )
        self.transformer = Transformer(weights, self.architecture.transformer, context.tp, context.sp)

    def warm_up(self) -> None:
        state = RequestState(0, Path())
        self.prepare(state, [0, 1], None, (self.context.sp.world_size, 32, 32), 24.0)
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

        state["inputs"] = DenoiseInputs(
            sequence, encode(prompt_ids), encode(negative_ids) if negative_ids else None
        )

    @step
    def start(
        self,
        state: RequestState,
        seed: int,
        num_inference_steps: int,
        flow_shift: float | None = None,
        karras: bool | None = None,
        done: int = 0,
        history: Tensor | None = None,
    ) -> None:
        """Begin an output, or go on with one from what its `done`-th `denoise` returned on any mesh."""
        sequence: SequenceShard = state["inputs"].sequence
        scheduler = self._schedule(num_inference_steps, flow_shift, karras)
        kind = FlowEuler if self.architecture.pipeline.distilled_sigmas else UniPC
        state["sampler"] = sampler = kind(scheduler, sequence, seed)
        state["times"] = self.transformer.embed_timesteps(scheduler.timesteps)
        if history is not None:
            sampler.restore(done, history[sequence.own].to(self.context.device))

    @step
    def denoise(
        self, state: RequestState, scale: float, interval: Sequence[float] | None = None
    ) -> Tensor | None:
        """Denoise for one timestep, with classifier-free guidance if the timestep lies in `interval`.

        Returns the history of all tokens for a snapshot, except after the last timestep.
        """
        inputs: DenoiseInputs = state["inputs"]
        sampler: Sampler = state["sampler"]
        x = self.transformer.embed(inputs.sequence, sampler.sample, state["times"][sampler.done])
        velocity = self.transformer(x, inputs.prompt, inputs.sequence)
        if inputs.negative and (
            interval is None or interval[0] <= sampler.timesteps[sampler.done] <= interval[1]
        ):
            unguided = self.transformer(x, inputs.negative, inputs.sequence)
            velocity = unguided + scale * (velocity - unguided)
        sampler.step(velocity)
        return self.gather_history(inputs, sampler)

    def gather_history(self, inputs: DenoiseInputs, sampler: Sampler) -> Tensor | None:
        """Only the first rank's result counts, so only its SP group gathers."""
        if self.context.tp.rank > 0 or sampler.done == len(sampler.timesteps):
            return None
        return self.context.sp.all_gather(sampler.history(), 0, inputs.sequence.sizes)

    @step
    def finish(self, state: RequestState, streams: Collection[str]) -> dict[str, Tensor | bytes] | None:
        """The whole latents of `streams`, or None where any are not finite. Actions come as bytes."""
        sequence: SequenceShard = state["inputs"].sequence
        sample = state.pop("sampler").sample
        if self.context.tp.rank > 0:  # the other SP groups hold copies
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
            scheduler, x = self._schedule(2, None, None), torch.zeros(1, 1)
            scheduler.step(x, scheduler.timesteps[0], x)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise ConfigError(f"checkpoint: scheduler_config.json cannot be served: {error}") from None

    def _schedule(self, num_inference_steps: int, flow_shift: float | None, karras: bool | None) -> Any:
        config = dict(self.scheduler_config)
        if fixed := self.architecture.pipeline.distilled_sigmas:
            euler: Any = FlowMatchEulerDiscreteScheduler.from_config(config)
            euler.set_timesteps(sigmas=list(fixed))
            return euler
        if flow_shift is not None:
            config["flow_shift"] = flow_shift
        if karras is not None:
            config["use_karras_sigmas"] = karras
        if karras:
            config |= {"use_exponential_sigmas": False, "use_beta_sigmas": False}
        scheduler: Any = UniPCMultistepScheduler.from_config(config)
        sigmas = None
        if self.architecture.pipeline.use_native_flow_schedule:
            sigmas = np.linspace(
                1 - 1 / scheduler.config.num_train_timesteps, 0, num_inference_steps, endpoint=False
            )
        scheduler.set_timesteps(num_inference_steps, sigmas=sigmas)
        return scheduler
