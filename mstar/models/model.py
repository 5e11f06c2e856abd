"""`Model`: a family's request handling and flow. It runs in the HTTP process and must not import torch."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from mstar.checkpoint.locate import Checkpoint, locate
from mstar.config import ConfigError, DeploymentConfig
from mstar.models.memory import BlockBytes, MemoryModel
from mstar.models.workload import Workload
from mstar.protocol.values import ResultFile
from mstar.refusal import Refused

Job = TypeVar("Job")


@dataclass(frozen=True)
class Request:
    """What a client asked for, whichever route it came by."""

    modality: str  # of the output: "image", "video", "text", "audio" or "action"
    prompt: str
    params: Mapping[str, Any] = field(default_factory=dict)  # the other fields, as the client sent them
    files: tuple[bytes, ...] = ()
    seed: int = 0  # the conductor moves params["seed"] here, or picks one
    also: tuple[str, ...] = ()  # the modalities of further outputs
    priority: int = 0  # moved here like the seed. The lower goes first

    @property
    def modalities(self) -> tuple[str, ...]:
        return self.modality, *self.also


@dataclass(frozen=True)
class Output:
    """One piece of an answer: an image, a video, or some text in UTF-8."""

    modality: str
    data: bytes | Path
    metadata: Mapping[str, Any] = field(default_factory=dict)


class WeightSet(NamedTuple):
    """What one `Weights(checkpoint / folder, stem, ...)` reads."""

    folder: str
    stem: str
    cure: str = ""  # a sentence for the operator, if the model can be served without them


class Session(Protocol):
    """One run of one request on the mesh."""

    async def call(self, node: str, method: str, /, **args: object) -> Any:
        """Run a step on all ranks of the request's replica of `node`, and return its first rank's result.

        Arguments and results are msgpack values, tensors (opaque in the flow) and `ResultFile`s.
        The ranks are held for the next call for 10 ms, after which a younger request may take them.
        """

    def replica(self, node: str) -> int:
        """Which replica of `node` serves this request. The answer holds for this whole run."""

    def pieces(self, node: str) -> int:
        """Into how many pieces the `MemoryModel` cuts this request's work on `node`, to make it fit."""

    async def fetch(self, file: ResultFile) -> Path:
        """Bring a node's file to this host. It is deleted once the request has been answered."""

    def emit(self, output: Output) -> None:
        """Add to the answer. A streaming client gets it at once."""

    def report_progress(self, fraction: float) -> None: ...

    async def save_snapshot(self, value: object, progress: float) -> None:
        """Keep `value`, and all that has been emitted, for the session that follows a fault.

        `value` may hold what a step's arguments may, and must not depend on the mesh. `progress` is
        reported, and must rise with the work done. Large tensors are stored while the flow goes on: this
        waits only for the snapshot before. In a stream, await nothing between `emit` and this.
        """

    def load_snapshot(self) -> Any:
        """The value that was last saved for this request, or None."""


