"""The node `pipeline`. Every rank of a mesh runs all of the pipeline, and only its denoiser is sharded."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from diffusers import DiffusionPipeline
from PIL import Image, ImageOps
from torch.nn.modules.module import register_module_parameter_registration_hook

from mstar.checkpoint.weight_files import choose_entry, names_in
from mstar.config import ConfigError
from mstar.distributed import CollectiveError
from mstar.media.colours import by_its_tags
from mstar.media.picture_decoder import open_picture
from mstar.media.writing import write_media
from mstar.models.diffusion.flow import not_finite
from mstar.models.node import Node, NodeContext, RequestState, step
from mstar.models.pipeline import parallel
from mstar.models.pipeline.interface import Interface
from mstar.models.pipeline.run import Run, pause_after_calls
from mstar.models.pipeline.survey import survey
from mstar.models.pipeline.trial import Trial, arguments_to_try
from mstar.models.pipeline.weights import add_adapters, store_in_fp8
from mstar.protocol.values import ResultFile
from mstar.refusal import Refused

log = logging.getLogger("mstar.pipeline")

UNLIMITED = 2**31 - 1  # a picture has been held to the limits of the server that accepted it
VERDICTS = ("nsfw_content_detected", "nsfw_detected", "unsafe_images")  # of the pipelines' safety checkers
# These are no fault of the pipeline's or the request's, so the rank reports them.
DEVICE_ERRORS = (CollectiveError, torch.AcceleratorError, torch.OutOfMemoryError, MemoryError)


class Pipeline(Node):
    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        assert context.checkpoint
        # torch's default, which a rank turns off for our own layers.
        torch.backends.cuda.enable_cudnn_sdp(True)
        self.interface = survey(context.checkpoint)
        with register_module_parameter_registration_hook(lambda *_: context.advance()):
            self.pipe = _load(context.checkpoint, self.interface, context.dtype)
        self.denoisers = [
            each for name in self.interface.denoisers if (each := getattr(self.pipe, name, None))
        ]
        add_adapters(self.pipe, self.interface, context.config.adapters)
        for denoiser in self.denoisers if context.tp.world_size > 1 else ():
            parallel.shard_weights(denoiser, context.tp)
        for denoiser in self.denoisers if context.config.quantization == "fp8" else ():
            store_in_fp8(denoiser)
        self.pipe.to(context.device)
        for denoiser in self.denoisers:
            pause_after_calls(denoiser)
        self.resumes = True
        self.writers = ThreadPoolExecutor(2, "write")  # so that a short file need not wait for a long one

    def warm_up(self) -> None:
        name, sp = self.interface.class_name, self.context.sp
        trial = self._first_trial()
        if fault := trial.why_it_cannot_resume():
            self.resumes = False
            if self.context.is_first:
                log.warning(
                    "after a fault, a request starts afresh: %s cannot be resumed, since %s", name, fault
                )
        if self.context.is_first and any(
            getattr(trial.result, each, None) is not None for each in ("audio", "sound")
        ):
            log.warning("%s makes sound too, which is left out of its videos", name)
        if sp.world_size > 1:
            for denoiser in self.denoisers:
                del denoiser.forward  # the pause must lie outside the hooks that split its inputs
                parallel.shard_tokens(denoiser, sp)
                pause_after_calls(denoiser)
            try:
                fault = None if trial.begins_as_before() else "it gives another result than one rank does"
            except (NotImplementedError, ValueError) as error:
                fault = str(error)
            if fault:
                raise ConfigError(f"sp_size: diffusers' plan does not hold for {name}: {fault}; use replicas")

    @step
    def start(
        self,
        state: RequestState,
        arguments: Mapping[str, Any],
        pictures: Mapping[str, bytes],
        seed: int,
        record: Sequence[Any],
        size: tuple[int, int] | None = None,
    ) -> None:
        images = {name: by_its_tags(open_picture(data, UNLIMITED)) for name, data in pictures.items()}
        if size and self.interface.follows_picture:
            images = {
                name: ImageOps.fit(each, size, Image.Resampling.LANCZOS) for name, each in images.items()
            }
        state["run"] = self._new_run({**arguments, **images}, record, seed)
        state.cleanup.callback(lambda: "run" in state and state["run"].close())

    @step
    def advance(self, state: RequestState) -> tuple[int, Any, float] | None:
        """Return the next call's number, its entry of the record and the progress, or None at the end."""
        run: Run = state["run"]
        try:
            call = run.advance()
        except ValueError as error:  # as pipelines check their arguments, on every rank alike
            raise Refused(f"{self.interface.class_name} refuses this request: {error}") from None
        except Exception as error:
            is_sharded = run.is_in_denoiser and self.context.tp.world_size * self.context.sp.world_size > 1
            if is_sharded or _is_the_devices(error):
                raise
            log.exception("the pipeline failed on a request")
            message = f"{self.interface.class_name} failed on this request: {type(error).__name__}: {error}"
            raise Refused(message, status=500, code="pipeline_failed") from None
        return call and (call.number, call.entry() if self.resumes else None, run.progress.share)

    @step
    def write(
        self, state: RequestState, output_format: str, fps: float, quality: int
    ) -> Future[tuple[ResultFile, dict[str, Any]]] | None:
        run: Run = state.pop("run")
        if any(np.any(getattr(run.result, name, None)) for name in VERDICTS):
            raise Refused("the pipeline's safety checker blocked the image", code="content_policy_violation")
        if run.has_met_nan:
            raise not_finite("the decoded frames")
        if not self.context.is_first:
            return None
        images, (path, file) = self._images_in(run.result), state.new_file()
        made: dict[str, Any] = {"size": "{}x{}".format(*images[0].size)}
        if self.interface.modality == "video":
            made |= {"num_frames": len(images), "fps": fps}

        def write() -> tuple[ResultFile, dict[str, Any]]:
            write_media(path, np.stack([np.asarray(each) for each in images]), output_format, fps, quality)
            return file, made

        return self.writers.submit(write)

    def _new_run(self, arguments: Mapping[str, Any], record: Sequence[Any], seed: int = 0) -> Run:
        # On the CPU, for one result on any device. Some pipelines check their frames only as PIL images.
        generator = (
            {"generator": torch.Generator().manual_seed(seed)} if self.interface.takes_generator else {}
        )
        arguments = {self.interface.own_names.get(name, name): value for name, value in arguments.items()}
        return Run(self.pipe, self.context, {**arguments, **generator, "output_type": "pil"}, seed, record)

    def _first_trial(self) -> Trial:
        faults = []
        for arguments in arguments_to_try(self.interface):
            try:
                trial = Trial(self._new_run, arguments, self.context.dtype)
                if self._images_in(trial.result)[1:] and self.interface.modality == "image":
                    raise TypeError("it gives several pictures for one, and takes no number of frames")
            except Exception as error:
                if _is_the_devices(error):
                    raise
                faults.append(f"{type(error).__name__}: {error}")
            else:
                return trial
        why = faults[0] + "; dtype: float32 may serve it" * (self.context.dtype != torch.float32)
        raise ConfigError(
            f"checkpoint: {self.interface.class_name} cannot be served, since a trial failed: {why}"
        )

    def _images_in(self, result: Any) -> list[Image.Image]:
        """The first field of a result is a batch of one image or one video, or else a video's frames."""
        batch = result[0]
        images = list(batch[0] if isinstance(batch[0], list) else batch)
        if not all(isinstance(each, Image.Image) for each in images):
            raise TypeError("it gives no pictures")
        return images


def _load(folder: Path, interface: Interface, dtype: torch.dtype) -> Any:
    for library in diffusers, transformers:
        library.utils.logging.disable_progress_bar()
    places = ((folder / each.folder, each.stem) for each in interface.components.values())
    variant = max(choose_entry(place, names_in(place), stem).variant for place, stem in places)
    safely = {"use_safetensors": True, "trust_remote_code": False, "local_files_only": True}
    # As Wan's makers and diffusers' examples have it.
    dtypes = {"default": dtype} | ({"vae": torch.float32} if interface.class_name.startswith("Wan") else {})
    try:
        return DiffusionPipeline.from_pretrained(str(folder), dtype=dtypes, variant=variant or None, **safely)
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise ConfigError(f"checkpoint: diffusers cannot load {interface.class_name}: {error}") from error


def _is_the_devices(error: Exception) -> bool:
    return isinstance(error, DEVICE_ERRORS) or "DefaultCPUAllocator" in str(error)
