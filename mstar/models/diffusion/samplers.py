"""Samplers: how a rank's rows of a sequence go from one timestep to the next, and how they resume."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteScheduler
from diffusers.schedulers.scheduling_unipc_multistep import UniPCMultistepScheduler
from torch import Tensor

from mstar.models.diffusion.sequence import SequenceShard

# By the name in a checkpoint's config: the scheduler, and its word for a request's `flow_shift`.
SCHEDULERS: dict[str, tuple[Any, str]] = {
    "UniPCMultistepScheduler": (UniPCMultistepScheduler, "flow_shift"),
    "FlowMatchEulerDiscreteScheduler": (FlowMatchEulerDiscreteScheduler, "shift"),
}


class Sampler(ABC):
    """The denoising state of one output, in float32. `scheduler` is diffusers', with its timesteps set."""

    def __init__(self, scheduler: Any, sequence: SequenceShard, seed: int) -> None:
        self.timesteps: list[float] = scheduler.timesteps.tolist()
        self.sigmas: list[float] = scheduler.sigmas.tolist()
        self.done = 0
        self._scheduler, self._sequence = scheduler, sequence
        self._generator = torch.Generator().manual_seed(seed)  # on the CPU, for one result on any device
        self.sample = sequence.draw(self._generator, conditioned=True)

    def step(self, velocity: Tensor) -> None:
        self.sample = self._advance(velocity.mul_(self._sequence.mask))
        self.done += 1

    @abstractmethod
    def history(self) -> Tensor:
        """Return all that it carries to the next timestep, as [tokens, tensors, features]."""

    @abstractmethod
    def restore(self, done: int, history: Tensor) -> None:
        """Go on from this rank's rows of the `history` after `done` steps."""

    @abstractmethod
    def _advance(self, velocity: Tensor) -> Tensor: ...


class UniPC(Sampler):
    """Steps with `UniPCMultistepScheduler`, under which a velocity of zero leaves an element as it is."""

    def __init__(self, scheduler: Any, sequence: SequenceShard, seed: int) -> None:
        super().__init__(scheduler, sequence, seed)
        # Otherwise it looks its index up by timestep, and overruns if the first two are equal.
        scheduler.set_begin_index(0)
        # On the host, each use would be a blocking copy.
        scheduler.sigmas = scheduler.sigmas.to(sequence.device)

    def history(self) -> Tensor:
        outputs = [each[0] for each in self._scheduler.model_outputs if each is not None]
        return torch.stack([self.sample, self._scheduler.last_sample[0], *outputs], 1)

    def restore(self, done: int, history: Tensor) -> None:
        scheduler, empty = self._scheduler, torch.zeros(1, 1, device=history.device)
        # diffusers cannot save a scheduler, so its counters are advanced by stepping it on one number.
        for timestep in self.timesteps[:done]:
            scheduler.step(empty, timestep, empty)
        self.sample, last_sample, *outputs = (each.contiguous() for each in history.unbind(1))
        scheduler.last_sample = last_sample[None]
        scheduler.model_outputs[-len(outputs) :] = [each[None] for each in outputs]
        self.done = done

    def _advance(self, velocity: Tensor) -> Tensor:
        stepped = self._scheduler.step(velocity[None], self.timesteps[self.done], self.sample[None])
        sample: Tensor = stepped.prev_sample[0]
        return sample


class FlowEuler(Sampler):
    """Takes the sigmas of `FlowMatchEulerDiscreteScheduler`, whose step would draw noise for one shard."""

    def history(self) -> Tensor:
        return self.sample[:, None]

    def restore(self, done: int, history: Tensor) -> None:
        for _ in range(done * self._scheduler.config.stochastic_sampling):
            self._sequence.draw(self._generator, conditioned=False)
        self.sample, self.done = history[:, 0].contiguous(), done

    def _advance(self, velocity: Tensor) -> Tensor:
        sigmas: Tensor = self._scheduler.sigmas
        sigma, following = sigmas[self.done], sigmas[self.done + 1]
        if not self._scheduler.config.stochastic_sampling:
            return self.sample + (following - sigma) * velocity
        clean, noise = self.sample - sigma * velocity, self._sequence.draw(self._generator, conditioned=False)
        return torch.where(self._sequence.mask, (1 - following) * clean + following * noise, self.sample)


def sampler_for(scheduler: Any, sequence: SequenceShard, seed: int) -> Sampler:
    kind = FlowEuler if isinstance(scheduler, FlowMatchEulerDiscreteScheduler) else UniPC
    return kind(scheduler, sequence, seed)
