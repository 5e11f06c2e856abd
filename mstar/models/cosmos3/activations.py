"""The memory that Cosmos3's steps take beside the weights, computed without torch.

Each formula adds up the tensors that are alive at a step's worst moments, as a run on the meta device shows
them. A test holds them to such runs, at the published shapes too. Attention is fused, so nothing is
quadratic. A convolution counts with a copy of its input and its output, which cuDNN and oneDNN make to
change their layout.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mstar.mesh import HeadShare, share
from mstar.models.cosmos3.architecture import TransformerConfig, VaeConfig
from mstar.models.cosmos3.strips import Strip
from mstar.models.memory import Place

FLOAT = 4  # bytes. The sampler works in float32, whatever the dtype
SAMPLER_TENSORS = 4  # the patches, and what UniPC carries between timesteps
CACHED_FRAMES = 2  # of each causal convolution's input


class Bytes(NamedTuple):
    peak: int
    between_steps: int


class DitShard:
    """One rank's share of the transformer."""

    def __init__(self, config: TransformerConfig, place: Place, itemsize: int) -> None:
        self._config, self._place, self._itemsize = config, place, itemsize
        whole = HeadShare.whole(config.num_attention_heads, config.num_key_value_heads)
        self._projected = whole.part(place.tp_size, place.tp_rank)
        self._parts = [self._projected.part(place.sp_size, row) for row in range(place.sp_size)]
        self._own = self._parts[place.sp_rank]
        self._columns = len(share(range(config.intermediate_size), place.tp_size, place.tp_rank))

    def conditioning_bytes(self, tokens: int, prompts: Sequence[int]) -> int:
        """Each prompt's keys and values, and its RoPE for the rank's tokens."""
        cache = self._config.num_hidden_layers * len(self._own.kv) * sum(prompts)
        return 2 * (cache + len(prompts) * self._own_tokens(tokens)) * self._config.head_dim * self._itemsize

    def denoising_bytes(self, tokens: int, prompts: Sequence[int]) -> Bytes:
        own, config = self._own_tokens(tokens), self._config
        patches, all_patches = (count * config.patch_features * FLOAT for count in (own, tokens))
        held = SAMPLER_TENSORS * patches + patches // FLOAT  # the last is the mask
        embedded = own * config.hidden_size * self._itemsize
        forward = embedded + (len(prompts) - 1) * patches + self._layer_bytes(tokens, max(prompts))
        snapshot = SAMPLER_TENSORS * (patches + (2 * all_patches if self._place.sp_size > 1 else 0))
        update = embedded + 2 * patches + max(6 * patches, 0 if self._place.tp_rank else snapshot)
        return Bytes(max(held + max(forward, update), self._text_bytes(max(prompts))), held)

    def _layer_bytes(self, tokens: int, prompt: int) -> int:
        own, hidden = self._own_tokens(tokens), self._config.hidden_size
        q, kv = (own * width for width in self._widths(self._projected))
        own_q, own_kv = self._widths(self._own)
        inputs, exchange = 2 * q + 3 * kv, 0  # the fused projection, and q and k after RoPE
        attended = tokens * own_q
        if self._place.sp_size > 1:
            sent = own * sum(each + 2 * both for each, both in map(self._widths, self._parts))
            received = tokens * (own_q + 2 * own_kv)
            inputs, exchange = received, inputs + sent + received + max(sent, received)
        keys = 2 * (tokens + prompt) * (own_kv + (own_q if own_q != own_kv else 0))
        mlp = (q if self._place.sp_size > 1 else 0) + own * self._mlp_width()
        return self._itemsize * (own * hidden + max(exchange, inputs + attended + max(keys, mlp)))

    def _text_bytes(self, prompt: int) -> int:
        q, kv = self._widths(self._projected)
        width = self._config.hidden_size + 3 * q + 3 * kv + max(3 * q + kv, self._mlp_width())
        return self._itemsize * prompt * width

    def _mlp_width(self) -> int:
        return 3 * self._config.hidden_size + (3 if self._config.hidden_act == "silu" else 1) * self._columns

    def _widths(self, heads: HeadShare) -> tuple[int, int]:
        return len(heads.queries) * self._config.head_dim, len(heads.kv) * self._config.head_dim

    def _own_tokens(self, tokens: int) -> int:
        return len(share(range(tokens), self._place.sp_size, self._place.sp_rank))


def encoding_bytes(config: VaeConfig, pixels: int, itemsize: int) -> int:
    """Of one frame. The first stage is the worst, and every convolution before it has kept its input."""
    features = config.base_dim * config.dim_mult[0] * pixels // (config.patch_size or 1) ** 2
    return itemsize * ((2 * config.num_res_blocks + 11 + config.is_residual) * features + 9 * pixels)


def decoding_bytes(config: VaeConfig, latents: tuple[int, int, int], strips: int, itemsize: int) -> Bytes:
    """`latents` are the frames, rows and columns."""
    frames, rows, columns = latents
    whole = config.z_dim * frames * rows * columns
    peak, history = max(
        _decode_strip(config, Strip.of(config, rows, strips, index), rows, columns, frames > 1)
        for index in range(strips)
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
    history = cached * rows * columns * (config.z_dim + 4 * channels[0])
    peak, frames = rows * columns * (2 * channels[0] + convolution(channels[0], channels[0], 1)), 1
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
