"""`MemoryModel`: what a family's requests take of a rank's device, computed without torch.

A request's *shape* is all that its memory depends on, such as its size and its frames.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

Job = TypeVar("Job")
Shape = TypeVar("Shape", bound=Hashable)

PLANNED_PROMPT_TOKENS = 256


class Place(NamedTuple):
    """A rank's place in the mesh of one node."""

    tp_size: int
    sp_size: int
    position: int  # in its instance
    cfg_size: int = 1

    @property
    def tp_rank(self) -> int:
        return self.position % self.tp_size

    @property
    def sp_rank(self) -> int:
        return self.position // self.tp_size % self.sp_size

    @property
    def cfg_rank(self) -> int:
        return self.position // (self.tp_size * self.sp_size)

    @property
    def is_in_first_sp_group(self) -> bool:
        return self.tp_rank == self.cfg_rank == 0


Places = Mapping[str, Place]  # by node


class BlockBytes(NamedTuple):
    """Of a node's `Blocks` on one rank."""

    total: int = 0  # which `offload` leaves on the host
    largest: int = 0
    widened: int = 0  # what an FP8 matrix takes besides, while it is used


class Bytes(NamedTuple):
    """What one phase of a request takes."""

    peak: int
    between_steps: int


@dataclass(frozen=True)
class Usage:
    """The bytes that one request takes on one rank, by what they are for."""

    lasting: Mapping[str, int] = field(default_factory=dict)  # from its first step to its end
    phases: Mapping[str, int] = field(default_factory=dict)  # each one's peak. They never overlap
    between_steps: int = 0  # the most that a phase keeps while other requests have their steps
    pieces: Mapping[str, int] = field(default_factory=dict)  # by node: into how many its work is cut to fit
    # By phase: what it keeps between steps, where the flow lets one request at a time be in that phase.
    exclusive: Mapping[str, int] = field(default_factory=dict)

    @property
    def peak(self) -> int:
        return sum(self.lasting.values()) + max(self.phases.values(), default=0)

    @property
    def held(self) -> int:
        return sum(self.lasting.values()) + self.between_steps


@dataclass(frozen=True)
class ShapeFlags:
    """The request that `mstar plan` is asked about. None leaves it to the deployment's defaults."""

    size: str | None = None
    frames: int | None = None
    tokens: int | None = None
    has_image: bool = False
    input_frames: int | None = None
    has_sound: bool = False
    actions: int | None = None
    controls: int | None = None


class MemoryModel(ABC, Generic[Job, Shape]):
    """`str` of a shape should read as a noun, such as "a 1280x720 image"."""

    param: str | None = None
    """The field of a request that a refusal names."""

    @abstractmethod
    def shape_of(self, job: Job) -> Shape: ...

    @abstractmethod
    def planned_shape(self, flags: ShapeFlags) -> Shape:
        """With no flags, the default request's. Raises `ConfigError` for a bad flag."""

    @abstractmethod
    def series(self, like: Shape) -> Sequence[Sequence[Shape]]:
        """Shapes within the limits that differ from `like` in one way each, from the smallest up."""

    @abstractmethod
    def nodes_of(self, shape: Shape) -> Collection[str]:
        """Return the nodes that the request calls. On any other it counts as taking nothing."""

    @abstractmethod
    def usage(self, shape: Shape, places: Places, room: int | None) -> Usage:
        """Where work can be cut into pieces, the fewest whose peak is within `room`, or else the least peak.

        Raises `ConfigError` for a mesh that the model cannot run on.
        """

    def is_within_limits(self, shape: Shape) -> bool:
        """Whether the server would take it if it had the memory."""
        return True

    def standing_bytes(self, places: Places) -> int:
        """What stays on the device beside `Model.weight_bytes`."""
        return 0
