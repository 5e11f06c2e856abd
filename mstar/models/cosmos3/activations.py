"""What the transformer's and the sound decoder's steps take beside the weights, computed without torch.

Each formula adds up the tensors that are alive at a step's worst moments, as a run on the meta device shows
them. A test holds them to such runs, at the published shapes too. Attention is fused, so nothing is
quadratic.
"""

from collections.abc import Sequence

from mstar.mesh import HeadShare, share
from mstar.models.cosmos3.architecture import SoundConfig, TransformerConfig
from mstar.models.memory import Bytes, Place

FLOAT = 4  # bytes. The sampler works in float32, whatever the dtype
SAMPLER_TENSORS = 4  # the patches, and what UniPC carries between timesteps
CACHE_TENSORS = 4  # the step cache's residuals
FILTER_TENSORS = 4  # of the whole latents, for its indicator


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
        prompts = self._own_prompts(prompts)
        cache = self._config.num_hidden_layers * len(self._own.kv) * sum(prompts)
        return 2 * (cache + len(prompts) * self._own_tokens(tokens)) * self._config.head_dim * self._itemsize

    def denoising_bytes(self, tokens: int, prompts: Sequence[int], caches_steps: bool) -> Bytes:
        own, config = self._own_tokens(tokens), self._config
        patches, all_patches = (count * config.patch_features * FLOAT for count in (own, tokens))
        tensors, watched = (
            SAMPLER_TENSORS + CACHE_TENSORS * caches_steps,
            caches_steps and not self._place.position,
        )
        held = tensors * patches + watched * all_patches + patches // FLOAT  # the last is the mask
        prompts = self._own_prompts(prompts)
        longest = max(prompts, default=0)
        embedded = own * config.hidden_size * self._itemsize
        forward = embedded + (len(prompts) - 1 + caches_steps) * patches + self._layer_bytes(tokens, longest)
        snapshot = tensors * (patches + (2 * all_patches if self._place.sp_size > 1 else 0))
        snapshot += caches_steps * SAMPLER_TENSORS * patches + watched * FILTER_TENSORS * all_patches
        update = embedded + 2 * patches + max(6 * patches, snapshot * self._place.is_in_first_sp_group)
        return Bytes(max(held + max(forward, update), self._text_bytes(longest)), held)

    def _own_prompts(self, prompts: Sequence[int]) -> Sequence[int]:
        return prompts[self._place.cfg_rank :: self._place.cfg_size]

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


def sound_bytes(config: SoundConfig, tokens: int, itemsize: int) -> int:
    """The last stage is the worst: it has every sample, and its snake activations make several copies."""
    return itemsize * 7 * config.dec_dim * config.hop * tokens
