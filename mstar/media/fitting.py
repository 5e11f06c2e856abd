"""Ways to bring a picture to a model's size. Each gives [3, height, width] in -1..1."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mstar.media.picture import contained_size, covering_size, trimmed_size


def cover(image: Image.Image, width: int, height: int) -> Tensor:
    """Resized to cover the frame, and cut to its centre."""
    wide, high = covering_size(image.size, width, height)
    pixels = F.interpolate(levels(image)[None], (high, wide), mode="bilinear", antialias=True)[0]
    pixels = pixels.narrow(1, round((high - height) / 2), height).narrow(2, round((wide - width) / 2), width)
    return pixels.round().clamp_(0, 255) / 127.5 - 1


def stretch(
    image: Image.Image, width: int, height: int, resampling: Image.Resampling = Image.Resampling.BILINEAR
) -> Tensor:
    return levels(image.resize((width, height), resampling)) / 255 * 2 - 1


def contain(image: Image.Image, width: int, height: int) -> Tensor:
    """Squeezed to whole latents first, as in diffusers."""
    return place(stretch(image, *trimmed_size(image.size)), width, height)


def place(pixels: Tensor, width: int, height: int) -> Tensor:
    """Whole, never enlarged, and in the top left corner. The rest mirrors it, or repeats its edge."""
    wide, high = contained_size((pixels.size(2), pixels.size(1)), width, height)
    pixels = pixels[None]
    if pixels.shape[2:] != (high, wide):
        pixels = F.interpolate(pixels, (high, wide), mode="bicubic", antialias=True)
    can_mirror = width < 2 * wide and height < 2 * high
    return F.pad(pixels, (0, width - wide, 0, height - high), "reflect" if can_mirror else "replicate")[0]


def levels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).movedim(-1, 0).float()
