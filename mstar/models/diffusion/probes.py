"""Measuring any diffusion family: its real flow and nodes, on a few meshes and at a few sizes."""

import asyncio
from collections import defaultdict
from pathlib import Path
from typing import Any, cast

import torch

from mstar.models.diffusion.flow import DiffusionJob
from mstar.models.diffusion.memory import Shape, decoding_factors, denoising_factors
from mstar.models.diffusion.model import DiffusionModel
from mstar.models.diffusion.vae.config import frames_in
from mstar.models.measuring.rank import MetaRank, Reading, probe_weights, probed_meshes
from mstar.models.measuring.samples import Samples
from mstar.models.memory import Place
from mstar.models.model import Session
from mstar.models.node import RequestState

Model = DiffusionModel[Any, Any]

WIDTHS = ("", "columns", "heads", "kv_heads")
OWN_TOKENS = tuple(f"own_tokens {width}".strip() for width in WIDTHS)
SAMPLER = ("own_tokens", "own_tokens caches_steps", "tokens caches_steps")
# The terms that each quantity may have. No quantity of memory grows with the square of the tokens.
TERMS = {
    "conditioning": (
        "passes own_heads",
        "own_tokens",
        "passes own_tokens",
        "prompts",
        "prompts own_kv_heads",
        "prompts kv_heads",  # cross-attention needs no exchange, so it runs on all heads of the TP shard
        "passes kv_heads",
    ),
    "preparing": tuple(f"prompt {width}".strip() for width in WIDTHS),
    "denoising": (*OWN_TOKENS, *SAMPLER[1:], "tokens has_sp", "tokens own_heads", "prompt own_heads"),
    "denoising held": ("", *SAMPLER),
    "flops": (
        *(f"passes {term}" for term in OWN_TOKENS),
        "passes tokens tokens own_heads",
        "prompts tokens own_heads",
    ),
    "tp bytes": ("passes own_tokens tp_peers",),
    "sp bytes": (
        "passes other_tokens own_heads",
        "passes other_tokens own_kv_heads",
        "other_tokens is_in_first_sp_group",  # the snapshot
    ),
    "cfg bytes": ("passes own_tokens has_cfg",),
}
LONG_PROMPT = 512
# The latent frames, the prompt's tokens and the step cache of the requests that each mesh runs.
REQUESTS = [(3, LONG_PROMPT, False), (12, 64, False), (6, 64, True)]
TOKENS_TO_A_SIDE = 32
STEPS = 3  # the second has the sampler's whole history, and the last takes no snapshot


class MetaSession:
    """A `Session` on a `MetaRank` that is the first rank of every node."""

    def __init__(self, rank: MetaRank) -> None:
        self.readings: dict[tuple[str, str], list[Reading]] = defaultdict(list)  # by node and step
        self._rank = rank
        self._states: dict[str, RequestState] = defaultdict(lambda: RequestState())
        rank.new_request()

    async def call(self, node: str, method: str, /, **args: object) -> Any:
        step = getattr(self._rank.node(node), method)
        with self._rank.measuring(self.readings[node, method]):
            return _on_host(step(self._states[node], **args))

    async def save_snapshot(self, value: object, progress: float) -> None:
        pass

    def load_snapshot(self) -> None:
        return None


def probe(model: Model, folder: Path, samples: Samples) -> None:
    probe_weights(model, folder, model.architecture.heads, samples)
    for index, (tp_size, sp_size) in enumerate(probed_meshes(model.architecture.heads)):
        place = Place(tp_size, sp_size, 0, cfg_size=1 if index % 4 == 1 else 2)  # a half has half the work
        rank = MetaRank(model, folder, place)
        for request in REQUESTS:
            _probe_denoising(model, rank, place, *request, samples)
    alone = MetaRank(model, folder, Place(1, 1, 0))
    for frames, quantity in (1, "encoding a picture"), (frames_in(3), "encoding a clip"):
        _probe_encoding(alone, frames, quantity, samples)
    shared = MetaRank(model, folder, Place(1, 2, 0))
    for frames, quantity in (1, "decoding an image"), (3, "decoding a video"):
        for rank, ranks, rows, strips in (alone, 1, 48, 1), (alone, 1, 48, 3), (shared, 2, 48, 1):
            _probe_decoding(model, rank, ranks, (frames, rows, 8), strips, quantity, samples)


