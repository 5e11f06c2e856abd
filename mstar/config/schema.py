"""The fields of a deployment file."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from mstar.config.errors import Fault, without_password
from mstar.config.rules import Entry, entry_faults, mesh_faults, read_entries
from mstar.config.spellings import (
    Anything,
    AutoSwitch,
    Bytes,
    Choice,
    Count,
    DeviceMemory,
    Names,
    Options,
    RankList,
    Seconds,
    Size,
    Switch,
    Text,
    is_empty,
    read_seconds,
)

TIMEOUT_VARIABLE = "MSTAR_DIST_TIMEOUT_S"
ASIDE = r"^(x-.*|\$schema|[_$]comment.*)$"  # keys that hold anchors, or what JSON has no syntax for

DEVICE = Choice("auto", "cpu", "cuda", "xpu", also={"rocm": "cuda"}, hint=" (--gpus picks the devices)")
DTYPE = Choice(
    "auto",
    "float32",
    "bfloat16",
    "float16",
    also={"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
    | {f"torch.{name}": name for name in ("float32", "bfloat16", "float16")},
)
QUANTIZATION = Choice("none", "fp8")
STRATEGY = Choice("auto", "two_pass", "mixed", also={"two-pass": "two_pass"})

Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(DTYPE.read), DTYPE.json_schema()
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_keys_take_their_default(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        return {key: value for key, value in data.items() if not cls._says_nothing(key, value)}

    @classmethod
    def _says_nothing(cls, key: str, value: object) -> bool:
        if field := cls.model_fields.get(key):
            return not field.is_required() and (is_empty(value) or value in ([], {}))
        return bool(re.match(ASIDE, str(key)))


class NodeGroup(Section):
    """Where some nodes of the model run."""

    node_names: Names
    """Components of the model, such as dit."""
    ranks: RankList
    """Cut into consecutive blocks, a replica each. A block is row-major [cfg][sp][tp]."""
    tp_size: Size = 1
    """Ranks that share the weights."""
    sp_size: Size = 1
    """Ranks that share the tokens."""
    graph_walks: Names | None = None
    """M*'s request phases in which this entry applies."""
    min_sp_size: Size | None = None
    """How few SP rows an instance may go on with when ranks are lost. By default, sp_size."""
    cfg_size: Size = 1
    """1 or 2: halves that run the two passes of classifier-free guidance at once."""

    @property
    def ranks_per_replica(self) -> int:
        return self.cfg_size * self.sp_size * self.tp_size

    @model_validator(mode="after")
    def _ranks_fill_whole_blocks(self) -> Self:
        _refuse(entry_faults(Entry.of(self)))
        return self


class Limits(Section):
    """What one request may ask for."""

    max_body_bytes: Bytes = 32 * 2**20
    """Of one request, or one message of a robot."""
    max_total_body_bytes: Bytes = 256 * 2**20
    """Of all requests that have not been answered yet."""
    max_prompt_chars: Size = 200_000
    """Of a prompt or a negative prompt."""
    max_pixels: Size = 4096 * 4096
    """Of one output frame."""
    max_frames: Size = 1001
    """Of one video."""
    max_video_pixels: Size = 1_000_000_000
    """Pixels x frames."""
    max_input_pixels: Size = 64_000_000
    """Of an uploaded image, or one frame of a clip."""
    max_input_frames: Size = 2000
    """Those of a clip that are decoded, from a keyframe to the last one that is needed."""
    max_decode_s: Seconds = 30
    """For decoding them."""
    max_sound_s: Seconds = 120
    """Of a video's sound."""
    max_steps: Size = 200
    """Denoising steps."""
    max_n: Size = 10
    """Outputs of one request."""


class Results(Section):
    """Where video jobs are kept, and for how long."""

    folder: Text | None = None
    """By default MSTAR_RESULTS_FOLDER, or else one for this host name and port in the user's state folder."""
    database: Text | None = Field(default=None, repr=False)
    """A postgresql:// URL. By default MSTAR_DATABASE_URL, or else SQLite in the folder."""
    max_bytes: Bytes = 10 * 2**30
    """Fetched results are deleted to stay below it. When the others reach it, new jobs get a 507."""
    max_age_s: Seconds | None = None
    """Deletes a job so long after its end, fetched or not. By default it goes a day after it is fetched."""

    @field_serializer("database", when_used="json-unless-none")
    def _hide_password(self, url: str) -> str:
        """The config goes to every rank and host as JSON, and only the leader needs it."""
        return without_password(url)


class Adapter(Section):
    """A LoRA, which is added to the weights as they are read."""

    path: Text
    """A safetensors file, a PEFT folder, or a hub id, which may go on with the name of one of its files."""
    scale: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    """Its strength."""
    target: Text | None = None
    """Of two experts, transformer or transformer_2. By default both."""


def _read_adapters(value: object) -> object:
    """A path alone will do for an adapter, and one adapter for the list."""
    return [
        {"path": each} if isinstance(each, str) else each
        for each in (value if isinstance(value, list) else [value])
    ]


