"""Seconds on H100s for a full-size video, CALCULATED from counts on the meta device. It needs no GPU."""

import asyncio
import json
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest import mock

import diffusers
import torch
from torch import Tensor

from benchmarks.counting import Count, as_on_cuda
from benchmarks.report import Row, table
from mstar.config import DeploymentConfig
from mstar.models import Place, RequestState, Session
from mstar.models.diffusion.flow import DiffusionJob
from mstar.models.diffusion.probes import MetaSession
from mstar.models.measuring.rank import MetaRank
from mstar.models.registry import load_model
from test.support import cosmos3, pipelines, published

# For a second on one H100 SXM. They were fitted to figures that others have published, and not timed here.
RATES = {
    "attention": 650e12,
    "products": 720e12,
    "convolutions": 500e12,
    "bytes": 2.2e12,
    "fused bytes": 2.8e12,
    "sent": 300e9,
}
PLAN_S = 1.0  # cuDNN's, for each new number of keys
MP4_S = {"ours": 3.5 / 4 / 189, "theirs": 9.4 / 4 / 189}  # for a 720p frame, on four cores
PROMPT_TOKENS, WIDTH, HEIGHT = 300, 1280, 720
MESHES = {1: Place(1, 1, 0), 4: Place(1, 2, 0, cfg_size=2), 8: Place(1, 4, 0, cfg_size=2)}
Work = Counter[str]


class Case(NamedTuple):
    name: str
    frames: int
    steps: int
    deployment: Callable[[Path], dict[str, Any]]
    their_pass: Callable[[Any], object]
    goals: dict[int, float]  # seconds, by the number of GPUs


class Counts(NamedTuple):
    once: Work  # the prompts
    step: Work
    block: Work
    latent_frame: Work


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, device="meta", dtype=dtype)


def cosmos3_pass(transformer: Any) -> object:
    grid, text = (48, 23, 40), PROMPT_TOKENS
    tokens = grid[0] * grid[1] * grid[2]
    ids, places, frames = (empty(count, dtype=torch.long) for count in (text, tokens, grid[0]))
    positions, times = empty(3, text + tokens, dtype=torch.float32), empty(tokens, dtype=torch.float32)
    video = [empty(1, 48, 48, 45, 80)], [grid], places, places, times, [frames]
    return transformer(ids, ids, positions, text, text + tokens, *video)


def nano(scratch: Path) -> dict[str, Any]:
    folder = published.configs_of("nvidia/Cosmos3-Nano", scratch)
    return cosmos3.deployment(folder, dtype="bfloat16", model_kwargs={"enable_guardrail": False})


def wan(scratch: Path) -> dict[str, Any]:
    return pipelines.deployment(
        published.wan_configs_of("Wan-AI/Wan2.1-T2V-14B-Diffusers", scratch), "wan", dtype="bfloat16"
    )


def wan_pass(transformer: Any) -> object:
    return transformer(empty(1, 16, 21, 90, 160), empty(1, dtype=torch.float32), empty(1, 512, 4096))


CASES = [
    Case("Cosmos3-Nano", 189, 35, nano, cosmos3_pass, {1: 200, 4: 52, 8: 27}),
    Case("Wan2.1 14B", 81, 50, wan, wan_pass, {}),
]


class CountingSession(MetaSession):
    def __init__(self, rank: MetaRank) -> None:
        super().__init__(rank)
        self.counts: dict[str, list[Work]] = defaultdict(list)

    async def call(self, node: str, method: str, /, **args: object) -> Any:
        self._rank.meter = count = Count()
        result = await super().call(node, method, **args)
        sent = sum(self.readings[node, method][-1].sent.values())
        self.counts[method].append(count.work + Work(sent=sent))
        return result


