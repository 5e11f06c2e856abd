"""Commands to a host, and events from it."""

from typing import Any, Literal

from msgspec import Struct

from mstar.mesh import Instance
from mstar.protocol.hardware import Hardware
from mstar.protocol.manifest import Manifest
from mstar.protocol.ranks import FromRank, Message, Order

Status = Literal["starting", "healthy", "degraded", "recovering", "draining", "failed"]
SERVING_STATUSES = ("healthy", "degraded")


class Health(Struct, frozen=True):
    """The body of the health routes. They are open, so it holds no prompt, path or exception text."""

    status: Status
    groups_ready: bool
    ranks_ready: int
    world_size: int
    generation: int
    reason: str


class ObjectAccess(Struct, frozen=True):
    """How another host's ranks reach host 0's object store."""

    port: int
    key: str
    address: str = ""  # each follower fills in the one by which it reaches host 0


class Launch(Message):
    """Fork this host's ranks of one failure domain."""

    generation: int
    ranks: list[int]
    spans_hosts: bool  # if not, its groups stay on loopback and need no network
    config: str  # the leader's, as JSON. It may have been edited since the hosts started
    host_ranks: list[int]  # of all domains, in the order of their devices
    instances: tuple[Instance, ...]  # none where a lone rank is only to try its device
    objects: ObjectAccess | None


class Deliver(Message):
    generation: int
    ranks: list[int]
    order: Order


class DumpStacks(Message):
    generation: int
    ranks: list[int]


class End(Message):
    """Kill and reap some of this host's ranks. `Ended` answers, with the same id."""

    id: int
    ranks: list[int]


class ReadChunk(Message):
    id: int
    rank: int
    name: str
    offset: int


class Trim(Message):
    """Free the kept weights that neither the latest load of one of `ranks` nor a living rank uses."""

    ranks: list[int]


HostCommand = Launch | Deliver | DumpStacks | End | ReadChunk | Trim


class Prepared(Message):
    """The host has found its devices and the checkpoint."""

    name: str
    device_type: str
    checkpoint: tuple[str, str | None] | None
    facts: dict[str, str]  # must be equal on all hosts
    most_ranks: int | None = None  # that its devices have room for, if there is a limit
    manifest: Manifest | None = None  # of a checkpoint in a folder
    kept_capacity: int = 0  # the most bytes of weights that it keeps beside its ranks' own copies
    time_ns: int = 0  # by its own clock. Files that are older are those that the server started with
    device_bytes: tuple[int, ...] = ()  # the size of each accelerator that it can see
    hardware: Hardware | None = None
    weight_files: dict[str, list[str]] | None = None  # what each node loads, where the model says
    checkpoint_digest: str = ""  # of one that may run jobs
    findings: dict[str, Any] | None = None  # the model's
    adapter_files: tuple[str, ...] = ()  # of the config's adapters, in their order
    available_bytes: int = 0  # of the host's own memory, before any weights


class HostFailed(Message):
    message: str
    is_bad_config: bool = False


class Ended(Message):
    id: int
    survivors: list[int]  # ranks whose process outlived SIGKILL


class Chunk(Message):
    id: int
    data: bytes  # empty at the end of the file
    error: str = ""
    errno: int | None = None


HostEvent = Prepared | HostFailed | FromRank | Ended | Chunk


# Between the leader and a follower there is also:


class Join(Message):
    host: int
    process: str  # tells a follower that comes back from a second one with the same --node-rank
    address: str
    prepared: Prepared


class Beat(Message):
    health: Health | None = None  # from the leader


class AskToDrain(Message):
    pass


class Dropped(Message):
    """The leader has given this follower up. It ends its ranks and joins again."""


class Shutdown(Message):
    exit_code: int
    message: str


ToFollower = HostCommand | Beat | Dropped | Shutdown
ToLeader = HostEvent | Join | Beat | AskToDrain
