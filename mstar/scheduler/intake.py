"""Accepting a request: its seed, the model's checks, its cost and its fingerprint."""

import dataclasses
import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

from msgspec import json

from mstar.models import Model, Refused, Request
from mstar.models.model import read_seed
from mstar.scheduler.ticket import Accepted


def accept_request(model: Model[Any], request: Request) -> Accepted:
    """Raises `Refused`. It may be slow, so call it on a thread."""
    seeded = _with_seed(request, model.config.request_defaults.get("seed"))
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


def fingerprint_of(request: Request) -> str:
    digest = hashlib.sha256(json.encode([request.modality, request.prompt, request.params], order="sorted"))
    digest.update(" ".join(request.also).encode())
    for file in request.files:
        digest.update(file)
    return digest.hexdigest()
