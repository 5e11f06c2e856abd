"""`HalfVae`: the encoder or the decoder of diffusers' Wan VAE."""

import logging
from pathlib import Path
from typing import Any, Literal

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan

from mstar.checkpoint.weight_files import DIFFUSERS_STEM
from mstar.layers.convolution import lacks_conv3d
from mstar.layers.weights import Weights
from mstar.models.checkpoint import read_json
from mstar.models.diffusion.loading import load_module
from mstar.models.diffusion.wan.config import VaeConfig
from mstar.models.node import NodeContext

log = logging.getLogger("mstar.vae")

HALVES = {"encoder": ("encoder", "quant_conv"), "decoder": ("post_quant_conv", "decoder")}


class HalfVae:
    """The other half stays on the meta device. `mean` and `inverse_std` normalise its latents."""

    def __init__(self, context: NodeContext, folder: Path, half: Literal["encoder", "decoder"]) -> None:
        weights = Weights(folder, DIFFUSERS_STEM, context.device, context.dtype, context.advance)
        fields = read_json(folder / "config.json")
        with torch.device("meta"):
            self.module: Any = AutoencoderKLWan.from_config(fields)
        for name in HALVES[half]:
            load_module(self.module, name, weights)
        self.config = VaeConfig.model_validate(fields)
        if lacks_conv3d(context.device, context.dtype):
            log.warning(
                "this cuDNN has no sound 16-bit 3-D convolution, so the %s runs 2-D ones; for the usual "
                "kernels, install a torch that comes with cuDNN 9.16 or later",
                half,
            )
        config = self.module.config
        self.mean = torch.tensor(config.latents_mean, device=context.device).view(-1, 1, 1, 1)
        self.inverse_std = 1 / torch.tensor(config.latents_std, device=context.device).view(-1, 1, 1, 1)
