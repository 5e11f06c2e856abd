"""Training Wan 2.2's VAE, very narrow.

A convolution learns only the taps that stay within one latent frame's four frames. That is three times as
quick, and what it learns on five frames holds for a clip of any length.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from demo.clips import draw
from demo.fitting import fit

CHANNELS, BATCH = 12, 8
LATENT_NOISE = 0.25  # at most, so that the decoder forgives the transformer's errors


class Convolution(nn.Module):
    """Takes a convolution's place in training, with its last taps in time as a matrix."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.whole = [whole]  # in a list, so that it is no submodule
        self.taps = whole.stride[0] if whole.weight.ndim == 5 else 1
        self.shape = whole.out_channels, self.taps, *whole.kernel_size[-2:], whole.in_channels
        self.matrix = nn.Parameter(torch.randn(self.shape).flatten(1))
        self.matrix.data /= (2 * self.matrix.size(1)) ** 0.5
        self.bias = nn.Parameter(torch.zeros(whole.out_channels))

    def forward(self, x: Tensor) -> Tensor:
        weight, (whole,) = self.matrix.view(self.shape).movedim(-1, 1), self.whole
        if x.ndim == 4:
            return F.conv2d(x, weight[:, :, 0], self.bias, whole.stride, whole.padding)
        if self.taps > 1:
            return F.conv3d(x, weight, self.bias, whole.stride)
        frames = F.conv2d(
            x.transpose(1, 2).flatten(0, 1), weight[:, :, 0], self.bias, padding=self.shape[2] // 2
        )
        return frames.unflatten(0, (len(x), -1)).transpose(1, 2)

    def write_back(self, whole: Any) -> None:
        weight = whole.weight.data.zero_()
        target = weight[:, :, -self.taps :] if weight.ndim == 5 else weight[:, :, None]
        target.copy_(self.matrix.data.view(self.shape).movedim(-1, 1))
        whole.bias.data.copy_(self.bias.data)


def resample_clip(module: Any, x: Tensor, **_: object) -> Tensor:
    """diffusers resamples in time only a chunk at a time. This takes the whole clip."""
    if module.mode == "upsample3d":
        later = module.time_conv(x[:, :, 1:]).unflatten(1, (2, -1)).permute(0, 2, 3, 1, 4, 5).flatten(2, 3)
        x = torch.cat([x[:, :, :1], later], 2)
    x = module.resample(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)
    if module.mode == "downsample3d":
        x = torch.cat([x[:, :, :1], module.time_conv(x[:, :, 1:])], 2)
    return x


def train_vae(steps: int) -> Any:
    vae: Any = AutoencoderKLWan(
        base_dim=16,
        z_dim=CHANNELS,
        num_res_blocks=1,
        is_residual=True,
        patch_size=2,
        in_channels=12,
        out_channels=12,
        scale_factor_spatial=16,
    )
    learner = copy.deepcopy(vae)
    for name, module in list(learner.named_modules()):
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            learner.set_submodule(name, Convolution(module))
        elif isinstance(module, wan.WanResample):
            module.forward = partial(resample_clip, module)

    def encode(frames: Tensor) -> Tensor:
        return learner.quant_conv(learner.encoder(wan.patchify(frames, 2)))[:, :CHANNELS].float()

    @torch.compile
    def loss_of(frames: Tensor, noise: Tensor) -> Tensor:
        with torch.autocast("cpu"):
            latents = encode(frames)
            noisy = latents + noise * latents.std((0, 2, 3, 4), keepdim=True)
            decoded = learner.decoder(learner.post_quant_conv(noisy), first_chunk=True)
        error = decoded.float() - wan.patchify(frames, 2)
        return error.square().mean() + 0.03 * error.abs().mean() + 1e-5 * latents.square().mean()

    def next_loss() -> Tensor:
        noise = torch.randn(BATCH, CHANNELS, 2, 4, 4) * LATENT_NOISE * torch.rand(BATCH, 1, 1, 1, 1)
        return loss_of(draw(BATCH, 5, stays_inside=False).frames, noise)

    fit(learner, next_loss, steps, rate=4e-3)
    vae.load_state_dict(learner.state_dict(), strict=False)  # the norms
    for name, module in learner.named_modules():
        if isinstance(module, Convolution):
            module.write_back(vae.get_submodule(name))
    with torch.no_grad():
        std, mean = torch.std_mean(encode(draw(128).frames), (0, 2, 3, 4))
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist())
    return vae
