"""Images and videos that come back in the reply."""

import time

import fastapi

from mstar.conductor.conductor import Conductor
from mstar.models import Refused
from mstar.server.parsing import TheConductor, documented_body, read_json, to_request
from mstar.server.responses import TicketResponse, json_pieces, wait_for_outputs

router = fastapi.APIRouter(tags=["generation"])

IMAGE_FIELDS = {
    "prompt": "a red fox in the snow",
    "negative_prompt": "",
    "size": "256x256",
    "n": 1,
    "seed": 0,
    "num_inference_steps": 35,
    "guidance_scale": 6.0,
}
VIDEO_FIELDS = IMAGE_FIELDS | {"num_frames": 17, "fps": 24.0, "output_format": "mp4"}


@router.post("/v1/images/generations", openapi_extra=documented_body(**IMAGE_FIELDS))
async def generate_images(http: fastapi.Request, conductor: TheConductor) -> fastapi.Response:
    """PNG images in base64. Image i uses seed + i."""
    return await _generate("image", http, conductor)


@router.post("/v1/videos/generations", openapi_extra=documented_body(**VIDEO_FIELDS))
async def generate_videos(http: fastapi.Request, conductor: TheConductor) -> fastapi.Response:
    """Videos in base64. `image`, a data URI, gives the first frame."""
    return await _generate("video", http, conductor)


@router.post("/v1/images/edits", include_in_schema=False)
@router.post("/v1/images/variations", include_in_schema=False)
@router.post("/v1/videos/edits", include_in_schema=False)
@router.post("/v1/videos/extensions", include_in_schema=False)
@router.post("/v1/videos/{video_id}/remix", include_in_schema=False)
async def refuse_editing() -> None:
    raise Refused("editing an image or a video is not served; an image can be the first frame of a new video")


async def _generate(modality: str, http: fastapi.Request, conductor: Conductor) -> fastapi.Response:
    ticket = await conductor.submit(to_request(modality, await read_json(http)))
    outputs = await wait_for_outputs(http, ticket)
    data = [{"seed": ticket.request.seed, **output.metadata, "b64_json": output} for output in outputs]
    return TicketResponse(
        ticket, json_pieces({"created": int(time.time()), "data": data}), "application/json"
    )
