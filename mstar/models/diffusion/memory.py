"""The memory plan and the workload of any diffusion family, from its `Profile`."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from mstar.config import ConfigError, DeploymentConfig
from mstar.mesh import AXES
from mstar.mesh.shards import check_heads
from mstar.models.diffusion.architecture import Architecture
from mstar.models.diffusion.flow import DiffusionJob
from mstar.models.diffusion.limits import LONGEST_SIDE
from mstar.models.diffusion.request import DiffusionRequest
from mstar.models.diffusion.vae.config import FRAMES_PER_LATENT, VaeConfig, frames_in, latent_frames_in
from mstar.models.diffusion.vae.strips import MOST_STRIPS, Strip
from mstar.models.measuring.profile import Factors, Profile, step_factors
from mstar.models.memory import PLANNED_PROMPT_TOKENS, Bytes, MemoryModel, Place, Places, ShapeFlags, Usage
from mstar.models.workload import Mesh, StepWork, Workload
from mstar.refusal import Refused

BATCHED_TOKENS = 2048  # up to which a rank's passes run as one batch: most images, and actions
LONGEST_SERIES = 2**14  # frames


@dataclass(frozen=True)
class Shape:
    """All of a request that its memory depends on."""

    width: int
    height: int
    frames: int
    prompts: tuple[int, ...]  # the tokens of each
    encoded_frames: int = 0
    encoded_pixels: int | None = None  # of one such frame, where that is not the output's size
    is_decoded: bool = True
    caches_steps: bool = False

    @classmethod
    def of(cls, request: DiffusionRequest, prompts: Sequence[int]) -> Self:
        size = request.width, request.height
        pixels = None if request.encoded_size == size else math.prod(request.encoded_size)
        encoded, is_decoded = request.encoded_frames, bool(request.decoded_modality)
        return cls(
            *size, request.num_frames, tuple(prompts), encoded, pixels, is_decoded, request.caches_steps
        )

    def __str__(self) -> str:
        return f"a {self.width}x{self.height} " + (
            f"video of {self.frames} frames" if self.frames > 1 else "image"
        )

    @property
    def pixels(self) -> int:
        return self.width * self.height

    def latents(self, vae: VaeConfig) -> tuple[int, int, int]:
        """Return its latent frames, rows and columns."""
        scale = vae.scale_factor_spatial
        return latent_frames_in(self.frames), self.height // scale, self.width // scale

    def tokens(self, architecture: Architecture) -> int:
        """Count the tokens that are denoised."""
        (frames, rows, columns), patch = self.latents(architecture.vae), architecture.patch_size
        return frames * math.ceil(rows / patch) * math.ceil(columns / patch)

    def lengthened(self, frames: int) -> Self:
        return dataclasses.replace(self, frames=frames, encoded_frames=min(self.encoded_frames, frames))

    def scaled(self, longer_side: int, multiple: int) -> Self:
        scale = longer_side / max(self.width, self.height) / multiple
        width, height = (multiple * max(1, round(scale * side)) for side in (self.width, self.height))
        return dataclasses.replace(self, width=width, height=height)


def denoising_factors(shape: Shape, place: Place, architecture: Architecture) -> Factors:
    prompts = shape.prompts[place.cfg_rank :: place.cfg_size]
    return step_factors(place, architecture.heads, shape.tokens(architecture)) | {
        "passes": len(prompts),
        "prompt": max(prompts, default=0),
        "prompts": sum(prompts),
        "caches_steps": shape.caches_steps,
    }


def decoding_factors(vae: VaeConfig, latents: tuple[int, int, int], strips: int, ranks: int) -> Factors:
    """Return the areas that the busiest rank decodes at once, halos included, in latents."""
    frames, rows, columns = latents
    shares = [share for index in range(strips) for share in Strip.of(vae, rows, strips, index).shares(ranks)]
    busiest, last = max(shares, key=lambda share: len(share.inputs[-1])), len(vae.dim_mult) - 1
    return {
        "frames": frames,
        "area": rows * columns,
        "first_area": len(busiest.inputs[0]) * columns,
        "last_area": len(busiest.inputs[-1]) * columns / 2**last,
    }


@dataclass(frozen=True, eq=False)
class DiffusionMemory(MemoryModel[DiffusionJob[Any], Shape]):
    profile: Profile
    architecture: Architecture
    config: DeploymentConfig
    plan_request: Callable[[Mapping[str, Any], str], Any]

    param = "size"

    def shape_of(self, job: DiffusionJob[Any]) -> Shape:
        return Shape.of(job.request, [len(ids) for ids in job.prompt_ids])

    def planned_shape(self, flags: ShapeFlags) -> Shape:
        if flags.has_sound or flags.actions or flags.controls:
            raise ConfigError("--sound, --actions and --controls: this model has none of them")
        return self.planned_video(flags)[1]

    def planned_video(self, flags: ShapeFlags) -> tuple[Any, Shape]:
        """Return the request that the flags about pictures describe, and its shape."""
        fields = {"size": flags.size, "num_frames": flags.frames}
        try:
            request = self.plan_request(fields, "image" if flags.frames == 1 else "video")
        except Refused as refusal:
            raise ConfigError(f"--{refusal.message.removeprefix('num_')}") from None
        shape = Shape.of(request, [flags.tokens or PLANNED_PROMPT_TOKENS] * (1 + request.is_guided))
        encoded = min(flags.input_frames or shape.encoded_frames or int(flags.has_image), shape.frames)
        return request, dataclasses.replace(shape, encoded_frames=encoded)

    def series(self, like: Shape) -> Sequence[Sequence[Shape]]:
        most, multiple = min(self.config.limits.max_frames, LONGEST_SERIES), self.architecture.size_multiple
        lengths = range(frames_in(2), most + 1, FRAMES_PER_LATENT) if like.frames > 1 else ()
        larger = (like.scaled(side, multiple) for side in range(multiple, LONGEST_SIDE + 1, multiple))
        return [list(filter(self.is_within_limits, each)) for each in (larger, map(like.lengthened, lengths))]

    def is_within_limits(self, shape: Shape) -> bool:
        limits = self.config.limits
        fits = shape.pixels <= limits.max_pixels and shape.frames <= limits.max_frames
        return fits and shape.pixels * shape.frames <= limits.max_video_pixels

    def nodes_of(self, shape: Shape) -> list[str]:
        nodes = ["dit", *self._prompt_nodes(), *["vae_decoder"] * shape.is_decoded]
        return nodes + ["vae_encoder"] * bool(shape.encoded_frames)

    def usage(self, shape: Shape, places: Places, room: int | None) -> Usage:
        estimate, lasting, pieces, exclusive = self.profile.estimate, {}, {}, {}
        phases: dict[str, Bytes] = {}
        if place := places.get("dit"):
            check_heads("dit", place.tp_size, place.sp_size, len(self.architecture.heads.queries))
            factors = denoising_factors(shape, place, self.architecture)
            lasting["kv"] = estimate("conditioning", factors)
            held = estimate("denoising held", factors)
            batch = factors["passes"] if factors["tokens"] <= BATCHED_TOKENS else 1
            peak = held + round(batch * (estimate("denoising", factors) - held))
            phases["activations"] = Bytes(max(estimate("preparing", factors), peak), held)
        for node in filter(places.__contains__, self._prompt_nodes()):
            phases[node] = Bytes(estimate(f"{node} prompts", {"prompt": max(shape.prompts)}), 0)
        if shape.encoded_frames and is_first(places, "vae_encoder"):
            phases["encoding"] = self._encoding(shape)
        if shape.is_decoded and (place := places.get("vae_decoder")) and place.is_in_first_sp_group:
            frames = self.frames_bytes(shape) * (place.position == 0)
            left = None if room is None else room - sum(lasting.values()) - frames
            pieces["vae_decoder"], (peak, held) = self._fit_decoding(shape, place.sp_size, left)
            if shape.frames > 1:
                exclusive["decoding"], held = held, 0
            phases["decoding"] = Bytes(peak + frames, held + frames)
        phases |= self.other_phases(shape, places)
        between_steps = max((each.between_steps for each in phases.values()), default=0)
        return Usage(
            lasting, {name: each.peak for name, each in phases.items()}, between_steps, pieces, exclusive
        )

    def other_phases(self, shape: Shape, places: Places) -> dict[str, Bytes]:
        """Return the phases of a family's own, such as one that decodes a further stream."""
        return {}

    def frames_bytes(self, shape: Shape) -> int:
        """The decoded frames count only on a CPU, since an accelerator's are on its host."""
        return 3 * shape.pixels * shape.frames if shape.is_decoded and self.config.device == "cpu" else 0

    def _prompt_nodes(self) -> list[str]:
        """List the nodes that `Flow.encode_prompts` was seen to call."""
        return [name.removesuffix(" prompts") for name in self.profile if name.endswith(" prompts")]

    def _encoding(self, shape: Shape) -> Bytes:
        factors = {"pixels": shape.encoded_pixels or shape.pixels}
        quantity = "encoding a clip" if shape.encoded_frames > 1 else "encoding a picture"
        itemsize = 4 if self.config.dtype_on("cpu") == "float32" else 2
        frames = 3 * itemsize * factors["pixels"] * shape.encoded_frames * (self.config.device == "cpu")
        return Bytes(
            *(self.profile.estimate(name, factors) + frames for name in (quantity, f"{quantity} held"))
        )

    def _fit_decoding(self, shape: Shape, ranks: int, room: int | None) -> tuple[int, Bytes]:
        """Find the fewest strips whose peak is within `room`, or else those with the least peak."""
        vae, tried = self.architecture.vae, {}
        latents, quantity = (
            shape.latents(vae),
            "decoding a video" if shape.frames > 1 else "decoding an image",
        )
        for strips in range(1, min(MOST_STRIPS, latents[1]) + 1):
            factors = decoding_factors(vae, latents, strips, ranks)
            whole = self.profile.estimate("latents", factors)
            tried[strips] = Bytes(
                *(whole + self.profile.estimate(q, factors) for q in (quantity, f"{quantity} held"))
            )
            if room is None or tried[strips].peak <= room:
                break
        return min(tried.items(), key=lambda item: item[1].peak)