def count_ours(case: Case, config: DeploymentConfig, place: Place) -> Counts:
    """The real flow and nodes, as the first rank of the transformer and a middle one of the decoder."""
    model, folder = cast(Any, load_model(config)), Path(str(config.checkpoint))
    model.read_configs(folder)
    fields = {"width": WIDTH, "height": HEIGHT, "num_frames": case.frames, "num_inference_steps": 4}
    request = model.complete(model.defaults.of("video").replace(**fields, modalities=()))
    rank = MetaRank(model, folder, place)
    session, dit = CountingSession(rank), rank.node("dit")
    blocks = dit.experts[0].blocks if hasattr(dit, "experts") else dit.transformer.layers
    with as_on_cuda():
        block = _watch(blocks[1])
        asyncio.run(model.run(cast(Session, session), DiffusionJob(request, [[0] * PROMPT_TOKENS] * 2)))
    step = session.counts.pop("denoise")[2]  # the first with the sampler's whole history
    once = sum((each for counts in session.counts.values() for each in counts), Work())

    ranks, vae = place.sp_size * place.cfg_size, model.architecture.vae
    decoder, state = MetaRank(model, folder, Place(1, ranks, ranks // 2)).node("vae_decoder"), RequestState()
    with Count():
        decoder.start(
            state, torch.zeros(vae.z_dim, 4, *(side // vae.scale_factor_spatial for side in (HEIGHT, WIDTH)))
        )
    return Counts(once, step, block, _third(lambda: decoder.decode(state)))


def count_theirs(case: Case, folder: Path) -> Counts:
    """diffusers' modules, without its scheduler and any text encoder."""
    with torch.device("meta"):
        configs = (json.loads((folder / part / "config.json").read_text()) for part in ("transformer", "vae"))
        transformer, vae = (
            getattr(diffusers, each["_class_name"]).from_config(each).bfloat16() for each in configs
        )
    block = _watch((getattr(transformer, "blocks", None) or transformer.layers)[1])
    with Count() as step, mock.patch("torch.autocast"):  # which the meta device lacks
        for _ in range(2):
            case.their_pass(transformer)
    vae.clear_cache()
    scale, calls = vae.config.scale_factor_spatial, iter(range(3))
    latent = empty(1, vae.config.z_dim, 1, HEIGHT // scale, WIDTH // scale)
    frame = _third(lambda: vae.decoder(latent, vae._feat_map, [0], first_chunk=not next(calls)))
    return Counts(Work(), step.work, block, frame)


def _watch(block: torch.nn.Module) -> Work:
    """Return what will hold the work of its latest call."""
    work, forward = Work(), block.forward

    def counted(*args: Any, **kwargs: Any) -> Any:
        before, result = Count.current.work.copy(), forward(*args, **kwargs)
        work.clear()
        work.update(Count.current.work - before)
        return result

    block.forward = counted
    return work


def _third(call: Callable[[], object]) -> Work:
    for _ in range(3):
        with Count() as count:
            call()
    return count.work


def seconds_of(work: Work) -> float:
    return sum(work[kind] / rate for kind, rate in RATES.items())


def total_seconds(case: Case, counts: Counts, *, is_ours: bool) -> float:
    decoding = (case.frames // 4 + 1) * seconds_of(counts.latent_frame)
    device = seconds_of(counts.once) + case.steps * seconds_of(counts.step)
    if is_ours:  # cuDNN has its plan from an earlier video of this size, and the mp4 is encoded meanwhile
        return device + max(decoding, case.frames * MP4_S["ours"]) + 4 * MP4_S["ours"]
    plans = 2 * PLAN_S * (case.their_pass is cosmos3_pass)  # Wan's prompts are padded to one length
    return device + decoding + case.frames * MP4_S["theirs"] + plans


def rows_of(case: Case, scratch: Path) -> Iterator[Row]:
    config = DeploymentConfig.model_validate(case.deployment(scratch))
    theirs = count_theirs(case, Path(str(config.checkpoint)))
    baseline = total_seconds(case, theirs, is_ours=False)
    for gpus, place in MESHES.items():
        ours, goal = count_ours(case, config, place), case.goals.get(gpus)
        seconds = total_seconds(case, ours, is_ours=True)
        yield Row(f"{case.name} on {gpus}, calculated", baseline, seconds, "s", goal and baseline / goal)
        if gpus == 1:
            yield from (Row(f"{case.name}, {what}", *rest) for what, *rest in _details(theirs, ours))
            syncs = f"{ours.step['syncs']} for a step and {ours.latent_frame['syncs']} for a latent frame"
            print(f"{case.name}: the host waits for the device {syncs}", file=sys.stderr)


def _details(*both: Counts) -> Iterator[tuple[Any, ...]]:
    def gigabytes(work: Work) -> float:
        return (work["bytes"] + work["fused bytes"]) / 1e9

    yield "a block's other kernels", *(gigabytes(each.block) for each in both), "GB"
    yield "the VAE's, for a latent frame", *(gigabytes(each.latent_frame) for each in both), "GB"
    yield "a step", *((each.step["attention"] + each.step["products"]) / 1e12 for each in both), "TFLOP"
    yield "a step's launches", *(each.step["kernels"] for each in both), "kernels"


@torch.inference_mode()
def run(device: str = "meta") -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        return [row for case in CASES for row in rows_of(case, Path(scratch) / case.name)]


if __name__ == "__main__":
    print(table(run()))
