"""The fields of a deployment file."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

Seconds = Annotated[float, Field(gt=0, le=30 * 86400, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), use_attribute_docstrings=True)


class NodeGroup(Section):
    """Where some nodes of the model run."""

    node_names: list[str] = Field(min_length=1)
    ranks: list[NonNegativeInt] = Field(min_length=1)
    """Cut into consecutive blocks of tp_size * sp_size, a replica each. A block is row-major [sp][tp]."""
    tp_size: PositiveInt = 1
    sp_size: PositiveInt = 1
    graph_walks: list[str] | None = None
    """M*'s request phases in which this entry applies."""

    @model_validator(mode="after")
    def _ranks_fill_whole_blocks(self) -> Self:
        block = self.tp_size * self.sp_size
        if len(self.ranks) % block:
            raise ValueError(
                f"{len(self.ranks)} ranks do not divide by tp_size {self.tp_size} x sp_size {self.sp_size}"
            )
        return self


class Limits(Section):
    """What one request may ask for."""

    max_body_bytes: PositiveInt = 32 * 2**20
    max_prompt_chars: PositiveInt = 200_000
    max_pixels: PositiveInt = 4096 * 4096
    """Of one output frame."""
    max_frames: PositiveInt = 1001
    max_video_pixels: PositiveInt = 1_000_000_000
    """Pixels x frames."""
    max_input_pixels: PositiveInt = 64_000_000
    """Of an uploaded image."""
    max_steps: PositiveInt = 200
    max_n: PositiveInt = 10


class Results(Section):
    """Where finished video jobs are kept, and for how long."""

    folder: str | None = None
    max_bytes: PositiveInt = 10 * 2**30
    max_age_s: Seconds = 86400


class DeploymentConfig(Section):
    """One model on one mesh."""

    model: str = Field(min_length=1)
    """A registered name, or package.module:Name."""
    node_groups: list[NodeGroup] = Field(min_length=1)
    checkpoint: str | None = None
    """A hub id or a folder."""
    device: Literal["auto", "cpu", "cuda", "xpu"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    group_strategy: Literal["auto", "two_pass", "mixed"] = "auto"
    shared_memory: bool = True
    """Whether CPU ranks on one host exchange tensors through shared memory in place of gloo."""
    dist_timeout_s: Seconds = 600
    """Group creation and each collective. MSTAR_DIST_TIMEOUT_S overrides it."""
    startup_timeout_s: Seconds = 1800
    """Start-up without any progress."""
    step_timeout_s: Seconds = 300
    heartbeat_timeout_s: Seconds = 30
    """A silent idle rank, a stopped process or a silent host."""
    drain_timeout_s: Seconds = 900
    max_restarts: NonNegativeInt = 3
    """Per hour. 0 exits at the first fault."""
    max_concurrent_requests: PositiveInt = 8
    max_queued_requests: NonNegativeInt = 64
    limits: Limits = Field(default_factory=Limits)
    results: Results = Field(default_factory=Results)
    max_seq_len: PositiveInt = 8192
    """The most tokens in a prompt."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict)
    request_defaults: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _timeout_from_environment(cls, data: Any) -> Any:
        if isinstance(data, dict) and (seconds := os.environ.get("MSTAR_DIST_TIMEOUT_S")):
            return {**data, "dist_timeout_s": seconds}
        return data

    @property
    def world_size(self) -> int:
        return 1 + max(max(group.ranks) for group in self.node_groups)

    @property
    def step_deadline_s(self) -> float:
        """`step_timeout_s`, kept below the timeout whose expiry crashes the ranks that wait."""
        return min(self.step_timeout_s, 0.8 * self.dist_timeout_s)

    def notices(self) -> list[str]:
        """What the file asks for that has no effect here."""
        return []


def config_schema() -> dict[str, Any]:
    """The JSON Schema of a deployment file, for editors."""
    return DeploymentConfig.model_json_schema()