class DeploymentConfig(Section):
    """One model on one mesh."""

    model: Text
    """A registered name, or package.module:Name."""
    node_groups: Annotated[list[NodeGroup], BeforeValidator(read_entries)]
    """Where the model's nodes run."""
    checkpoint: Text | None = None
    """A folder, or a hub id, which `@revision` pins to a branch, a tag or a commit."""
    device: Annotated[
        Literal["auto", "cpu", "cuda", "xpu"], BeforeValidator(DEVICE.read), DEVICE.json_schema()
    ] = "auto"
    """cuda covers ROCm."""
    dtype: Dtype = "auto"
    """auto is float32 on CPU and bfloat16 on accelerators."""
    device_memory: DeviceMemory = None
    """What one rank may use, such as 80GB. By default its device's size, and no limit on CPU."""
    offload: AutoSwitch = "auto"
    """Whether blocks stay in the host's memory and are streamed. auto does where they would not fit."""
    quantization: Annotated[
        Literal["none", "fp8"], BeforeValidator(QUANTIZATION.read), QUANTIZATION.json_schema()
    ] = "none"
    """fp8 halves the blocks' matrices. An FP8 checkpoint needs no key."""
    adapters: Annotated[
        list[Adapter],
        BeforeValidator(_read_adapters, json_schema_input_type=list[Adapter | str] | Adapter | str),
    ] = Field(default_factory=list)
    """LoRAs, which are added to the weights as they are read."""
    group_strategy: Annotated[
        Literal["auto", "two_pass", "mixed"], BeforeValidator(STRATEGY.read), STRATEGY.json_schema()
    ] = "auto"
    """auto is mixed on XPU and two_pass elsewhere."""
    shared_memory: Switch = True
    """Whether CPU ranks on one host exchange tensors through shared memory in place of gloo."""
    keep_weights: AutoSwitch = "auto"
    """Whether each host keeps its ranks' weights in memory for a recovery. auto does where there is room."""
    dist_timeout_s: Seconds = Field(default=600, validate_default=True)
    """Group creation and each collective. MSTAR_DIST_TIMEOUT_S overrides it."""
    startup_timeout_s: Seconds = 1800
    """Start-up without any progress."""
    step_timeout_s: Seconds = 300
    """One step. It is kept below dist_timeout_s."""
    heartbeat_timeout_s: Seconds = 30
    """A silent idle rank, a stopped process, a silent host, or the lease on a job."""
    drain_timeout_s: Seconds = 900
    """How long running requests may go on after SIGTERM."""
    max_restarts: Count = 3
    """Per hour. 0 exits at the first fault."""
    max_concurrent_requests: Size = 8
    """Requests that take turns on the ranks, a step at a time."""
    max_queued_requests: Count = 64
    """For requests whose clients wait, and as many again for video jobs."""
    limits: Limits = Field(default_factory=Limits)
    """What one request may ask for."""
    results: Results = Field(default_factory=Results)
    """Where jobs are kept, and for how long."""
    max_seq_len: Size = 8192
    """The most tokens in a prompt."""
    model_kwargs: Options = Field(default_factory=dict)
    """Options that the model reads."""
    request_defaults: Options = Field(default_factory=dict)
    """Size, steps and so on, for requests that leave them out."""
    kv_cache: Anything = None
    """M*'s. It has no effect here."""
    sharding_config: Anything = None
    """M*'s. It has no effect here."""
    autocast_dtype: Dtype = "auto"
    """M*'s name for dtype. It applies where dtype is auto."""

    @model_validator(mode="after")
    def _autocast_sets_dtype(self) -> Self:
        if self.dtype == "auto" != self.autocast_dtype:
            self.dtype = self.autocast_dtype
        return self

    @field_validator("node_groups")
    @classmethod
    def _entries_fit_together(cls, groups: list[NodeGroup]) -> list[NodeGroup]:
        _refuse(mesh_faults([Entry.of(group) for group in groups]))
        return groups

    @field_validator("dist_timeout_s")
    @classmethod
    def _timeout_from_environment(cls, seconds: float) -> float:
        setting = os.environ.get(TIMEOUT_VARIABLE)
        try:
            return seconds if is_empty(setting) else read_seconds(setting)
        except ValueError as error:
            raise _error("environment", f"{TIMEOUT_VARIABLE}: {error}") from None

    @field_validator("request_defaults")
    @classmethod
    def _empty_defaults_are_none(cls, defaults: dict[str, Any]) -> dict[str, Any]:
        """A seed of -1 has one picked for each request, as no seed does."""
        return {
            key: value
            for key, value in defaults.items()
            if value is not None and not (key == "seed" and value in (-1, "-1"))
        }

    @property
    def world_size(self) -> int:
        return 1 + max(max(group.ranks) for group in self.node_groups)

    @property
    def step_deadline_s(self) -> float:
        """`step_timeout_s`, kept below the timeout whose expiry crashes the ranks that wait."""
        return min(self.step_timeout_s, 0.8 * self.dist_timeout_s)

    def dtype_on(self, device_type: str) -> str:
        usual = "float32" if device_type == "cpu" else "bfloat16"
        return usual if self.dtype == "auto" else self.dtype

    def notices(self) -> list[str]:
        """What the file asks for that has no effect here."""
        notices = []
        if unused := [key for key in ("kv_cache", "sharding_config") if getattr(self, key) is not None]:
            notices.append(f"M*'s {' and '.join(unused)} {'have' if unused[1:] else 'has'} no effect here")
        if self.autocast_dtype not in ("auto", self.dtype):
            notices.append(f"dtype: {self.dtype} wins over M*'s autocast_dtype: {self.autocast_dtype}")
        if "step_timeout_s" in self.model_fields_set and self.step_deadline_s < self.step_timeout_s:
            notices.append(
                f"step_timeout_s {self.step_timeout_s:g} is cut to {self.step_deadline_s:g} to stay below "
                f"dist_timeout_s {self.dist_timeout_s:g}; raise that too for longer steps"
            )
        return notices


def _error(kind: Literal["rule", "environment"], message: str) -> PydanticCustomError:
    return PydanticCustomError(kind, "{message}", {"message": message})


def _refuse(faults: Iterable[Fault]) -> None:
    """Raise several faults as one. pydantic puts the field's own path before each of theirs."""
    errors = [
        InitErrorDetails(type=_error("rule", each.message), loc=each.path, input=None) for each in faults
    ]
    if errors:
        raise ValidationError.from_exception_data("node_groups", errors)
