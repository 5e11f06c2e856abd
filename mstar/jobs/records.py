"""What the job store holds, as plain values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from mstar.models import Request

JOB_ID = r"video_[0-9a-f]{32}"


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


class NewJob(NamedTuple):
    model: str
    optional_nodes: frozenset[str]
    details: dict[str, Any]
    deadline: (
        float  # by `time.monotonic`. After it, its client is told to try again, so it must not be stored
    )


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
    id: str
    attempt: int
    optional_nodes: frozenset[str]  # that it needs
    details: dict[str, Any]  # for its client
    report: Report
    fruitless_attempts: int
    created_at: float
    finished_at: float | None
    result_bytes: int
    failure: Failure | None

    @property
    def claim(self) -> Claim:
        return Claim(self.id, self.attempt)

    @property
    def status(self) -> str:
        if self.finished_at is None:
            return "in_progress" if self.report.has_started else "queued"
        return "failed" if self.failure else "completed"


class DatabaseAway(Exception):
    """The database did not do what was asked, or did not say so. Another try may work."""

    def __init__(self, message: str, *, is_full: bool = False, is_lasting: bool = False) -> None:
        super().__init__(message)
        self.is_full = is_full
        self.is_lasting = is_lasting  # such as a wrong password
