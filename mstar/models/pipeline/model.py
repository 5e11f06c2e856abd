"""A stock pipeline in the HTTP process: its requests, and its flow."""

import itertools
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from mstar.checkpoint.locate import Checkpoint
from mstar.config import ConfigError, DeploymentConfig
from mstar.media.upload_check import check_picture
from mstar.media.uploads import LAST_IMAGE, Uploads, take_uploads
from mstar.models.checkpoint import pipeline_class, read_json
from mstar.models.diffusion.flow import metadata_of
from mstar.models.diffusion.media_request import ENVELOPE, envelope_of
from mstar.models.model import Model, Output, Request, Session, WeightSet
from mstar.models.pipeline.interface import Component, Interface
from mstar.models.pipeline.request import PipelineRequest
from mstar.refusal import Refused, refuse, refuse_unserved

NODE = "pipeline"


@dataclass(frozen=True)
class PipelineJob:
    request: PipelineRequest
    pictures: dict[str, bytes]  # by the pipeline's name for each


@dataclass
class Snapshot:
    output: int = 0  # the index of the one under way. Those before it have been emitted
    record: list[object] = field(default_factory=list)  # what the denoiser has answered for it
    share: float = 0.0  # of that output, which is done


class StockPipeline(Model[PipelineJob]):
    nodes: ClassVar = {NODE: "mstar.models.pipeline.node:Pipeline"}
    modalities = frozenset({"image", "video"})
    small_files = ("*.json", "*.jinja", "*.txt", "*.model")
    weight_options = frozenset({"adapters", "quantization"})
    ignores_adapter_files = True  # many repositories have an example LoRA beside the pipeline

    def __init__(self, config: DeploymentConfig) -> None:
        super().__init__(config)
        if not config.checkpoint:
            raise ConfigError("checkpoint: `model: diffusers` has no usual one, so name a folder or a hub id")
        for key in config.model_kwargs:
            raise ConfigError(
                f"model_kwargs.{key}: a stock pipeline runs as its checkpoint says; the arguments of its "
                "call go under request_defaults"
            )
        if any(entry.cfg_size > 1 for entry in config.node_groups):
            raise ConfigError("cfg_size: a stock pipeline runs its passes of guidance itself; use replicas")

    # Starting.

    @classmethod
    def serves(cls, folder: Path) -> bool:
        return bool(pipeline_class(folder))

    @classmethod
    def usual_fields(cls, folder: Path) -> dict[str, Any]:
        """The oldest pipelines give their UNet's output straight to numpy, which has no bfloat16."""
        index = read_json(folder / "model_index.json") if (folder / "model_index.json").exists() else {}
        return (
            {"dtype": "float32"}
            if "unet" in index and "vae" not in index and "text_encoder" not in index
            else {}
        )

    def prepare(self) -> Checkpoint | None:
        checkpoint = super().prepare()
        assert checkpoint
        # By name, since only this throwaway process may import torch.
        interface = pkgutil.resolve_name("mstar.models.pipeline.survey:survey")(Path(checkpoint.folder))
        self.findings = interface.model_dump()
        self.open(None)  # so that a bad mesh or default stops the start before any download
        return checkpoint

    def weight_sets(self, folder: Path) -> dict[str, list[WeightSet]]:
        return {NODE: [WeightSet(each.folder, each.stem) for each in self.interface.components.values()]}

    def open(self, folder: Path | None) -> None:
        self.interface = interface = Interface.model_validate(self.findings)
        self.modalities, self.takes_prompt = frozenset({interface.modality}), interface.takes_prompt
        self.request_type = PipelineRequest.of(interface)
        for entry, part in itertools.product(self.config.node_groups, interface.denoisers.values()):
            _check_mesh(part, entry.tp_size, entry.sp_size)
        try:
            self.defaults = self._read_defaults()
        except Refused as refusal:
            raise ConfigError(f"request_defaults.{refusal.message}") from None

    @property
    def job_modality(self) -> str:
        """A picture may take minutes too."""
        return max(self.modalities)

    # Requests.

    def accept(self, request: Request) -> PipelineJob:
        fields, limits, interface = (
            self.request_type.merge_extras(request.params),
            self.config.limits,
            self.interface,
        )
        uploads = take_uploads(fields, request.files)
        asked = self.request_type.parse(fields, request.modalities).replace(**envelope_of(request, uploads))
        asked.check_inputs(interface.inputs, interface.needed_inputs)
        if asked.prompt.strip() and not interface.takes_prompt:
            refuse_unserved("prompt", f"{interface.class_name} takes none, so leave it empty")
        if interface.takes_prompt and not (asked.prompt.strip() or uploads.first):
            refuse("prompt", "it is empty; describe what to generate")
        whole = asked.over(self.defaults)
        if self.defaults.notices and not asked.asked("num_inference_steps"):
            whole = whole.replace(notices=self.defaults.notices)
        whole.check_limits(limits)
        for name, text in whole.arguments.items():
            if isinstance(text, str):
                self.check_text(text, name)
        for name, data in (pictures := _pictures_of(uploads)).items():
            whole.check_limits(limits, check_picture(data, limits, name))
        return PipelineJob(whole, pictures)

    def request_fields(self, modality: str) -> Mapping[str, Any]:
        if not self.findings:  # the server is still starting
            return {}
        unfit = ("fps", "seconds") if modality == "image" else ()
        fields = self.request_type.field_schemas(self.interface.inputs)
        return {name: each for name, each in fields.items() if name not in unfit}

    def field_defaults(self, modality: str) -> Mapping[str, Any]:
        return self.defaults.fields_to_repeat() if self.findings else {}

    def fields_to_repeat(self, job: PipelineJob) -> Mapping[str, Any]:
        return job.request.fields_to_repeat()

    def settings_of(self, job: PipelineJob) -> Mapping[str, Any]:
        return job.request.model_dump(exclude=ENVELOPE)

    def restore(self, request: Request, settings: Mapping[str, Any]) -> PipelineJob:
        uploads = take_uploads(self.request_type.merge_extras(request.params), request.files)
        whole = self.request_type.model_validate({**settings, **envelope_of(request, uploads)})
        return PipelineJob(whole, _pictures_of(uploads))

    def cost(self, job: PipelineJob) -> float:
        """A count that is left to the pipeline is taken for a usual one."""
        usual = {"width": 1024, "height": 1024, "num_frames": 1, "num_inference_steps": 50}
        return job.request.n * math.prod(job.request.count(name) or each for name, each in usual.items())

    def describe(self, job: PipelineJob) -> Mapping[str, Any]:
        request = job.request
        width, height = self.interface.size or map(request.count, ("width", "height"))
        frames = request.count("num_frames")
        shown = {
            "size": f"{width}x{height}" if width and height else "auto",
            "seconds": f"{request.seconds or round((frames or 0) / request.fps, 3):g}",
            "output_format": request.output_format,
        }
        return shown | metadata_of(request, request.seed)

    async def run(self, session: Session, job: PipelineJob) -> None:
        request, at = job.request, Snapshot(**session.load_snapshot() or {})
        while at.output < request.n:
            seed = request.seed + at.output
            given = {"arguments": request.arguments, "pictures": job.pictures, "size": request.known_size}
            await session.call(NODE, "start", **given, seed=seed, record=at.record)
            while call := await session.call(NODE, "advance"):
                index, answer, share = call
                at.share = max(share, at.share + (1 - at.share) / 10**6)  # it must rise
                if answer is None:  # the pipeline cannot be resumed
                    session.report_progress((at.output + at.share) / request.n)
                else:
                    at.record[index:] = [answer]
                    await session.save_snapshot(at, (at.output + at.share) / request.n)
            options = {"output_format": request.output_format, "quality": request.output_compression}
            file, made = await session.call(NODE, "write", fps=request.fps, **options)
            metadata = metadata_of(request.with_notice_of(made), seed) | made
            metadata["output_format"] = request.output_format
            session.emit(Output(self.interface.modality, await session.fetch(file), metadata))
            at = Snapshot(at.output + 1)
            await session.save_snapshot(at, at.output / request.n)

    def _read_defaults(self) -> PipelineRequest:
        """Lay the operator's defaults over the pipeline's own, whose steps are held to the limit."""
        modality, most = self.interface.modality, self.config.limits.max_steps
        top = dict(self.config.request_defaults)
        if not isinstance(section := top.pop(modality, None) or {}, dict):
            refuse(modality, "it holds defaults, as a mapping")
        defaults = self.request_type()
        for fields in top, section:
            defaults = self.request_type.parse_defaults(fields, modality).over(defaults)
        steps = defaults.count("num_inference_steps") or 0
        if steps > most and "num_inference_steps" not in top | section:
            notice = f"it ran the {most} steps of limits.max_steps, where the pipeline's default is {steps}"
            defaults = defaults.replace(num_inference_steps=most).with_notice(notice)
        defaults.check_limits(self.config.limits)
        return defaults


def _check_mesh(denoiser: Component, tp_size: int, sp_size: int) -> None:
    name = denoiser.class_name
    for axis, size in ("sp", sp_size), ("tp", tp_size):
        if size > 1 and axis not in denoiser.axes:
            cures = " or ".join([*(f"{each}_size" for each in denoiser.axes), "replicas"])
            raise ConfigError(f"{axis}_size: diffusers has no {axis.upper()} plan for {name}; use {cures}")
    for heads in denoiser.heads:
        if heads % tp_size:
            raise ConfigError(f"tp_size: it must divide the {heads} heads of {name}, by diffusers' plan")
        if heads < tp_size * sp_size:
            raise ConfigError(
                f"sp_size: the {heads} heads of {name} are too few for {tp_size * sp_size} ranks"
            )


def _pictures_of(uploads: Uploads) -> dict[str, bytes]:
    given = {"image": uploads.first and uploads.first.data, LAST_IMAGE: uploads.last}
    return {name: data for name, data in given.items() if data}
