"""Accepting a request: its seed, the model's checks, its cost and its fingerprint."""

import dataclasses
import hashlib
import secrets
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, ValidationError, convert, json

from mstar.media.raw_pictures import RawPictures
from mstar.models import Model, Refused, Request
from mstar.models.model import read_seed
from mstar.scheduler.ticket import Accepted

Priority = Annotated[int, Meta(gt=-(2**31), lt=2**31)]


def accept_request(model: Model[Any], request: Request) -> Accepted:
    """Raises `Refused`. It may be slow, so call it on a thread."""
    seeded = _with_priority(_with_seed(request, model.config.request_defaults.get("seed")))
    job = model.accept(seeded)
    return Accepted(model, seeded, job, model.cost(job), fingerprint_of(request))


def restore_request(
    model: Model[Any], request: Request, settings: Mapping[str, Any], fingerprint: str
) -> Accepted:
    """Make a request again that some server has accepted and stored. Call it on a thread."""
    restored = model.restore(request, settings)
    return Accepted(model, request, restored, model.cost(restored), fingerprint)


def _with_seed(request: Request, default: object) -> Request:
    """Every rank, and a second run after a fault, must use the same seed."""
    params = dict(request.params)
    try:
        seed = read_seed(params.pop("seed", default))
    except ValueError as error:
        raise Refused(str(error), "seed") from None
    return dataclasses.replace(
        request, params=params, seed=secrets.randbelow(2**31) if seed is None else seed
    )


def _with_priority(request: Request) -> Request:
    params = dict(request.params)
    try:
        priority = convert(params.pop("priority", 0), Priority, strict=False)
    except ValidationError:
        raise Refused("priority must be a whole number, and the lower goes first", "priority") from None
    return dataclasses.replace(request, params=params, priority=priority)


def fingerprint_of(request: Request) -> str:
    params = {name: value for name, value in request.params.items() if name != "priority"}
    digest = hashlib.sha256(json.encode([request.modality, request.prompt, params], order="sorted"))
    digest.update(" ".join(request.also).encode())
    for file in request.files:
        # A sample tells a robot's pictures apart, in a millisecond less.
        digest.update(file[::61] if isinstance(file, RawPictures) else file)
    return digest.hexdigest()