def is_first(places: Places, node: str) -> bool:
    return node in places and places[node].position == 0


class DiffusionWorkload(Workload):
    def __init__(self, profile: Profile, architecture: Architecture, nodes: Sequence[str]) -> None:
        """`nodes` are all that a suggested deployment places."""
        super().__init__(["dit"])
        self._profile, self._architecture = profile, architecture
        self._others = [node for node in nodes if node not in ("dit", "vae_decoder")]

    def meshes(self, ranks: int, shape: Hashable) -> list[Mesh]:
        return [
            Mesh(cfg, ranks // (cfg * tp), tp)
            for cfg in range(1, len(cast(Shape, shape).prompts) + 1)
            for tp in range(1, ranks + 1)
            if ranks % (cfg * tp) == 0
        ]

    def node_groups(self, mesh: Mesh, replicas: int) -> list[dict[str, Any]]:
        """Every rank decodes, so the decode takes the same time on each mesh, and `step` leaves it out."""
        return [
            mesh.entry(["dit"], replicas),
            Mesh(1, mesh.size, 1).entry(["vae_decoder"], replicas),
            {"node_names": self._others, "ranks": list(range(0, replicas * mesh.size, mesh.size))},
        ]

    def request_defaults(self, flags: ShapeFlags) -> dict[str, Any]:
        is_image = flags.frames == 1
        fields = {"size": flags.size, "num_frames": None if is_image else flags.frames}
        given = {name: value for name, value in fields.items() if value}
        return {"image" if is_image else "video": given} if given else {}

    def step(self, shape: Shape, place: Place) -> StepWork:
        factors, estimate = denoising_factors(shape, place, self._architecture), self._profile.estimate
        return StepWork(
            estimate("flops", factors), {axis: estimate(f"{axis} bytes", factors) for axis in AXES}
        )
