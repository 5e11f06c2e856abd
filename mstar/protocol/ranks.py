"""Orders to a rank, and reports from it. Ranks go by the config's numbers."""

from msgspec import Struct

PHASES = (
    "down",  # killed after a fault or left out of the mesh
    "launching",
    "rendezvous",
    "cpu_groups",
    "device_groups",
    "verifying",
    "downloading",
    "loading",
    "warming",
    "ready",
)
WARM_UP = "warm_up"
OUT_OF_MEMORY = "out_of_memory"  # the code of a refusal


class Message(Struct, tag=True):
    pass


class Rendezvous(Message):
    """Every rank has launched: make the groups. The store is None where the domain has no group."""

    store: tuple[str, int] | None


class Load(Message):
    offloading_ranks: tuple[int, ...] = ()  # by the memory plan, under `offload: auto`


class FindRoom(Message):
    """After the warm-up, on accelerators. `FoundRoom` answers."""


class Measure(Message):
    pass


class RunStep(Message):
    id: int
    node: str
    method: str
    calls: list[tuple[int, bytes]]  # each request's number and packed arguments
    is_canary: bool = False  # then running out of memory is the rank's fault


class Release(Message):
    request: int


class Reconfigure(Message):
    config: str  # as JSON, after an edit


class TryDevice(Message):
    """For a rank that has been idle for a while. It makes no collective."""


Order = Rendezvous | Load | FindRoom | Measure | RunStep | Release | Reconfigure | TryDevice


class Value(Message):
    packed: bytes


class Refusal(Message):
    message: str
    param: str | None
    status: int
    code: str | None


class Deferred(Message):
    """The result follows in a `BackgroundDone`, and the rank is free meanwhile."""


Outcome = Value | Refusal | Deferred


class Hello(Message):
    device: str
    store: tuple[str, int] | None  # from the domain's lowest rank, which holds it


class Progress(Message):
    phase: str
    creation_steps_done: int = 0


class GroupFacts(Struct, frozen=True):
    ranks: tuple[int, ...]
    creation_s: float
    transport: str


class GroupsReady(Message):
    groups: list[GroupFacts]


class Loaded(Message):
    batched: list[tuple[str, str]]  # node and method


class FoundRoom(Message):
    free_bytes: int


class Measurement(Struct, frozen=True):
    ranks: tuple[int, ...]
    correct: bool
    latency_s: float
    bytes_per_s: float


class Measured(Message):
    groups: list[Measurement]


class Heartbeat(Message):
    ticks: int = 0  # turns of the main thread's loop, which stand still while it works or is stuck
    advances: int = 0  # of a load or a download
    collectives: dict[tuple[int, ...], int] = {}
    download: tuple[int, int] | None = None  # bytes done and bytes known of
    peak_memory_bytes: int = 0
    requests: int = 0  # whose state is held


class TryingDevice(Message):
    """Before and after a trial, so that an error or a silence in between is known to be the device's."""

    is_trying: bool


class Done(Message):
    """Both lists have an entry for each call of the step."""

    step: int
    outcomes: list[Outcome]
    holds_state: list[bool]  # whether this rank now keeps anything for the request in this node
    had_collective: bool = False


class BackgroundDone(Message):
    step: int
    call: int  # its index in the step
    outcome: Value | Refusal


class Stored(Message):
    """The bytes behind a handle in one of this rank's results have reached the object store, or cannot."""

    name: str
    refusal: Refusal | None = None


class Failed(Message):
    """The rank raised. It stays alive, so that its peers see no broken connection."""

    kind: str
    message: str
    traceback: str
    step: int | None = None
    is_secondary: bool = False  # raised while it waited for a peer
    missing_ranks: tuple[int, ...] = ()
    is_out_of_memory: bool = False


class OutOfMemory(Message):
    """In place of `Done`, from a rank that ran out of memory before any collective of the step.

    If its peers enter none either, the groups are in step and only the calls fail. If not, it is `failed`.
    """

    done: Done
    failed: Failed
    collectives: dict[tuple[int, ...], int]


# A rank's host reports the rest on its behalf.


class Spawned(Message):
    pid: int


class Paused(Message):
    paused: bool


class Exited(Message):
    code: int  # negative for a signal
    stack: str = ""
    template_code: int | None = None  # where the template has ended, which kills its ranks


class Stack(Message):
    text: str


Report = (
    Hello
    | Progress
    | GroupsReady
    | Loaded
    | FoundRoom
    | Measured
    | Heartbeat
    | TryingDevice
    | Done
    | BackgroundDone
    | Stored
    | Failed
    | OutOfMemory
    | Spawned
    | Paused
    | Exited
    | Stack
)


class FromRank(Message):
    generation: int
    rank: int
    report: Report
