"""What the clients ask for, and how they know a right answer."""

import json
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import httpx
import numpy as np

from test.support import cosmos3, llama, pipelines

PATIENCE_S = 120  # a request that gets no further for this long has hung


class Unanswered(Exception):
    """Its message is the outcome under which the request is counted."""


class Workload(ABC):
    sharded_node: str

    @abstractmethod
    def deployment(self, folder: Path) -> dict[str, Any]:
        """All but `node_groups`."""

    @abstractmethod
    def ask(self, http: httpx.Client, seed: int, user: str) -> Any:
        """`user` makes each request its own, so that bad luck twice over is not taken for a bad request."""

    @abstractmethod
    def is_right(self, answer: Any, expected: Any) -> bool: ...

    def node_groups(self, mesh: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"node_names": [self.sharded_node], **mesh}]


class Videos(Workload):
    sharded_node = "dit"
    other_nodes: tuple[str, ...] = ("vae_decoder",)
    # Large enough for its snapshots to travel by handle.
    fields: ClassVar[dict[str, Any]] = {"size": "192x128", "num_frames": 9, "output_format": "npy"}

    def deployment(self, folder: Path) -> dict[str, Any]:
        return {"model": "cosmos3", "checkpoint": str(cosmos3.checkpoint())}

    def node_groups(self, mesh: dict[str, Any]) -> list[dict[str, Any]]:
        first_ranks = mesh["ranks"][:: mesh["tp_size"] * mesh["sp_size"]]
        others = [{"node_names": self.other_nodes, "ranks": first_ranks}] * bool(self.other_nodes)
        return super().node_groups(mesh) + others

    def ask(self, http: httpx.Client, seed: int, user: str) -> Any:
        clip = self.fields | {"num_inference_steps": 12}
        job = _accepted(http.post("/v1/videos", json={"prompt": "a fox", "seed": seed, "user": user, **clip}))
        route, progress, moved_at = f"/v1/videos/{job.json()['id']}", 0, time.monotonic()
        while (state := http.get(route).json())["status"] != "completed":
            if state["error"]:
                raise Unanswered(f"failed: {state['error']['code']}")
            if state["progress"] < progress:
                raise Unanswered("its progress fell")
            if state["progress"] > progress:
                progress, moved_at = state["progress"], time.monotonic()
            if time.monotonic() - moved_at > PATIENCE_S:
                raise Unanswered("hung")
            time.sleep(0.1)
        frames = cosmos3.frames_of(http.get(f"{route}/content").content)
        http.delete(route)
        return frames

    def is_right(self, answer: Any, expected: Any) -> bool:
        """Within one grey level, since it may have run on other meshes."""
        return answer.shape == expected.shape and np.abs(answer.astype(int) - expected).max() <= 1


class WanVideos(Videos):
    """With two experts, so that some resume across their boundary."""

    other_nodes = ("text_encoder", "vae_decoder")

    def deployment(self, folder: Path) -> dict[str, Any]:
        return {"model": "wan", "checkpoint": str(pipelines.checkpoint("wan_experts"))}


class StockImages(Videos):
    """Flux, for which diffusers has both plans."""

    sharded_node, other_nodes = "pipeline", ()
    fields: ClassVar = {"size": "272x256", "max_sequence_length": 64}

    def deployment(self, folder: Path) -> dict[str, Any]:
        return {"model": "diffusers", "checkpoint": str(pipelines.checkpoint("flux"))}


class Streams(Workload):
    """A token is a byte here, so many characters span a resumption."""

    sharded_node = "LLM"

    def deployment(self, folder: Path) -> dict[str, Any]:
        llama.save_checkpoint(checkpoint := folder / "checkpoint", "qwen3")
        llama.save_tokenizer(checkpoint)
        return {"model": "llama", "checkpoint": str(checkpoint)}

    def ask(self, http: httpx.Client, seed: int, user: str) -> Any:
        chat = {"messages": [{"role": "user", "content": "a fox"}], "max_tokens": 200, "ignore_eos": True}
        body, text = {**chat, "seed": seed, "user": user, "stream": True}, ""
        with http.stream("POST", "/v1/chat/completions", json=body, timeout=PATIENCE_S) as reply:
            for line in filter(None, _accepted(reply).iter_lines()):
                if line == "data: [DONE]":
                    return text
                if "error" in (event := json.loads(line.removeprefix("data: "))):
                    raise Unanswered(f"failed: {event['error']['code']}")
                text += event["choices"][0]["delta"].get("content") or ""
        raise Unanswered("cut off")

    def is_right(self, answer: Any, expected: Any) -> bool:
        return bool(answer == expected)


WORKLOADS: dict[str, type[Workload]] = {
    "videos": Videos,
    "wan": WanVideos,
    "stock": StockImages,
    "streams": Streams,
}


def _accepted(reply: httpx.Response) -> httpx.Response:
    if reply.status_code == 200:
        return reply
    code = json.loads(reply.read())["error"]["code"]
    raise Unanswered("not accepted" if code == "not_ready" else f"failed: {code}")
