"""What Cosmos3 adds to the flow: its sound and its actions, as outputs."""

import dataclasses
import struct
from collections.abc import Mapping
from typing import Any

from mstar.models.cosmos3.actions import DROID_WIDTH, flip_gripper
from mstar.models.cosmos3.request import Cosmos3Request
from mstar.models.diffusion.flow import Flow, metadata_of, not_finite
from mstar.models.model import Output


class Cosmos3Flow(Flow[Cosmos3Request]):
    sound_node = "vae_decoder"

    async def make_outputs(self, seed: int, latents: Mapping[str, Any]) -> list[Output]:
        request, outputs, sound, described = self.request, [], None, {}
        if "sound" in latents:
            if not (
                sound := await self.session.call(self.sound_node, "decode_sound", latents=latents["sound"])
            ):
                raise not_finite("the decoded samples of sound")
            pcm, rate, channels = sound
            metadata = metadata_of(request, seed) | {"sample_rate": rate, "num_channels": channels}
            outputs.append(Output("audio", pcm, metadata))
            # The last token reaches past the end.
            sound = pcm[: 2 * channels * max(1, int(request.sound_seconds * rate))], rate, channels
        if "action" in latents:
            rows = self._rows_of(latents["action"])
            data = b"".join(struct.pack(f"<{len(row)}f", *row) for row in rows)
            outputs.append(Output("action", data, metadata_of(request, seed) | self._describe(rows)))
            used = [list(row[: request.raw_action_dim]) for row in rows]
            described = {"action": {"data": used, **self._describe(used)}}
        outputs = [each for each in outputs if each.modality in request.modalities]
        if "vision" not in latents:
            return outputs
        frames = await self.decode(seed, latents["vision"], sound)
        return [dataclasses.replace(frames, metadata={**frames.metadata, **described}), *outputs]

    def _rows_of(self, actions: bytes) -> list[tuple[float, ...]]:
        """DROID's are in the robot's terms, without the row of its state and the columns that it leaves."""
        has_state = bool(self.request.robot_state)
        width = len(actions) // 4 // (has_state + (self.request.action_chunk_size or 0))
        rows = list(struct.iter_unpack(f"<{width}f", actions))
        if not has_state:
            return rows
        as_float32 = struct.Struct(f"<{DROID_WIDTH}f")
        return [as_float32.unpack(as_float32.pack(*flip_gripper(row))) for row in rows[1:]]

    def _describe(self, rows: list[Any]) -> dict[str, Any]:
        return {
            "shape": [len(rows), len(rows[0])],
            "dtype": "float32",
            "raw_action_dim": self.request.raw_action_dim,
            "domain_id": self.request.domain,
        }
