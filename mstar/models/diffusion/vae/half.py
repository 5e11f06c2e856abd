"""`HalfVae`: the encoder or the decoder of diffusers' Wan VAE."""

import logging
from typing import Any, Literal

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan

from mstar.layers.convolution import lacks_conv3d
from mstar.models.checkpoint import read_json
from mstar.models.diffusion.vae.config import VaeConfig
from mstar.models.loading import load_module, open_weights
from mstar.models.node import NodeContext

log = logging.getLogger("mstar.vae")

HALVES = {"encoder": ("encoder", "quant_conv"), "decoder": ("post_quant_conv", "decoder")}


class HalfVae:
    """The other half is dropped. `mean` and `inverse_std` normalise its latents."""

    def __init__(self, context: NodeContext, half: Literal["encoder", "decoder"]) -> None:
        assert context.checkpoint
        weights, fields = open_weights(context, "vae"), read_json(context.checkpoint / "vae/config.json")
        with torch.device("meta"):
            self.module: Any = AutoencoderKLWan.from_config(fields)
        for name in HALVES[half]:
            load_module(self.module, name, weights)
        for name in HALVES["decoder" if half == "encoder" else "encoder"]:
            delattr(self.module, name)
        # A CPU leaves its weights in the mapping that its ranks share.
        for each in self.module.parameters() if half == "decoder" and context.device.type != "cpu" else ():
            if each.ndim > 3:
                each.data = each.data.movedim(1, -1).contiguous().movedim(-1, 1)  # channels last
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