def _probe_denoising(
    model: Model, rank: MetaRank, place: Place, frames: int, prompt: int, caches_steps: bool, samples: Samples
) -> None:
    architecture = model.architecture
    side = TOKENS_TO_A_SIDE * architecture.patch_size * architecture.vae.scale_factor_spatial
    changes = {"width": side, "height": side, "num_frames": frames_in(frames), "step_cache": caches_steps}
    request = model.defaults.of("video").replace(**changes, num_inference_steps=STEPS, modalities=())
    request = model.complete(request)
    job, session = DiffusionJob(request, [[0] * prompt] * (1 + request.is_guided)), MetaSession(rank)
    asyncio.run(model.run(cast(Session, session), job))

    factors = denoising_factors(Shape.of(request, [prompt] * len(job.prompt_ids)), place, architecture)
    (prepared,), steps = session.readings["dit", "prepare"], session.readings["dit", "denoise"]
    values = {
        "conditioning": prepared.held,
        "denoising": max(each.peak for each in steps) - prepared.held,
        "denoising held": max(each.held for each in steps) - prepared.held,
        "flops": steps[1].flops,
        **{f"{axis} bytes": count for axis, count in steps[1].sent.items()},
    }
    if prompt == LONG_PROMPT:  # a short one's peak hides under what is held afterwards
        values["preparing"] = prepared.peak - prepared.held
    for quantity, value in values.items():
        if not caches_steps or quantity.startswith("denoising"):  # the cache skips work, but needs memory
            samples.add(quantity, TERMS[quantity], factors, value)
    for (node, _), readings in session.readings.items():
        if node != "dit" and place.tp_size == place.sp_size == 1:
            samples.add(f"{node} prompts", ("", "prompt"), factors, max(each.peak for each in readings))


def _probe_encoding(rank: MetaRank, frames: int, quantity: str, samples: Samples) -> None:
    node, state, side = rank.node("vae_encoder"), rank.new_request(), 256
    readings: list[Reading] = []
    node.begin(state, [torch.zeros(3, side, side, dtype=node.context.dtype)] * frames)
    while state:
        with rank.measuring(readings):
            node.encode(state)
    _add_phase(quantity, ("pixels",), {"pixels": side**2}, readings, 0, samples)


def _probe_decoding(
    model: Model,
    rank: MetaRank,
    ranks: int,
    latents: tuple[int, int, int],
    strips: int,
    quantity: str,
    samples: Samples,
) -> None:
    node, state, vae = rank.node("vae_decoder"), rank.new_request(), model.architecture.vae
    readings: list[Reading] = []
    with rank.measuring(readings):
        node.start(state, torch.zeros(vae.z_dim, *latents), strips)
    factors, whole = decoding_factors(vae, latents, strips, ranks), readings.pop().held
    samples.add("latents", ("frames area",), factors, whole)
    for _ in range(strips * latents[0]):
        with rank.measuring(readings):
            node.decode(state)
    _add_phase(quantity, ("area", "first_area", "last_area"), factors, readings, whole, samples)


def _add_phase(
    quantity: str,
    terms: tuple[str, ...],
    factors: Any,
    readings: list[Reading],
    beside: int,
    samples: Samples,
) -> None:
    samples.add(quantity, terms, factors, max(each.peak for each in readings) - beside)
    samples.add(f"{quantity} held", terms, factors, max(0, max(each.held for each in readings) - beside))


def _on_host(result: Any) -> Any:
    """Copy a step's tensors to the host, as the rank does before the flow gets them."""
    if isinstance(result, list | tuple):
        return [_on_host(each) for each in result]
    return result.cpu() if isinstance(result, torch.Tensor) else result
