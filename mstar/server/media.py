"""Images and videos that come back in the reply."""

import time
from typing import Any
from urllib.parse import quote

import fastapi

from mstar.models import Refused, Request
from mstar.server.docs import documented_body
from mstar.server.intake import Intake, TheConductor, TheIntake
from mstar.server.parsing import to_request
from mstar.server.replies import Pictures
from mstar.server.responses import TicketResponse, describe_output, json_pieces, read_pieces, wait_for_outputs

router = fastapi.APIRouter(tags=["generation"])

UPLOADS = ("input_reference", "image_reference", "video_reference", "image", "video")
IMAGE_FIELDS = {"prompt": "a red fox in the snow", "size": "256x256", "n": 1, "seed": 0}
VIDEO_FIELDS = IMAGE_FIELDS | {"num_frames": 25, "fps": 24.0, "output_format": "mp4"}
IMAGE_FORMATS = ("png", "jpeg", "webp")
MEDIA_TYPES = {"mp4": "video/mp4", "png": "image/png", "jpeg": "image/jpeg", "webp": "image/webp"}
A_FILE: dict[int | str, dict[str, Any]] = {
    200: {"content": {"video/mp4": {}, "application/octet-stream": {}}}
}


@router.post(
    "/v1/images/generations", response_model=Pictures, openapi_extra=documented_body("image", **IMAGE_FIELDS)
)
async def generate_images(http: fastapi.Request, intake: TheIntake) -> fastapi.Response:
    """PNG images in base64. Image i uses seed + i."""
    return await _generate("image", http, intake)


@router.post(
    "/v1/videos/generations", response_model=Pictures, openapi_extra=documented_body("video", **VIDEO_FIELDS)
)
async def generate_videos(http: fastapi.Request, intake: TheIntake) -> fastapi.Response:
    """Videos in base64. `image` or `video`, a data URI, is what they start from."""
    return await _generate("video", http, intake)


@router.post(
    "/v1/videos/sync",
    response_class=fastapi.Response,
    responses=A_FILE,
    openapi_extra=documented_body("video", **VIDEO_FIELDS),
)
async def generate_video_file(http: fastapi.Request, intake: TheIntake) -> fastapi.Response:
    """Takes what `POST /v1/videos` does, and answers with the file itself."""
    accepted = await intake.accept(await read_one_video(intake))
    if dropped := accepted.model.results_beside_file(accepted.job):
        raise Refused(
            f"this route gives only the file, so the {' and the '.join(dropped)} of this request would be "
            "lost; use POST /v1/videos/generations or POST /v1/videos",
            code="unsupported_parameter",
        )
    ticket = intake.enqueue(accepted)
    output, *_ = await wait_for_outputs(http, ticket)
    size = len(output.data) if isinstance(output.data, bytes) else output.data.stat().st_size
    reply = TicketResponse(
        ticket, read_pieces(output), media_type_of(output.metadata.get("output_format", "mp4"))
    )
    reply.headers.update({"Content-Length": str(size), "X-Seed": str(ticket.request.seed)})
    if notice := output.metadata.get("notice"):
        reply.headers["X-Notice"] = quote(notice, safe=" ,:;/")
    return reply


async def read_one_video(intake: Intake, modality: str = "video") -> Request:
    fields, files = await intake.read_form_or_json(*UPLOADS)
    if (count := fields.get("n", 1)) is True or count not in (1, "1"):
        raise Refused("this route makes one video, so n must be 1", "n")
    return to_request(modality, fields, files, needs_prompt=intake.takes_prompt)


def media_type_of(output_format: str) -> str:
    return MEDIA_TYPES.get(output_format, "application/octet-stream")


@router.post("/v1/images/edits", include_in_schema=False)
async def edit_image(http: fastapi.Request, intake: TheIntake, conductor: TheConductor) -> fastapi.Response:
    """As `/v1/images/generations`, from a form, for a model that makes an image from a picture."""
    if conductor.model.job_modality != "image":
        await refuse_editing()
    fields, files = await intake.read_form_or_json("image", "image[]")
    return await _answer(to_request("image", fields, files, needs_prompt=intake.takes_prompt), http, intake)


@router.post("/v1/images/variations", include_in_schema=False)
@router.post("/v1/videos/edits", include_in_schema=False)
@router.post("/v1/videos/extensions", include_in_schema=False)
@router.post("/v1/videos/{video_id}/remix", include_in_schema=False)
async def refuse_editing() -> None:
    raise Refused("editing an image or a video is not served; a new video can start from either")


async def _generate(modality: str, http: fastapi.Request, intake: Intake) -> fastapi.Response:
    fields = await intake.read_json()
    return await _answer(to_request(modality, fields, needs_prompt=intake.takes_prompt), http, intake)


async def _answer(request: Request, http: fastapi.Request, intake: Intake) -> fastapi.Response:
    ticket = await intake.submit(request)
    outputs = await wait_for_outputs(http, ticket)
    data = [describe_output(http, ticket, output) | {"b64_json": output} for output in outputs]
    return TicketResponse(
        ticket, json_pieces({"created": int(time.time()), "data": data}), "application/json"
    )