class Model(ABC, Generic[Job]):
    """A model family. `Job` is whatever `accept` makes of a request."""

    nodes: ClassVar[Mapping[str, str]]
    """Each node's name and its class as "package.module:Name", so that the flow need not import it."""
    optional_nodes: ClassVar[frozenset[str]] = frozenset()
    """Nodes that a deployment may leave unplaced, and that the server goes on without if their ranks fail."""
    modalities: frozenset[str] = frozenset({"text"})
    """What it gives. `open` may narrow it to what the checkpoint gives."""
    takes_prompt = True
    example_prompt = ""
    """For the page, where any usual prompt would not do."""
    introduction = ""
    """What a newcomer must know of it, which the page shows."""
    joint_modalities: ClassVar[frozenset[str]] = frozenset()
    """Those of `modalities` that one request may ask for together."""
    default_checkpoint: ClassVar[str | None] = None
    small_files: ClassVar[tuple[str, ...]] = ("*.json", "*.jinja", "*.txt")
    """What `open` reads. From a hub, these come before the groups start and the weights after."""

    weight_options: ClassVar[frozenset[str]] = frozenset()
    """Of the deployment's `adapters`, `offload` and `quantization`, those that its nodes honour."""
    ignores_adapter_files: ClassVar[bool] = False
    """Whether an adapter's file beside the weights only gets a warning, where it would stop the start."""
    findings: Mapping[str, Any] = MappingProxyType({})
    """JSON values that `prepare` has found out with torch's help, and sets here for `open` to read."""

    def __init__(self, config: DeploymentConfig) -> None:
        """Check what can be checked without the checkpoint, and raise `ConfigError`. Keep it quick."""
        self.config = config
        asked = {
            "adapters": config.adapters,
            "offload": config.offload is True,
            "quantization": config.quantization != "none",
        }
        for key in (key for key, is_asked in asked.items() if is_asked and key not in self.weight_options):
            raise ConfigError(f"{key}: the model {config.model} does not serve it; remove the key")
        try:
            read_seed(config.request_defaults.get("seed"))
        except ValueError as error:
            raise ConfigError(f"request_defaults.seed: {error}; remove it for a random one") from None

    @classmethod
    def needed_nodes(cls) -> frozenset[str]:
        """The nodes without which no request can be served."""
        return frozenset(cls.nodes) - cls.optional_nodes

    @classmethod
    def usual_nodes(cls) -> list[str]:
        """The nodes that a deployment gets where mstar writes it."""
        return sorted(cls.needed_nodes())

    @classmethod
    def serves(cls, folder: Path) -> bool:
        """For `mstar serve NAME`: whether a checkpoint is this family's, by the JSON files at its top."""
        return False

    @classmethod
    def usual_fields(cls, folder: Path) -> dict[str, Any]:
        """For `mstar serve NAME`: further keys of the deployment, by the checkpoint's `small_files`."""
        return {}

    @property
    def job_modality(self) -> str | None:
        """What a job of `/v1/videos` makes, if the model has jobs."""
        return "video" if "video" in self.modalities else None

    def notices(self) -> list[str]:
        """What the operator should know, logged once."""
        return []

    def prepare(self) -> Checkpoint | None:
        """Find the checkpoint. Runs once per host in a throwaway process, which may import torch."""
        source = self.config.checkpoint or self.default_checkpoint
        return locate(source, self.small_files) if source else None

    def weight_sets(self, folder: Path) -> Mapping[str, Sequence[WeightSet]]:
        """After `prepare`, in its process: the weights that each node will load.

        They and the `small_files` are then checked before any rank starts, and from a hub just the files
        that will be read are downloaded, in place of those nodes' `weight_files`.
        """
        return {}

    def prepare_nodes(self, folder: Path | None, nodes: Collection[str]) -> None:
        """After `prepare`, in its process: check or fetch what this host's `nodes` need from elsewhere.

        No host downloads weights before every host is past this. Raise `ConfigError` to stop the start.
        """

    def open(self, folder: Path | None) -> None:
        """Read the small files, on a thread, before any weights load. Raise `ConfigError` for a bad mesh."""

    def inherit(self, previous: Self) -> None:
        """After an edit of the config: take over what must be shared with the requests of the old model.

        Raise `ConfigError` to reject the edit.
        """

    def measure(self) -> None:
        """Find out what `weight_bytes` and `memory_model` need, where that is slow and may not be wanted.

        It is called only where memory is planned, before or after `open`, and never on the event loop.
        """

    def weight_bytes(self, node: str, tp_size: int, place: int) -> int | None:
        """The bytes of weights on one rank, for the memory plan. None where that needs a download.

        `place` is the rank's position in its instance, so its TP rank is `place % tp_size`.
        """
        return None

    def block_bytes(self, node: str, tp_size: int, place: int) -> BlockBytes:
        return BlockBytes()

    @property
    def can_offload(self) -> bool:
        return "offload" in self.weight_options

    def memory_model(self) -> MemoryModel[Job, Any] | None:
        """What requests take of a device. With it, those that cannot fit are refused and others take turns.

        It is called on a copy whose `config.device` is not auto.
        """
        return None

    def workload(self) -> Workload | None:
        """For `mstar suggest`, which also needs `weight_bytes` and `memory_model`."""
        return Workload(self.usual_nodes()) if self.memory_model() else None

    @property
    def bytes_per_weight(self) -> int:
        """For `weight_bytes`. `device: auto` counts as an accelerator."""
        return 4 if self.config.dtype_on(self.config.device) == "float32" else 2

    def check_text(self, text: str, param: str) -> None:
        """For `accept`: refuse text that is too long or is not valid Unicode."""
        if len(text) > (most := self.config.limits.max_prompt_chars):
            message = f"{param}: it has {len(text)} characters, but limits.max_prompt_chars is {most}"
            raise Refused(message, param, code="context_length_exceeded")
        try:
            text.encode()
        except UnicodeEncodeError:
            message = f"{param}: it has half of a surrogate pair, so it is not Unicode text"
            raise Refused(message, param) from None

    @abstractmethod
    def accept(self, request: Request) -> Job:
        """Check a request before it is queued, on a thread. Raise `Refused` for a bad one."""

    def request_fields(self, modality: str) -> Mapping[str, Any]:
        """Return the JSON Schema of each field that a request may have, for `/docs` and the page."""
        return {}

    def field_defaults(self, modality: str) -> Mapping[str, Any]:
        """Return the values that a request gets for the fields that it leaves out."""
        return {}

    def fields_to_repeat(self, job: Job) -> Mapping[str, Any] | None:
        """Return the fields, other than uploads and the seed, that give its result under any defaults."""
        return None

    def request_of_robot(self, observation: Mapping[str, Any]) -> Request:
        """Turn an observation in OpenPI's protocol, with its numpy arrays, into a request for actions."""
        raise Refused(f"the model {self.config.model} is no robot's policy", code="unsupported_parameter")

    def cost(self, job: Job) -> float:
        """The work in a job, in any unit. Only a much cheaper job overtakes an older one."""
        return 1.0

    def kv_cache_use(self, replica: int) -> float | None:
        """For `/metrics`: the share of that replica's KV cache that requests hold, if it has one."""
        return None

    def canary(self) -> Request | None:
        """A cheap request that always succeeds on healthy devices, to tell a bad device from a bad request.

        It is called after `open` and goes through `accept`, so it should override `request_defaults`
        and fit `limits`. Without one, the cheapest request that has succeeded is run instead.
        """
        return None

    def describe(self, job: Job) -> Mapping[str, Any]:
        """Fields for a client that polls the job, such as its size."""
        return {}

    def optional_nodes_of(self, job: Job) -> Collection[str]:
        """Return the `optional_nodes` that a job needs. A stored one is left for a server that runs them."""
        return ()

    def why_node_is_missing(self, node: str, serving: Collection[str]) -> str | None:
        """Why this server, on which the nodes `serving` run, cannot do the work of that optional node."""
        return None if node in serving else f"it needs the node {node}, which does not run on this server"

    def result_options(self) -> Mapping[str, Any]:
        """The `model_kwargs` that change results, as JSON values. A job runs only where they are the same."""
        options: dict[str, Any] = self.config.model_dump(mode="json")["model_kwargs"]
        return options

    def results_beside_file(self, job: Job) -> Collection[str]:
        """The keys of its output's metadata that are results too, so that no route may drop them."""
        return ()

    def settings_of(self, job: Job) -> Mapping[str, Any]:
        """What `accept` took from the config, as JSON values. A stored job keeps them beside its request."""
        return {"request_defaults": self.config.request_defaults, "limits": self.config.limits.model_dump()}

    def restore(self, request: Request, settings: Mapping[str, Any]) -> Job:
        """Make a stored job again, on a thread, and as it was whatever this server's config says."""
        as_it_was = copy.copy(self)
        limits = self.config.limits.model_copy(update=settings["limits"])
        as_it_was.config = self.config.model_copy(update={**settings, "limits": limits})
        return as_it_was.accept(request)

    @abstractmethod
    async def run(self, session: Session, job: Job) -> None:
        """The flow: call steps and emit outputs. After a fault it runs again, with its snapshot."""


LARGEST_SEED = 2**63 - 1


def read_seed(seed: object) -> int | None:
    """Return None where the server is to pick one, for which many clients send -1."""
    if seed in (None, -1, "-1"):
        return None
    if isinstance(seed, str) and seed.isascii() and seed.isdigit() and len(seed) < 20:  # as a form sends it
        seed = int(seed)
    if type(seed) is not int or not 0 <= seed <= LARGEST_SEED:
        raise ValueError(f"seed must be a whole number from 0 to {LARGEST_SEED}, or -1 to have one picked")
    return seed
