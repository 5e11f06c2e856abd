"""Video jobs, as OpenAI's clients create, poll and fetch them."""

from typing import Annotated, Any, Literal

import fastapi
from msgspec import structs

from mstar.conductor.conductor import Conductor
from mstar.jobs.records import JobRecord
from mstar.jobs.service import JobService
from mstar.models import Refused
from mstar.server.download import Download
from mstar.server.intake import Intake, TheConductor
from mstar.server.media import VIDEO_FIELDS, media_type_of, read_one_video
from mstar.server.parsing import documented_body

router = fastapi.APIRouter(prefix="/v1/videos", tags=["video jobs"])


async def _jobs(http: fastapi.Request) -> JobService:
    jobs: JobService = http.app.state.jobs
    return jobs


TheJobs = Annotated[JobService, fastapi.Depends(_jobs)]


@router.post("", openapi_extra=documented_body(**VIDEO_FIELDS))
async def create_video(http: fastapi.Request, conductor: TheConductor, jobs: TheJobs) -> dict[str, Any]:
    """JSON or a form. `seconds` may stand for `num_frames`, and `input_reference` is what it starts from."""
    intake = Intake(http, jobs.check_room)
    job = await intake.accept(await read_one_video(intake))
    return _describe(await jobs.create(job), conductor)


@router.get("")
async def list_videos(
    conductor: TheConductor,
    jobs: TheJobs,
    after: str | None = None,
    limit: Annotated[int, fastapi.Query(ge=0, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> dict[str, Any]:
    found = await jobs.page(after, limit + 1, newest_first=order == "desc")
    page = found[:limit]
    return {
        "object": "list",
        "data": [_describe(job, conductor) for job in page],
        "first_id": page[0].id if page else None,
        "last_id": page[-1].id if page else None,
        "has_more": len(found) > limit,
    }


@router.get("/{video_id}")
async def get_video(video_id: str, conductor: TheConductor, jobs: TheJobs) -> dict[str, Any]:
    """200 for a failed job too: its `error` says why."""
    return _describe(await jobs.get(video_id), conductor)


@router.get("/{video_id}/content")
async def get_video_content(video_id: str, jobs: TheJobs, variant: Literal["video"] = "video") -> Download:
    job = await jobs.get(video_id)
    if job.status != "completed":
        why = f": {job.failure.message}" if job.failure else ""
        raise Refused(f"the video is {job.status}{why}", "video_id", status=409, code="video_not_ready")
    path, stat = await jobs.result_of(job)
    suffix = job.details.get("output_format", "mp4")
    return Download(
        path,
        media_type=media_type_of(suffix),
        filename=f"{job.id}.{suffix}",
        stat_result=stat,
        content_disposition_type="inline",
    )


@router.delete("/{video_id}")
async def delete_video(video_id: str, jobs: TheJobs) -> dict[str, Any]:
    """Cancels the job if it has not finished."""
    await jobs.delete(video_id)
    return {"id": video_id, "object": "video.deleted", "deleted": True}


def _describe(job: JobRecord, conductor: Conductor) -> dict[str, Any]:
    return {
        "id": job.id,
        "object": "video",
        "status": job.status,
        "progress": 100 if job.status == "completed" else job.report.progress,
        "restarts": job.report.restarts,
        "created_at": int(job.created_at),
        "completed_at": job.finished_at and int(job.finished_at),
        "expires_at": job.finished_at and int(job.finished_at + conductor.config.results.max_age_s),
        "error": job.failure and structs.asdict(job.failure),
        **job.details,
    }
