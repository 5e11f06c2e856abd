"""The clips that the demonstration model learns from: one shape, which moves across a plain background."""

from typing import NamedTuple

import torch
from torch import Tensor

COLOURS = {"red": (220, 40, 40), "green": (40, 170, 70), "blue": (45, 90, 230), "yellow": (240, 200, 30)}
SHAPES = ("circle", "square")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
WORDS = (*COLOURS, *SHAPES, *DIRECTIONS)
SIDE, FRAMES = 64, 17
SPEED = 1.75  # pixels a frame


class Clips(NamedTuple):
    frames: Tensor  # [clips, 3, frames, SIDE, SIDE] in -1..1
    words: Tensor  # [clips, 3]: the colour, the shape and the direction, as indexes of WORDS


def draw(count: int, frames: int = FRAMES, *, stays_inside: bool = True) -> Clips:
    """Without `stays_inside` a shape starts anywhere, as in a user's picture, and may leave the frame."""
    colour, shape, direction = (torch.randint(len(each), (count,)) for each in (COLOURS, SHAPES, DIRECTIONS))
    radius, heading = 11 + 3 * torch.rand(count, 1), torch.tensor(list(DIRECTIONS.values()))[direction]
    path = SPEED * (FRAMES - 1) * heading
    if stays_inside:
        start = (
            radius + 1 + (-path).clamp(min=0) + torch.rand(count, 2) * (SIDE - 2 * radius - 2 - path.abs())
        )
    else:
        start = 8 + (SIDE - 16) * torch.rand(count, 2)
    centres = start[:, None] + SPEED * heading[:, None] * torch.arange(frames)[:, None]
    x, y = (torch.arange(SIDE) + 0.5 - centres[..., None]).abs().unbind(2)
    x, y = x[:, :, None, :], y[:, :, :, None]
    distance = torch.where(shape.view(-1, 1, 1, 1) == 0, x.hypot(y), x.maximum(y))
    cover = (radius[..., None, None] - distance + 0.5).clamp(0, 1)[:, None]
    paint = (torch.tensor(list(COLOURS.values()))[colour] / 255).view(-1, 3, 1, 1, 1)
    shade = 0.2 * torch.rand(count, 1, 1, 1, 1)
    background = torch.where(torch.rand_like(shade) < 0.5, shade, 1 - shade)
    words = torch.stack([colour, len(COLOURS) + shape, len(COLOURS) + len(SHAPES) + direction], 1)
    return Clips(2 * background.lerp(paint, cover) - 1, words)
