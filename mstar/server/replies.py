"""The JSON that the routes answer with. FastAPI makes `/openapi.json` from these."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from mstar.jobs.records import JobStatus

T = TypeVar("T")

Settings = Annotated[
    dict[str, Any] | None, Field(description="Post these with the same uploads for the same result.")
]
Checkpoint = Annotated[
    dict[str, str | None] | None, Field(description="The weights' name, digest and dtype.")
]


class Reply(BaseModel):
    model_config = ConfigDict(extra="allow")  # a model adds fields of its own, such as `size`


class Error(Reply):
    message: str
    type: str
    param: str | None = Field(description="The field at fault.")
    code: str | None


class ErrorReply(Reply):
    error: Error


class Listing(Reply, Generic[T]):
    object: Literal["list"]
    data: list[T]


class ServedModel(Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class Picture(Reply):
    seed: int
    settings: Settings
    checkpoint: Checkpoint
    b64_json: str


class Pictures(Reply):
    created: int
    data: list[Picture]


class VideoJob(Reply):
    id: str
    object: Literal["video"]
    model: str
    status: JobStatus
    progress: int = Field(description="In percent.")
    restarts: int
    created_at: int
    completed_at: int | None
    expires_at: int | None
    error: dict[str, str | None] | None
    priority: int
    settings: Settings
    checkpoint: Checkpoint
    metadata: dict[str, str]


class CheckedJob(Reply):
    object: Literal["video.check"]
    settings: Settings


class VideoJobs(Listing[VideoJob]):
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedJob(Reply):
    id: str
    object: Literal["video.deleted"]
    deleted: bool
