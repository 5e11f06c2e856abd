"""What the job store holds, as plain values."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from mstar.config import Results
from mstar.models import Request

JOB_ID = r"video_[0-9a-f]{32}"
FETCHED_KEPT_S = 86400  # unless `results.max_age_s` is set
# Before a fetched result may go to make room. What has been sent may never have arrived.
FETCHED_SAFE_S = 600

JobStatus = Literal["queued", "in_progress", "completed", "failed"]


class Failure(Struct, frozen=True):
    code: str
    message: str


class JobInput(Struct, frozen=True):
    """All that any server with the model needs to run a job."""

    request: Request  # with its seed
    settings: dict[str, Any]  # from `Model.settings_of`
    fingerprint: str
    request_id: str = ""  # of the request that created it
    trace: dict[str, str] = {}  # that request's `traceparent` and `tracestate`


class IdempotencyKey(NamedTuple):
    digest: str
    request_digest: str  # of the request that came with it


class Kind(NamedTuple):
    """What a job needs of its server."""

    identity: frozenset[tuple[str, str]]
    optional_nodes: frozenset[str]


class Room(NamedTuple):
    jobs: int  # that wait, or that the server which asks runs
    result_bytes: int
    unservable: Collection[Kind] = ()  # such jobs wait for other servers, and take none of it


class NewJob(NamedTuple):
    model: str
    identity: Mapping[str, str]  # from `Conductor.identity`
    optional_nodes: frozenset[str]
    details: dict[str, Any]
    # By `time.monotonic`. After it, its client is told to try again, so it must not be stored.
    deadline: float
    key: IdempotencyKey | None = None
    priority: int = 0


class NoRoom(enum.Enum):
    IN_QUEUE = enum.auto()
    IN_STORE = enum.auto()


class Claim(NamedTuple):
    """A server's right to run a job. It is void once the job has a later attempt."""

    id: str
    attempt: int


class Report(NamedTuple):
    """How far an attempt has got."""

    has_started: bool
    progress: int  # percent
    restarts: int  # of all attempts


@dataclass(frozen=True)
class JobRecord:
    """A row of `mstar_jobs`, as this package's README describes it."""

    number: int
    id: str
    model: str
    identity: Mapping[str, str]  # empty for a job of format 1, which any server of its model may run
    optional_nodes: frozenset[str]  # that it needs
    details: dict[str, Any]  # for its client
    request_digest: str | None
    attempt: int
    fruitless_attempts: int
    owner: str | None
    is_abandoned: bool  # its lease had run out when it was read
    report: Report
    created_at: float
    finished_at: float | None
    fetched_at: float | None
    result_bytes: int
    failure: Failure | None
    priority: int

    @property
    def claim(self) -> Claim:
        return Claim(self.id, self.attempt)

    @property
    def kind(self) -> Kind:
        return Kind(frozenset(self.identity.items()), self.optional_nodes)

    @property
    def status(self) -> JobStatus:
        if self.finished_at is None:
            return "in_progress" if self.report.has_started else "queued"
        return "failed" if self.failure else "completed"

    @property
    def is_waiting(self) -> bool:
        """Whether it needs a server to claim it."""
        return self.finished_at is None and (not self.owner or self.is_abandoned)

    def expires_at(self, limits: Results) -> float | None:
        if limits.max_age_s is None:
            return self.fetched_at and self.fetched_at + FETCHED_KEPT_S
        return self.finished_at and self.finished_at + limits.max_age_s


class DatabaseAway(Exception):
    """The database did not do what was asked, or did not say so. Another try may work."""

    def __init__(self, message: str, *, is_full: bool = False, is_lasting: bool = False) -> None:
        super().__init__(message)
        self.is_full = is_full
        self.is_lasting = is_lasting  # such as a wrong password
