"""Video jobs, as OpenAI's clients create, poll and fetch them."""

import asyncio
import dataclasses
import hashlib
import re
from typing import Annotated, Any, Literal

import fastapi
from msgspec import DecodeError, Meta, convert, json, structs

from mstar.conductor.conductor import Conductor
from mstar.jobs.records import JOB_ID, IdempotencyKey, JobRecord, JobStatus
from mstar.jobs.service import JobService
from mstar.models import Model, Refused, Request
from mstar.scheduler.intake import fingerprint_of
from mstar.server.docs import documented_body
from mstar.server.download import Download
from mstar.server.intake import Intake, TheConductor
from mstar.server.media import A_FILE, IMAGE_FORMATS, VIDEO_FIELDS, media_type_of, read_one_video
from mstar.server.replies import CheckedJob, DeletedJob, VideoJob, VideoJobs

router = fastapi.APIRouter(prefix="/v1/videos", tags=["video jobs"])

# The limits are OpenAI's.
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


async def _jobs(http: fastapi.Request, conductor: TheConductor) -> JobService:
    if re.fullmatch(JOB_ID, job_id := http.path_params.get("video_id", "")):
        http.scope["request_log"].job_id = job_id
    jobs: JobService | None = http.app.state.jobs
    if not jobs:
        gives = " and ".join(sorted(conductor.model.modalities))
        message = f"the model {conductor.config.model} gives {gives}, not video"
        raise Refused(message, "model", status=400 if http.method == "POST" else 404)
    return jobs


TheJobs = Annotated[JobService, fastapi.Depends(_jobs)]


@router.post("", response_model=VideoJob, openapi_extra=documented_body("video", **VIDEO_FIELDS))
async def create_video(
    http: fastapi.Request,
    jobs: TheJobs,
    conductor: TheConductor,
    idempotency_key: Annotated[str | None, fastapi.Header(min_length=1, max_length=255)] = None,
) -> dict[str, Any]:
    """JSON or a form. `seconds` may stand for `num_frames`, and `input_reference` is what it starts from.

    A request that is sent again with the same `Idempotency-Key` gets the same job.
    """
    key_digest = idempotency_key and hashlib.sha256(idempotency_key.encode()).hexdigest()
    # A repeat needs no room and no ready server, and no limit that has changed since applies to it.
    job = await jobs.get_by_key(key_digest) if key_digest else None
    intake = Intake(http, (lambda: None) if job else jobs.check_room)
    request, key = await _read_job(intake, conductor.model), None
    if key_digest:
        key = IdempotencyKey(key_digest, await asyncio.to_thread(fingerprint_of, request))
    if not job:
        request, metadata = _take_metadata(request)
        job = await jobs.create(await intake.accept(request), intake.request_log, metadata, key)
    if key and key.request_digest != job.request_digest:
        message = "this Idempotency-Key has been used for another request; send a new key with each new job"
        raise Refused(message, "Idempotency-Key", status=422, code="idempotency_key_reused")
    intake.request_log.job_id = job.id
    return _describe(job, http)


@router.post("/check", response_model=CheckedJob, openapi_extra=documented_body("video", **VIDEO_FIELDS))
async def check_video(http: fastapi.Request, jobs: TheJobs, conductor: TheConductor) -> dict[str, Any]:
    """Refuses what `POST /v1/videos` would refuse, and otherwise gives its settings. It makes no job."""
    intake = Intake(http, lambda: None)
    request, _ = _take_metadata(await _read_job(intake, conductor.model))
    accepted = await intake.accept(request)
    return {"object": "video.check", "settings": accepted.settings(), **accepted.model.describe(accepted.job)}


@router.get("", response_model=VideoJobs)
async def list_videos(
    http: fastapi.Request,
    after: str | None = None,
    limit: Annotated[int, fastapi.Query(ge=0, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    status: JobStatus | None = None,
) -> dict[str, Any]:
    jobs: JobService | None = http.app.state.jobs
    found = await jobs.page(after, limit + 1, newest_first=order == "desc", status=status) if jobs else []
    page = found[:limit]
    return {
        "object": "list",
        "data": [_describe(job, http) for job in page],
        "first_id": page[0].id if page else None,
        "last_id": page[-1].id if page else None,
        "has_more": len(found) > limit,
    }


@router.get("/{video_id}", response_model=VideoJob)
async def get_video(video_id: str, http: fastapi.Request, jobs: TheJobs) -> dict[str, Any]:
    """200 for a failed job too: its `error` says why."""
    return _describe(await jobs.get(video_id), http)


@router.get("/{video_id}/content", response_class=fastapi.Response, responses=A_FILE)
async def get_video_content(video_id: str, jobs: TheJobs, variant: Literal["video"] = "video") -> Download:
    job = await jobs.get(video_id)
    if job.status != "completed":
        why = f": {job.failure.message}" if job.failure else ""
        raise Refused(f"the video is {job.status}{why}", "video_id", status=409, code="video_not_ready")
    path, stat = await jobs.result_of(job)
    suffix = job.details.get("output_format", "mp4")
    return Download(
        path,
        lambda: jobs.mark_fetched(job),
        media_type=media_type_of(suffix),
        filename=f"{job.id}.{suffix}",
        stat_result=stat,
        content_disposition_type="inline",
    )


@router.delete("/{video_id}", response_model=DeletedJob)
async def delete_video(video_id: str, jobs: TheJobs) -> dict[str, Any]:
    """Cancels the job if it has not finished."""
    await jobs.delete(video_id)
    return {"id": video_id, "object": "video.deleted", "deleted": True}


async def _read_job(intake: Intake, model: Model[Any]) -> Request:
    """A job makes an image where its `output_format` is one."""
    request = await read_one_video(intake, model.job_modality or "video")
    is_image = request.params.get("output_format") in IMAGE_FORMATS and "image" in model.modalities
    return dataclasses.replace(request, modality="image") if is_image else request


def _take_metadata(request: Request) -> tuple[Request, dict[str, str]]:
    """In a form it is JSON, or a field `metadata[NAME]` for each entry, as OpenAI's clients send it."""
    params = dict(request.params)
    given = params.pop("metadata", {})
    entries = {name[9:-1]: params.pop(name) for name in list(params) if re.fullmatch(r"metadata\[.*]", name)}
    try:
        whole = json.decode(given, type=Metadata) if isinstance(given, str) else convert(given, Metadata)
        metadata = convert(whole | entries, Metadata)
    except DecodeError as error:
        message = f"metadata: give up to 16 strings of 512 characters, under names of up to 64 ({error})"
        raise Refused(message, "metadata") from None
    return dataclasses.replace(request, params=params), metadata


def _describe(job: JobRecord, http: fastapi.Request) -> dict[str, Any]:
    conductor: Conductor = http.app.state.conductor
    jobs: JobService = http.app.state.jobs
    expires_at = job.expires_at(conductor.config.results)
    notice = "; ".join(filter(None, [jobs.why_waiting(job), job.details.get("notice")]))
    return {
        "id": job.id,
        "object": "video",
        "status": job.status,
        "progress": 100 if job.status == "completed" else job.report.progress,
        "restarts": job.report.restarts,
        "created_at": int(job.created_at),
        "completed_at": job.finished_at and int(job.finished_at),
        "expires_at": expires_at and int(expires_at),
        "error": job.failure and structs.asdict(job.failure),
        "priority": job.priority,
        "checkpoint": None,  # a job of an older format lacks these
        "settings": None,
        "metadata": {},
        **job.details,
        **({"notice": notice} if notice else {}),
        "model": http.app.state.model_names.first if job.model == conductor.config.model else job.model,
    }
