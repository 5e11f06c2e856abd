"""The node that denoises. Each SP rank keeps its own tokens from the noise to the last step."""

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
class Scene:
    """What all outputs of a request share."""

    grid: Grid
    tokens: list[int]  # on each SP member
    own: slice
    prompt: Conditioning
    negative: Conditioning | None
    first_frame: Tensor | None
    clean: int  # how many of this rank's tokens are in the given first frame
    moving: Tensor  # false on that frame and past the grid's edge, which must stay as they are


@dataclass
class Trajectory:
    """One output on its way from noise."""

    scheduler: Any
    timesteps: list[int]
    times: Tensor  # their embeddings
    patches: Tensor  # float32
    done: int = 0


class Dit(Node):
    weight_files = ("transformer/*.safetensors",)

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        assert context.checkpoint is not None
        folder = context.checkpoint
        self.architecture = Architecture.read(folder)
        self.scheduler_config = read_json(folder / "scheduler/scheduler_config.json")
        self._try_the_scheduler()
        weights = Weights(
            folder / "transformer", WEIGHTS_STEM, context.device, context.dtype, context.advance
        )
        self.transformer = Transformer(weights, self.architecture.transformer, context.tp, context.sp)

    def warm_up(self) -> None:
        state = RequestState(0, Path())
        self.prepare(state, [0, 1], None, (self.context.sp.world_size, 32, 32), 24.0)
        self.start(state, seed=0, steps=2)
        for _ in range(2):  # the second has the scheduler's corrector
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
        """Read the prompts. `size` is the latent frames, and the height and width in pixels."""
        sp, scale = self.context.sp, self.architecture.vae.scale_factor_spatial
        grid = Grid(self.architecture.transformer, size[0], size[1] // scale, size[2] // scale)
        mine = share(range(grid.tokens), sp.world_size, sp.rank)
        own = slice(mine.start, mine.stop)
        moving = torch.ones(grid.latent_shape, dtype=torch.bool)
        given = 0
        if first_frame is not None:
            moving[:, 0], given = False, grid.tokens // grid.frames

        def read(ids: Sequence[int]) -> Conditioning:
            return self.transformer.encode_prompt(ids, grid.angles(len(ids), fps)[own])

        state["scene"] = Scene(
            grid,
            split_sizes(grid.tokens, sp.world_size),
            own,
            read(prompt_ids),
            read(negative_ids) if negative_ids else None,
            first_frame,
            max(0, given - mine.start),
            grid.to_tokens(moving)[own].to(self.context.device, copy=True),
        )

    @step
    def start(
        self,
        state: RequestState,
        seed: int,
        steps: int,
        flow_shift: float | None = None,
        karras: bool | None = None,
    ) -> None:
        scene: Scene = state["scene"]
        # Drawn whole and on the CPU, so that a seed gives one picture on any mesh and any device.
        latents = torch.randn(scene.grid.latent_shape, generator=torch.Generator().manual_seed(seed))
        if scene.first_frame is not None:
            latents[:, :1] = scene.first_frame
        scheduler = self._schedule(steps, flow_shift, karras)
        state["trajectory"] = Trajectory(
            scheduler,
            scheduler.timesteps.tolist(),
            self.transformer.embed_timesteps(scheduler.timesteps),
            scene.grid.to_tokens(latents)[scene.own].to(self.context.device, copy=True),
        )

    @step
    def denoise(self, state: RequestState, scale: float, interval: Sequence[float] | None = None) -> None:
        """One step, with guidance if its timestep lies in `interval`."""
        scene: Scene = state["scene"]
        path: Trajectory = state["trajectory"]
        timestep = path.timesteps[path.done]
        x = self.transformer.embed_patches(path.patches, path.times[path.done], scene.clean)
        velocity = self.transformer(x, scene.prompt, scene.tokens)
        if scene.negative and (interval is None or interval[0] <= timestep <= interval[1]):
            unguided = self.transformer(x, scene.negative, scene.tokens)
            velocity = unguided + scale * (velocity - unguided)
        velocity *= scene.moving
        path.patches = path.scheduler.step(velocity[None], timestep, path.patches[None]).prev_sample[0]
        path.done += 1

    @step
    def finish(self, state: RequestState) -> Tensor | None:
        """The whole latents, or None where they are not finite."""
        scene: Scene = state["scene"]
        patches = state.pop("trajectory").patches
        if self.context.tp.rank > 0:  # the other SP groups hold copies
            return None
        patches = self.context.sp.all_gather(patches, 0, scene.tokens)
        if not self.context.is_first or not patches.isfinite().all():
            return None
        return scene.grid.to_latents(patches)

    def _try_the_scheduler(self) -> None:
        """diffusers checks its config only as it goes, which would be after minutes of loading."""
        try:
            scheduler, x = self._schedule(2, None, None), torch.zeros(1, 1, device=self.context.device)
            scheduler.step(x, scheduler.timesteps[0], x)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise ConfigError(f"checkpoint: scheduler_config.json cannot be served: {error}") from None

    def _schedule(self, steps: int, flow_shift: float | None, karras: bool | None) -> Any:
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
            sigmas = np.linspace(1 - 1 / scheduler.config.num_train_timesteps, 0, steps, endpoint=False)
        scheduler.set_timesteps(steps, sigmas=sigmas)
        # Left to look for its place, it skips a step and overruns where the first two timesteps are equal.
        scheduler.set_begin_index(0)
        # On the host, each use would be a blocking copy.
        scheduler.sigmas = scheduler.sigmas.to(self.context.device)
        return scheduler
