"""The memory that the VAE's steps take beside the weights, computed without torch.

Each formula adds up the tensors that are alive at a step's worst moments, and a test holds it to a run on
the meta device. A convolution counts with a copy of its input and its output, which cuDNN and oneDNN make to
change their layout.
"""

from itertools import pairwise

from mstar.models.diffusion.wan.config import FRAMES_PER_LATENT, VaeConfig
from mstar.models.diffusion.wan.strips import Strip
from mstar.models.memory import Bytes

FLOAT = 4  # bytes
ATTENTION_COPIES = 9  # of its input
CACHED_FRAMES = 2  # of each causal convolution's input


def encoding_bytes(config: VaeConfig, pixels: int, is_video: bool, itemsize: int) -> Bytes:
    """The first stage is the worst. Beside it, every convolution has kept the last frames of its input."""
    area = pixels // (config.patch_size or 1) ** 2
    features = config.base_dim * config.dim_mult[0] * area
    if not is_video:
        return Bytes(
            itemsize * ((2 * config.num_res_blocks + 11 + config.is_residual) * features + 9 * pixels), 0
        )
    channels = [config.base_dim * factor for factor in (1, *config.dim_mult)]
    history = CACHED_FRAMES * sum(
        (area >> 2 * stage) * (inputs + (2 * config.num_res_blocks - 1) * outputs)
        for stage, (inputs, outputs) in enumerate(pairwise(channels))
    )
    # Of four frames each: three inputs that are kept, and a convolution's padded input and output, twice.
    working = (FRAMES_PER_LATENT * (6 + config.is_residual) + 3 * CACHED_FRAMES) * features
    return Bytes(itemsize * (history + working + 30 * pixels), itemsize * history)


def decoding_bytes(
    config: VaeConfig, latents: tuple[int, int, int], strips: int, ranks: int, itemsize: int
) -> Bytes:
    """On the rank that has most to do. `latents` are the frames, rows and columns."""
    frames, rows, columns = latents
    whole = config.z_dim * frames * rows * columns
    peak, history = max(
        _decode_strip(config, share, rows, columns, frames > 1)
        for index in range(strips)
        for share in Strip.of(config, rows, strips, index).shares(ranks)
    )
    return Bytes(max(itemsize * (whole + peak), 2 * FLOAT * whole), itemsize * (whole + history))


def _decode_strip(config: VaeConfig, strip: Strip, rows: int, columns: int, is_video: bool) -> Bytes:
    """In elements."""
    cached, blocks = CACHED_FRAMES * is_video, config.num_res_blocks + 1

    def convolution(inputs: int, outputs: int, frames: int) -> int:
        """For each position: the input, its share of the history, and twice the padded input and output."""
        return inputs * (frames + cached + 2 * (frames + CACHED_FRAMES)) + 2 * outputs * frames

    base = config.decoder_base_dim or config.base_dim
    channels = [base * factor for factor in (config.dim_mult[-1], *reversed(config.dim_mult))]
    doubles_frames = [*reversed(config.temperal_downsample), False]
    history = cached * len(strip.latent) * columns * (config.z_dim + 4 * channels[0])
    middle = len(strip.latent) * (2 * channels[0] + convolution(channels[0], channels[0], 1))
    peak, frames = columns * max(middle, rows * ATTENTION_COPIES * channels[0]), 1
    for stage, its_rows in enumerate(strip.inputs):
        area, inputs, outputs = len(its_rows) * (columns << stage), channels[stage], channels[stage + 1]
        inputs //= 2 if stage and not config.is_residual else 1
        shortcut = outputs * frames if inputs != outputs else 0
        moments = [
            shortcut + convolution(inputs, outputs, frames),
            outputs * frames + convolution(outputs, outputs, frames),
        ]
        entered = inputs * frames * (1 + config.is_residual)  # a residual stage keeps a copy
        history += cached * area * (inputs + (2 * blocks - 1 + doubles_frames[stage]) * outputs)
        if stage < len(strip.inputs) - 1:
            before, frames = frames, frames * (2 if is_video and doubles_frames[stage] else 1)
            # Upsampling makes four of each position, which its convolution and the kernel both hold.
            moments.append(outputs * (before + frames * (1 + 8 + (8 if config.is_residual else 4))))
        else:
            history += cached * area * outputs
        peak = max(peak, area * (entered + max(moments)))
    return Bytes(history + peak, history)
