"""A video job, from its creation to its file."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, BinaryIO
from urllib.parse import quote

import httpx

from mstar.client.call import Call, TryAgain, read_json
from mstar.client.errors import JobFailed, MStarError, TimedOut
from mstar.client.retries import Effect

POLL_S = 0.25
DELETE_S = 5.0

Job = dict[str, Any]  # as GET /v1/videos/{id} gives it
OnProgress = Callable[[Job], object] | None


def create(call: Call, body: dict[str, Any]) -> Job:
    return call.request(Effect.CREATES_JOB, "POST", "/v1/videos", _read_job, **body)


def run(call: Call, body: dict[str, Any], file: BinaryIO, on_progress: OnProgress) -> Job:
    """The job is deleted unless it may still give a video that the caller has not got."""
    job = create(call, body)
    try:
        job = wait(call, job["id"], on_progress, job)
    except BaseException as error:
        if isinstance(error, JobFailed) or not isinstance(error, MStarError):  # such as Ctrl-C
            _discard(call, job["id"])
        raise
    download(call, job["id"], file)
    _discard(call, job["id"])
    return job


def wait(call: Call, job_id: str, on_progress: OnProgress, job: Job | None = None) -> Job:
    state, changed_at = None, time.monotonic()
    while True:
        job = job or _ask(call, job_id, "GET", "", _read_job)
        if job["status"] not in ("queued", "in_progress", "completed"):
            failure = job.get("error") or {}
            message = f"the job failed: {failure.get('message')}"
            raise _of_job(job_id, JobFailed(message, code=failure.get("code"), request_id=call.request_id))
        if state != (state := (job["status"], job.get("progress"), job.get("restarts"))):
            changed_at = time.monotonic()
            if on_progress:
                on_progress(job)
        if job["status"] == "completed":
            return job
        if time.monotonic() - changed_at > (timeout_s := call.patience.timeout_s):
            message = f"waited {timeout_s:g} s for the job to get further than {state[0]} at {state[1]}%"
            raise _of_job(job_id, TimedOut(message, request_id=call.request_id))
        time.sleep(POLL_S)
        job = None


def download(call: Call, job_id: str, file: BinaryIO) -> None:
    def copy(reply: httpx.Response) -> None:
        file.seek(0)  # over what a try that broke off has written
        file.truncate()
        file.writelines(reply.iter_bytes())
        file.flush()  # a full disk shows while the server still has the video

    _ask(call, job_id, "GET", "/content", copy)


def delete(call: Call, job_id: str) -> None:
    try:
        _ask(call, job_id, "DELETE", "", read_json)
    except MStarError as error:
        if error.code != "video_not_found":  # an earlier try may have deleted it
            raise


def _discard(call: Call, job_id: str) -> None:
    """One try, since a job that stays expires by itself."""
    with (
        contextlib.suppress(MStarError, TryAgain),
        call.reply(Effect.READS, "DELETE", _route(job_id), DELETE_S) as reply,
    ):
        reply.read()


def _ask(call: Call, job_id: str, method: str, suffix: str, read: Callable[[httpx.Response], Any]) -> Any:
    try:
        return call.request(Effect.READS, method, _route(job_id) + suffix, read)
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
