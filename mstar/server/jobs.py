"""Video jobs, as OpenAI's clients create, poll and fetch them."""

from typing import Annotated, Any, Literal

import fastapi
from fastapi.responses import FileResponse

from mstar.models import Refused
from mstar.server.job_store import Job, JobStore
from mstar.server.media import VIDEO_FIELDS
from mstar.server.parsing import TheConductor, documented_body, read_form_or_json, to_request

router = fastapi.APIRouter(prefix="/v1/videos", tags=["video jobs"])


async def _store(http: fastapi.Request) -> JobStore:
    store: JobStore = http.app.state.jobs
    return store


TheStore = Annotated[JobStore, fastapi.Depends(_store)]


@router.post("", openapi_extra=documented_body(**VIDEO_FIELDS))
async def create_video(http: fastapi.Request, conductor: TheConductor, store: TheStore) -> dict[str, Any]:
    """JSON or a form. `seconds` may stand for `num_frames`, and `input_reference` is the first frame."""
    fields, files = await read_form_or_json(http, "input_reference")
    if str(fields.get("n", 1)) != "1":
        raise Refused("a job makes one video, so n must be 1", "n")
    ticket = await conductor.submit(to_request("video", fields, files))
    details = {
        "model": conductor.config.model,
        "prompt": ticket.request.prompt[:1000],
        "seed": ticket.request.seed,
    }
    return _describe(store.add(ticket, {**details, **ticket.job.model.describe(ticket.job.model_job)}), store)


@router.get("")
async def list_videos(
    store: TheStore,
    after: str | None = None,
    limit: Annotated[int, fastapi.Query(ge=0, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> dict[str, Any]:
    jobs = list(store.jobs.values())[:: 1 if order == "asc" else -1]
    if after:
        jobs = jobs[jobs.index(store.get(after)) + 1 :]
    page = jobs[:limit]
    return {
        "object": "list",
        "data": [_describe(job, store) for job in page],
        "first_id": page[0].id if page else None,
        "last_id": page[-1].id if page else None,
        "has_more": len(jobs) > limit,
    }


@router.get("/{video_id}")
async def get_video(video_id: str, store: TheStore) -> dict[str, Any]:
    """200 for a failed job too: its `error` says why."""
    job = store.get(video_id)
    job.is_collected |= job.status == "failed"
    return _describe(job, store)


@router.get("/{video_id}/content")
async def get_video_content(
    video_id: str, store: TheStore, variant: Literal["video"] = "video"
) -> FileResponse:
    job = store.get(video_id)
    if job.status != "completed" or not job.file:
        why = f": {job.error.message}" if job.error else ""
        raise Refused(f"the video is {job.status}{why}", "video_id", status=409, code="video_not_ready")
    job.is_collected = True
    suffix = job.details.get("output_format", "mp4")
    media_type = "video/mp4" if suffix == "mp4" else "application/octet-stream"
    return FileResponse(
        job.file, media_type=media_type, filename=f"{job.id}.{suffix}", content_disposition_type="inline"
    )


@router.delete("/{video_id}")
async def delete_video(video_id: str, store: TheStore) -> dict[str, Any]:
    """Cancels the job if it has not finished."""
    store.delete(store.get(video_id))
    return {"id": video_id, "object": "video.deleted", "deleted": True}


def _describe(job: Job, store: JobStore) -> dict[str, Any]:
    return {
        "id": job.id,
        "object": "video",
        "status": job.status,
        "progress": 100 if job.status == "completed" else min(99, int(100 * (job.ticket or job).progress)),
        "restarts": job.ticket.restarts if job.ticket else job.restarts,
        "created_at": int(job.created_at),
        "completed_at": job.finished_at and int(job.finished_at),
        "expires_at": job.finished_at and int(job.finished_at + store.limits.max_age_s),
        "error": job.error
        and {"code": job.error.code or str(job.error.status), "message": job.error.message},
        **job.details,
    }
