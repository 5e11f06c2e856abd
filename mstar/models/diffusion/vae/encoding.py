"""Running diffusers' Wan encoder on a clip, one latent frame at a time."""

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, patchify
from torch import Tensor

from mstar.layers.convolution import best_conv3d
from mstar.models.diffusion.vae.config import FRAMES_PER_LATENT
from mstar.models.diffusion.vae.half import HalfVae


class ClipEncoder:
    """It has its own history of the causal convolutions. The module's would mix up interleaved requests."""

    def __init__(self, vae: HalfVae, frames: list[Tensor]) -> None:
        """`frames` are 4k+1 of [3, height, width] on the host. They are dropped as they are encoded."""
        self.frames = frames
        self._vae = vae
        self._latents: list[Tensor] = []
        self._history = [None] * sum(
            isinstance(each, WanCausalConv3d) for each in vae.module.encoder.modules()
        )

    def encode_next(self) -> None:
        vae, count = self._vae, FRAMES_PER_LATENT if self._latents else 1
        x = torch.stack(self.frames[:count], 1)[None].to(vae.mean.device)
        del self.frames[:count]
        with best_conv3d(x):
            x = patchify(x, vae.config.patch_size or 1)
            x = vae.module.quant_conv(vae.module.encoder(x, feat_cache=self._history, feat_idx=[0]))
        self._latents.append(x[0, : vae.config.z_dim])  # the means. The rest are the variances

    def latents(self) -> Tensor:
        """Return [channels, frames, rows, columns]. The VAE is causal, so later frames would change none."""
        return (torch.cat(self._latents, 1) - self._vae.mean) * self._vae.inverse_std
