"""The node `audio_decoder`, on diffusers' sound tokenizer. Its first rank runs it."""

import contextlib
import warnings
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_cosmos3_audio import Cosmos3AVAEAudioTokenizer
from torch import Tensor

from mstar.checkpoint.weight_files import DIFFUSERS_STEM
from mstar.config import ConfigError
from mstar.layers.weights import Weights
from mstar.models.checkpoint import read_json
from mstar.models.cosmos3.architecture import Architecture
from mstar.models.cosmos3.options import Options
from mstar.models.diffusion.loading import load_module
from mstar.models.node import Node, NodeContext, RequestState, step

FULL_SCALE = 2**15 - 1


class AudioDecoder(Node):
    """It loads nothing where the checkpoint has no sound, or the operator has turned it off."""

    weight_files = ("sound_tokenizer/*.safetensors",)
    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        assert context.checkpoint is not None
        is_on = Options.of(context.config.model_kwargs).enable_sound is not False
        self.module = None
        if context.is_first and is_on and not Architecture.read(context.checkpoint).why_no_sound:
            try:
                self.module = _load(context)
            except (ConfigError, NotImplementedError) as error:
                cure = "To serve without sound, set model_kwargs.enable_sound=false"
                raise ConfigError(f"{str(error).rstrip('.')}. {cure}") from None

    def warm_up(self) -> None:
        if self.module:
            self._decode(torch.zeros(self.module.config.vocoder_input_dim, 1))

    @step
    def decode_sound(self, state: RequestState, latents: Tensor) -> bytes | None:
        """Return interleaved 16-bit PCM, or None if a sample is not finite."""
        return self._decode(latents) if self.module else None

    def _decode(self, latents: Tensor) -> bytes | None:
        assert self.module
        # Not the module's `decode`, whose clamp would hide an overflow.
        wave: Tensor = self.module.decoder(latents[None].to(self.context.device, self.context.dtype))[0].cpu()
        if not wave.isfinite().all():
            return None
        return wave.float().clamp_(-1, 1).mul_(FULL_SCALE).round_().short().numpy().T.astype("<i2").tobytes()


def _load(context: NodeContext) -> Any:
    assert context.checkpoint is not None
    folder = context.checkpoint / "sound_tokenizer"
    weights = Weights(folder, DIFFUSERS_STEM, context.device, context.dtype, context.advance)
    with torch.device("meta"), warnings.catch_warnings(action="ignore", category=FutureWarning):
        fields = read_json(folder / "config.json") | {"encoder_enabled": False}
        module: Any = Cosmos3AVAEAudioTokenizer.from_config(fields)
    load_module(module, "decoder", weights)
    for part in module.decoder.modules():
        # Otherwise each call would make, and keep, a second copy of every filter.
        with contextlib.suppress(ValueError):
            torch.nn.utils.remove_weight_norm(part)
    return module.requires_grad_(False)
