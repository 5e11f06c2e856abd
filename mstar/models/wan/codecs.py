"""The nodes around the transformer: UMT5, CLIP and the VAE. Its makers run the last two in float32."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel

from mstar.checkpoint.weight_files import TRANSFORMERS_STEM
from mstar.layers.blocks import Blocks
from mstar.media.fitting import stretch
from mstar.models.checkpoint import read_json
from mstar.models.diffusion.node import DiffusionNode
from mstar.models.diffusion.vae_decoder import VaeDecoder
from mstar.models.diffusion.vae_encoder import VaeEncoder
from mstar.models.loading import load_module, open_weights
from mstar.models.node import NodeContext, RequestState, step


class TextEncoder(DiffusionNode):
    """The first rank of its entry loads and runs it, and any others do nothing."""

    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        is_half = context.dtype == torch.float16  # in which T5 overflows
        super().__init__(dataclasses.replace(context, dtype=torch.bfloat16) if is_half else context)
        if context.is_first:
            weights = open_weights(self.context, "text_encoder", TRANSFORMERS_STEM)
            with torch.device("meta"):
                model = UMT5EncoderModel(
                    UMT5Config.from_dict(read_json(self.folder / "text_encoder/config.json"))
                )
            for name in "shared", "encoder.final_layer_norm":
                load_module(model, name, weights)
            names = [f"encoder.block.{index}" for index in range(len(model.encoder.block))]
            model.encoder.block = Blocks(weights, (load_module(model, name, weights) for name in names))
            model.encoder.embed_tokens = model.shared
            self.encoder = model.encoder.eval()

    def warm_up(self) -> None:
        self.encode(RequestState(), [0, 1])

    @step
    def encode(self, state: RequestState, ids: list[int]) -> Tensor | None:
        """Return [tokens, width]. The reference's padding is masked and then zeroed, so none is run."""
        if not self.context.is_first:
            return None
        encoded: Tensor = self.encoder(torch.tensor([ids]).to(self.context.device)).last_hidden_state
        return encoded[0]


class Encoder(VaeEncoder):
    """It gives the latents, and CLIP's tokens for a transformer that attends to them."""

    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(dataclasses.replace(context, dtype=torch.float32))
        self.clip = Clip(self.context) if self.model.architecture.clip and context.is_first else None

    def frames_of(self, images: Iterable[Image.Image], request: Any, state: RequestState) -> list[Tensor]:
        """The frames between the pictures are grey."""
        images = list(images)
        if self.clip:
            state["for CLIP"] = self.clip.processor(images=images, return_tensors="pt").pixel_values
        first, *last = (
            stretch(each, request.width, request.height, Image.Resampling.LANCZOS) for each in images
        )
        return [first, *[torch.zeros_like(first)] * (request.encoded_frames - len(images)), *last]

    @step
    def encode(self, state: RequestState) -> tuple[Tensor, Tensor | None] | None:
        if (latents := super().encode(state)) is None:
            return None
        return latents, self.clip(state.pop("for CLIP")) if self.clip and state else None


class Clip:
    """CLIP's vision tower up to its last layer but one, whose tokens Wan takes."""

    def __init__(self, context: NodeContext) -> None:
        assert context.checkpoint
        self._device, weights = context.device, open_weights(context, "image_encoder", TRANSFORMERS_STEM)
        self.processor = CLIPImageProcessor.from_dict(
            read_json(context.checkpoint / "image_processor/preprocessor_config.json")
        )
        config = CLIPVisionConfig.from_dict(read_json(context.checkpoint / "image_encoder/config.json"))
        config.num_hidden_layers -= 1
        with torch.device("meta"):
            self._model: Any = CLIPVisionModel(config).eval()
        tower = getattr(self._model, "vision_model", self._model)
        prefix = "" if "pre_layrnorm.weight" in weights else "vision_model."
        for name in "embeddings", "pre_layrnorm", "encoder", "post_layernorm":
            load_module(tower, name, weights, prefix)
        tower.embeddings.position_ids = torch.arange(tower.embeddings.num_positions, device=self._device)[
            None
        ]

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the tokens of all the pictures, in a row."""
        tokens: Tensor = self._model(pixels.to(self._device)).last_hidden_state
        return tokens.flatten(0, 1)


class Decoder(VaeDecoder):
    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(dataclasses.replace(context, dtype=torch.float32))
