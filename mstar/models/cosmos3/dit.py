"""The node `dit`: Cosmos3's transformer, streams and schedules, in the framework's denoising loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteScheduler
from diffusers.schedulers.scheduling_unipc_multistep import UniPCMultistepScheduler
from torch import Tensor

from mstar.models.cosmos3.compiled import compile_layers
from mstar.models.cosmos3.model import Cosmos3
from mstar.models.cosmos3.request import Cosmos3Request
from mstar.models.cosmos3.segments import Actions, Sound, Vision, angles
from mstar.models.cosmos3.transformer import Conditioning, Transformer
from mstar.models.diffusion.denoiser import Denoiser, Denoising
from mstar.models.diffusion.sequence import Segment, SequenceShard
from mstar.models.loading import open_transformer
from mstar.models.node import NodeContext, RequestState, step


class Dit(Denoiser[Cosmos3Request]):
    reads_only_through_mstar = True
    model: Cosmos3

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        weights, config = open_transformer(context, "transformer"), self.model.architecture.transformer
        self.transformer = Transformer(weights, config, context.tp, context.sp)
        self.head_dim = config.head_dim
        if self.model.options.compile:
            compile_layers(self.transformer, context.sp)

    def segments(self, request: Cosmos3Request, given: Tensor | None) -> list[Segment]:
        architecture = self.model.architecture
        segments: list[Segment] = [Vision(request, architecture, given)]
        if request.generate_sound and architecture.sound:
            segments.append(Sound(architecture.transformer, architecture.sound.tokens(request.sound_seconds)))
        return [*segments, Actions(architecture.transformer, request)] if request.action_mode else segments

    def condition(self, prompt: Sequence[int], sequence: SequenceShard) -> Conditioning:
        own_angles = angles(self.transformer.config, sequence.positions(), len(prompt))
        return self.transformer.encode_prompt(prompt, own_angles)

    @step
    def add_controls(self, state: RequestState, controls: Sequence[Tensor]) -> None:
        """After `prepare`: give the control videos' latents to all passes but the one that goes without."""
        request, sequence, prompts = state["prepared"]
        (video,), context = sequence.segments, self.context
        own = [video.to_tokens(each)[sequence.own].to(context.device, context.dtype) for each in controls]
        for which in range(1 + request.is_guided):
            prompts[which] = prompts[which] and dataclasses.replace(prompts[which], controls=own)

    def embed_timesteps(self, timesteps: Tensor) -> Tensor:
        return self.transformer.embed_timesteps(timesteps)

    def embed(self, denoising: Denoising[Cosmos3Request]) -> Tensor:
        sampler = denoising.sampler
        return self.transformer.embed(denoising.sequence, sampler.sample, denoising.times[sampler.done])

    def predict(self, denoising: Denoising[Cosmos3Request], x: Tensor, prompt: Conditioning) -> Tensor:
        return self.predict_together(denoising, x, [prompt])[0]

    def predict_together(
        self, denoising: Denoising[Cosmos3Request], x: Tensor, prompts: Sequence[Conditioning]
    ) -> list[Tensor]:
        # A compiled graph is for one pass, and passes with control videos differ in length.
        if len(prompts) > 1 and (self.model.options.compile or denoising.request.hints):
            return super().predict_together(denoising, x, prompts)
        return self.transformer.forward(x, prompts, denoising.sequence)

    def bypass(self, denoising: Denoising[Cosmos3Request], x: Tensor) -> Tensor:
        return self.transformer.project(x, denoising.sequence)

    def schedule(self, request: Cosmos3Request) -> Any:
        config, pipeline = dict(self.scheduler_config), self.model.architecture.pipeline
        if pipeline.distilled_sigmas:
            euler: Any = FlowMatchEulerDiscreteScheduler.from_config(config)
            euler.set_timesteps(sigmas=list(pipeline.distilled_sigmas))
            return euler
        config |= request.model_dump(include={"flow_shift", "use_karras_sigmas"}, exclude_none=True)
        if request.use_karras_sigmas or request.flow_shift:
            config |= {"use_exponential_sigmas": False, "use_beta_sigmas": False}
        scheduler: Any = UniPCMultistepScheduler.from_config(config)
        steps, sigmas = request.num_inference_steps, None
        # NVIDIA spaces the sigmas evenly before their shift, whatever the checkpoint says.
        is_native = pipeline.use_native_flow_schedule and not request.hints  # as in diffusers
        if is_native or (request.recipe == "nvidia" and not request.use_karras_sigmas):
            sigmas = np.linspace(1 - 1 / scheduler.config.num_train_timesteps, 0, steps, endpoint=False)
        scheduler.set_timesteps(steps, sigmas=sigmas)
        return scheduler
