"""`VaeConfig`: the VAE's config.json. Missing keys take diffusers' defaults."""

from typing import Literal, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

FRAMES_PER_LATENT = 4  # after the first latent frame, which gives one


class VaeConfig(BaseModel):
    base_dim: int = 96
    decoder_base_dim: int | None = None
    dim_mult: tuple[int, ...] = Field(default=(1, 2, 4, 4), min_length=1)
    num_res_blocks: int = 2
    temperal_downsample: tuple[bool, ...] = (False, True, True)  # diffusers' spelling
    is_residual: bool = False
    in_channels: int = 3
    z_dim: int = 16
    scale_factor_spatial: Literal[8, 16] = 8
    scale_factor_temporal: Literal[4] = 4
    patch_size: PositiveInt | None = None
    latents_mean: list[float] | None = None
    latents_std: list[float] | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        scale = 2 ** (len(self.dim_mult) - 1) * (self.patch_size or 1)
        if scale != self.scale_factor_spatial:
            raise ValueError(
                f"scale_factor_spatial is {self.scale_factor_spatial}, "
                f"but dim_mult and patch_size make {scale}"
            )
        for name, values in (("latents_mean", self.latents_mean), ("latents_std", self.latents_std)):
            if values is not None and len(values) != self.z_dim:
                raise ValueError(f"{name} has {len(values)} values, but z_dim is {self.z_dim}")
        return self


WAN_22_VAE = VaeConfig(  # the defaults are Wan 2.1's
    base_dim=160,
    decoder_base_dim=256,
    z_dim=48,
    is_residual=True,
    in_channels=12,
    patch_size=2,
    scale_factor_spatial=16,
)


def frames_in(latent_frames: int) -> int:
    return 1 + FRAMES_PER_LATENT * (latent_frames - 1)


def latent_frames_in(frames: int) -> int:
    return 1 + (frames - 1) // FRAMES_PER_LATENT
