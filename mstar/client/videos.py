"""A video job, from its creation to its file."""

import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO
from urllib.parse import quote

import httpx

from mstar.client.errors import JobFailed, MStarError, TimedOut
from mstar.client.exchange import Exchange, TryAgain, read_json
from mstar.client.retries import Effect

log = logging.getLogger("mstar.client")

POLL_S = 0.25
DELETE_S = 5.0

Job = dict[str, Any]  # as GET /v1/videos/{id} gives it
OnProgress = Callable[[Job], object] | None


def create(exchange: Exchange, body: dict[str, Any], idempotency_key: str | None) -> Job:
    key = uuid.uuid4().hex if idempotency_key is None else idempotency_key
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError(f"idempotency_key must be printable ASCII with no spaces, not {key!r}")
    body = body | {"headers": body["headers"] | {"Idempotency-Key": key}}
    return exchange.request(Effect.CREATES_JOB, "POST", "/v1/videos", _read_job, **body)


def fetch(exchange: Exchange, job: Job, file: BinaryIO, on_progress: OnProgress) -> Job:
    """Wait for the job and download it. After an error it is deleted, unless it may still give a video."""
    try:
        job = wait(exchange, job["id"], on_progress, job)
    except BaseException as error:
        if isinstance(error, JobFailed):
            discard(exchange, job["id"])
        elif not isinstance(error, MStarError) and not discard(exchange, job["id"]):  # such as Ctrl-C
            log.warning("the job could not be cancelled. %s", where_it_stays(job["id"]))
        raise
    try:
        download(exchange, job["id"], file)
    except BaseException as error:
        if not isinstance(error, MStarError):  # such as a full disk, whose error has no `job_id`
            log.warning("the video was not saved. %s", where_it_stays(job["id"]))
        raise
    return job


def get(exchange: Exchange, job_id: str) -> Job:
    job: Job = _ask(exchange, job_id, "GET", "", _read_job)
    return job


def list_all(exchange: Exchange) -> Iterator[Job]:
    """It begins again if the job at a page's end is deleted meanwhile, and so may give a job twice."""
    query: dict[str, object] = {"limit": 100}
    while True:
        try:
            page = exchange.request(Effect.READS, "GET", "/v1/videos", read_json, params=query)
        except MStarError as error:
            if error.code != "video_not_found" or not query.pop("after", None):
                raise
            continue
        yield from page["data"]
        if not page["has_more"]:
            return
        query["after"] = page["last_id"]


def where_it_stays(job_id: str) -> str:
    """A result that nobody fetches keeps its room on the server, so the user must hear of it."""
    return f"The job stays on the server: GET {_route(job_id)}/content or DELETE {_route(job_id)}"


def wait(exchange: Exchange, job_id: str, on_progress: OnProgress, job: Job | None = None) -> Job:
    state, shown, changed_at = None, None, time.monotonic()
    while True:
        job = job or get(exchange, job_id)
        if job["status"] not in ("queued", "in_progress", "completed"):
            failure = job.get("error") or {}
            message = f"the job failed: {failure.get('message')}"
            raise _of_job(
                job_id, JobFailed(message, code=failure.get("code"), request_id=exchange.request_id)
            )
        if state != (state := (job["status"], job.get("progress"), job.get("restarts"))):
            changed_at = time.monotonic()
        if shown != (shown := (state, job.get("notice"))) and on_progress:  # a new notice is no progress
            on_progress(job)
        if job["status"] == "completed":
            return job
        if time.monotonic() - changed_at > (timeout_s := exchange.patience.timeout_s):
            message = f"waited {timeout_s:g} s for the job to get further than {state[0]} at {state[1]}%"
            message += f"; its notice: {job['notice']}" if job.get("notice") else ""
            raise _of_job(job_id, TimedOut(message, request_id=exchange.request_id))
        time.sleep(POLL_S)
        job = None


def download(exchange: Exchange, job_id: str, file: BinaryIO) -> None:
    def copy(reply: httpx.Response) -> None:
        file.seek(0)  # over what a try that broke off has written
        file.truncate()
        file.writelines(reply.iter_bytes())
        file.flush()  # a full disk shows while the server still has the video

    _ask(exchange, job_id, "GET", "/content", copy)


def delete(exchange: Exchange, job_id: str) -> None:
    try:
        _ask(exchange, job_id, "DELETE", "", read_json)
    except MStarError as error:
        if error.code != "video_not_found":  # an earlier try may have deleted it
            raise


def discard(exchange: Exchange, job_id: str) -> bool:
    """Whether it is gone. One try, so that Ctrl-C is prompt: a job that failed or was fetched expires."""
    try:
        with exchange.reply(Effect.READS, "DELETE", _route(job_id), DELETE_S) as reply:
            reply.read()
    except (MStarError, TryAgain) as error:
        return isinstance(error, MStarError) and error.code == "video_not_found"
    return True


def _ask(
    exchange: Exchange, job_id: str, method: str, suffix: str, read: Callable[[httpx.Response], Any]
) -> Any:
    try:
        return exchange.request(Effect.READS, method, _route(job_id) + suffix, read)
    except MStarError as error:
        error.job_id = job_id
        raise


def _route(job_id: str) -> str:
    return f"/v1/videos/{quote(job_id, safe='')}"


def _read_job(reply: httpx.Response) -> Job:
    if not {"id", "status"} <= (job := read_json(reply)).keys():
        raise ValueError("a job has an id and a status")
    return job


def _of_job(job_id: str, error: MStarError) -> MStarError:
    error.job_id = job_id
    return error
