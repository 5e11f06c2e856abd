"""The node `dit`: the denoising loop. Each SP rank denoises its own slice of the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers.schedulers.scheduling_unipc_multistep import UniPCMultistepScheduler
from torch import Tensor

from mstar.config import ConfigError
from mstar.layers.weights import Weights
from mstar.mesh import share, split_sizes
from mstar.models.checkpoint import read_json
from mstar.models.cosmos3.architecture import WEIGHTS_STEM, Architecture
from mstar.models.cosmos3.grid import Grid
from mstar.models.cosmos3.transformer import Conditioning, Transformer
from mstar.models.node import Node, NodeContext, RequestState, step


@dataclass(frozen=True)
class DenoiseInputs:
    """What stays the same for all timesteps and all `n` outputs of a request."""

    grid: Grid
    tokens: list[int]  # the token count of each SP rank
    own: slice
    prompt: Conditioning
    negative: Conditioning | None
    first_frame: Tensor | None
    clean: int  # how many of this rank's tokens are in the conditioning frame
    update_mask: Tensor  # false on that frame and on padding, which are not denoised


@dataclass
class Trajectory:
    """The denoising state of one output."""

    scheduler: Any
    timesteps: list[int]
    times: Tensor  # their embeddings
    patches: Tensor  # float32
    done: int = 0

    def history(self) -> Tensor:
        """All that UniPC carries to the next timestep, as [tokens, tensors, features]."""
        outputs = [each[0] for each in self.scheduler.model_outputs if each is not None]
        return torch.stack([self.patches, self.scheduler.last_sample[0], *outputs], 1)

    def restore(self, done: int, history: Tensor) -> None:
        scheduler, empty = self.scheduler, torch.zeros(1, 1, device=history.device)
        # diffusers cannot save a scheduler, so its counters are advanced by stepping it on one number.
        for timestep in self.timesteps[:done]:
            scheduler.step(empty, timestep, empty)
        self.patches, last_sample, *outputs = (each.contiguous() for each in history.unbind(1))
        scheduler.last_sample = last_sample[None]
        scheduler.model_outputs[-len(outputs) :] = [each[None] for each in outputs]
        self.done = done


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
        for _ in range(1 if self.context.device.type == "cpu" else 2):
            self.denoise(state, 1.0)
        self.finish(state)

    @step
    def prepare(
        self,
        state: RequestState,
        prompt_ids: Sequence[int],
        negative_ids: Sequence[int] | None,
        size: Sequence[int],
        fps: float,
        first_frame: Tensor | None = None,
    ) -> None:
        """Encode the prompts. `size` is the latent frames, and the height and width in pixels."""
        sp, scale = self.context.sp, self.architecture.vae.scale_factor_spatial
        grid = Grid(self.architecture.transformer, size[0], size[1] // scale, size[2] // scale)
        mine = share(range(grid.tokens), sp.world_size, sp.rank)
        own = slice(mine.start, mine.stop)
        update_mask = torch.ones(grid.latent_shape, dtype=torch.bool)
        given = 0
        if first_frame is not None:
            update_mask[:, 0], given = False, grid.tokens // grid.frames

        def encode(ids: Sequence[int]) -> Conditioning:
            return self.transformer.encode_prompt(ids, grid.angles(len(ids), fps)[own])

        state["inputs"] = DenoiseInputs(
            grid,
            split_sizes(grid.tokens, sp.world_size),
            own,
            encode(prompt_ids),
            encode(negative_ids) if negative_ids else None,
            first_frame,
            max(0, given - mine.start),
            grid.to_tokens(update_mask)[own].to(self.context.device, copy=True),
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
        inputs: DenoiseInputs = state["inputs"]
        # Drawn whole and on the CPU, so that a seed gives one picture on any mesh and any device.
        latents = torch.randn(inputs.grid.latent_shape, generator=torch.Generator().manual_seed(seed))
        if inputs.first_frame is not None:
            latents[:, :1] = inputs.first_frame
        scheduler = self._schedule(num_inference_steps, flow_shift, karras)
        state["trajectory"] = trajectory = Trajectory(
            scheduler,
            scheduler.timesteps.tolist(),
            self.transformer.embed_timesteps(scheduler.timesteps),
            inputs.grid.to_tokens(latents)[inputs.own].to(self.context.device, copy=True),
        )
        if history is not None:
            trajectory.restore(done, history[inputs.own].to(self.context.device))

    @step
    def denoise(
        self, state: RequestState, scale: float, interval: Sequence[float] | None = None
    ) -> Tensor | None:
        """Denoise for one timestep, with classifier-free guidance if the timestep lies in `interval`.

        Returns the history of all tokens for a snapshot, except after the last timestep.
        """
        inputs: DenoiseInputs = state["inputs"]
        trajectory: Trajectory = state["trajectory"]
        timestep = trajectory.timesteps[trajectory.done]
        x = self.transformer.embed_patches(
            trajectory.patches, trajectory.times[trajectory.done], inputs.clean
        )
        velocity = self.transformer(x, inputs.prompt, inputs.tokens)
        if inputs.negative and (interval is None or interval[0] <= timestep <= interval[1]):
            unguided = self.transformer(x, inputs.negative, inputs.tokens)
            velocity = unguided + scale * (velocity - unguided)
        velocity *= inputs.update_mask
        trajectory.patches = trajectory.scheduler.step(
            velocity[None], timestep, trajectory.patches[None]
        ).prev_sample[0]
        trajectory.done += 1
        return self.gather_history(inputs, trajectory)

    def gather_history(self, inputs: DenoiseInputs, trajectory: Trajectory) -> Tensor | None:
        """Only the first rank's result counts, so only its SP group gathers."""
        if self.context.tp.rank > 0 or trajectory.done == len(trajectory.timesteps):
            return None
        return self.context.sp.all_gather(trajectory.history(), 0, inputs.tokens)

    @step
    def finish(self, state: RequestState) -> Tensor | None:
        """The whole latents, or None where they are not finite."""
        inputs: DenoiseInputs = state["inputs"]
        patches = state.pop("trajectory").patches
        if self.context.tp.rank > 0:  # the other SP groups hold copies
            return None
        patches = self.context.sp.all_gather(patches, 0, inputs.tokens)
        if not self.context.is_first or not patches.isfinite().all():
            return None
        return inputs.grid.to_latents(patches)

    def _check_scheduler(self) -> None:
        """diffusers validates its config only on use, so use it once before the weights load."""
        try:
            scheduler, x = self._schedule(2, None, None), torch.zeros(1, 1, device=self.context.device)
            scheduler.step(x, scheduler.timesteps[0], x)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise ConfigError(f"checkpoint: scheduler_config.json cannot be served: {error}") from None

    def _schedule(self, num_inference_steps: int, flow_shift: float | None, karras: bool | None) -> Any:
        config = dict(self.scheduler_config)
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
        # Otherwise it looks its index up by timestep, and overruns if the first two are equal.
        scheduler.set_begin_index(0)
        # On the host, each use would be a blocking copy.
        scheduler.sigmas = scheduler.sigmas.to(self.context.device)
        return scheduler
