"""`WanRequest`, and the defaults of Wan's makers."""

from typing import Annotated, ClassVar, Self

from pydantic import Field

from mstar.models.diffusion.media_request import Count
from mstar.models.diffusion.request import DiffusionRequest, Guidance
from mstar.models.wan.architecture import TEXT_TOKENS, WanArchitecture
from mstar.refusal import refuse_unserved


class WanRequest(DiffusionRequest):
    server_fields: ClassVar = {*DiffusionRequest.server_fields, "boundary", "is_given_as_channels"}
    descriptions: ClassVar = {
        **DiffusionRequest.descriptions,
        "guidance_scale_2": "The guidance of the second of two experts.",
    }

    boundary: float = 0  # the timestep below which the second expert runs
    is_given_as_channels: bool = False

    guidance_scale_2: Guidance | None = None
    max_sequence_length: Annotated[Count, Field(le=TEXT_TOKENS)] = TEXT_TOKENS

    @property
    def clean_frames(self) -> tuple[int, ...]:
        return () if self.is_given_as_channels else super().clean_frames

    @property
    def encoded_frames(self) -> int:
        return self.output_frames if self.is_given_as_channels else super().encoded_frames

    def guidance_at(self, timestep: float) -> float:
        """As in diffusers, a `guidance_scale` of 1 or less turns guidance off for both experts."""
        if (first := max(1, super().guidance_at(timestep))) == 1 or timestep >= self.boundary:
            return first
        return first if self.guidance_scale_2 is None else self.guidance_scale_2

    def check_asked(self, size_multiple: int) -> None:
        super().check_asked(size_multiple)
        if self.step_cache:
            refuse_unserved("step_cache", "its threshold has not been tried on Wan's weights")

    def over(self, base: Self) -> Self:
        """One who names only `guidance_scale` means it for both experts, as in diffusers."""
        is_for_both = self.asked("guidance_scale") is not None
        return super().over(base.replace(guidance_scale_2=None) if is_for_both else base)


def makers_shift(architecture: WanArchitecture, is_for_720p: bool) -> int:
    if architecture.experts[1:]:
        return 5 if architecture.given_channels else 12
    return 5 if is_for_720p or architecture.pipeline.expand_timesteps else 3


def makers_defaults(architecture: WanArchitecture, is_for_720p: bool) -> WanRequest:
    """The shift is left to the checkpoint's scheduler."""
    usual = WanRequest(width=832, height=480, num_frames=81, fps=16, num_inference_steps=50, guidance_scale=5)
    usual = usual.replace(width=1280, height=720) if is_for_720p else usual
    if architecture.pipeline.expand_timesteps:
        return usual.replace(width=1280, height=704, num_frames=121, fps=24.0)
    if architecture.experts[1:]:
        first, second = (3.5, 3.5) if architecture.given_channels else (4.0, 3.0)
        return usual.replace(num_inference_steps=40, guidance_scale=first, guidance_scale_2=second)
    return usual.replace(num_inference_steps=40) if architecture.given_channels else usual
