"""What a client gets for one seed of a job."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mstar.models.cosmos3 import droid
from mstar.models.cosmos3.job import Job
from mstar.models.model import Output

NOISE_SEEDS = 2**32  # torch's CPU generator drops a seed's higher bits


def outputs_of(
    job: Job, seed: int, frames: Path | None, pcm: bytes | None, actions: bytes | None
) -> Iterator[Output]:
    settings = job.settings
    shared = {"seed": seed} | notice_of(job, seed)
    if actions and settings.robot_state:
        actions = _in_robots_terms(job, actions)
    if job.modality and frames:
        metadata = shared | {"output_format": settings.output_format, "size": settings.size}
        if job.modality == "video":
            metadata |= {"num_frames": settings.output_frames, "fps": settings.fps}
        if actions:
            rows = struct.iter_unpack(f"<{_width_of(job, actions)}f", actions)
            data = [list(row[: settings.raw_action_dim]) for row in rows]
            metadata["action"] = {"data": data, **_described(job, len(data[0]))}
        yield Output(job.modality, frames, metadata)
    if "audio" in job.modalities and job.soundtrack and pcm:
        track = job.soundtrack
        yield Output("audio", pcm, shared | {"sample_rate": track.rate, "num_channels": track.channels})
    if "action" in job.modalities and actions:
        yield Output("action", actions, shared | _described(job, _width_of(job, actions)))


def notice_of(job: Job, seed: int) -> dict[str, Any]:
    notices = list(job.settings.notices)
    if seed >= NOISE_SEEDS:
        notices.append(f"the noise takes a seed's low 32 bits, so seed {seed % NOISE_SEEDS} gives the same")
    return {"notice": "; ".join(notices)} if notices else {}


def _in_robots_terms(job: Job, actions: bytes) -> bytes:
    """Without the row of its state, and without the columns that it does not use."""
    rows = 1 + (job.settings.action_chunk_size or 0)
    _, *steps = struct.iter_unpack(f"<{len(actions) // 4 // rows}f", actions)
    return b"".join(struct.pack(f"<{droid.WIDTH}f", *droid.flip_gripper(step)) for step in steps)


def _width_of(job: Job, actions: bytes) -> int:
    return len(actions) // 4 // (job.settings.action_chunk_size or 1)


def _described(job: Job, width: int) -> dict[str, Any]:
    settings = job.settings
    return {
        "shape": [settings.action_chunk_size, width],
        "dtype": "float32",
        "raw_action_dim": settings.raw_action_dim,
        "domain_id": settings.domain,
    }
