"""`MeasuredModel`: a model whose memory plan comes from its own nodes, measured once and then cached."""

import contextlib
import hashlib
import inspect
import json
import logging
import os
import subprocess
import sys
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from mstar import __version__
from mstar.checkpoint.cache import cache_folder
from mstar.checkpoint.locate import locate
from mstar.config import ConfigError, DeploymentConfig
from mstar.mesh import HeadShare, Layout
from mstar.mesh.shards import check_heads
from mstar.models.measuring.profile import Profile, weight_factors
from mstar.models.memory import BlockBytes, Place
from mstar.models.model import Job, Model

log = logging.getLogger("mstar.memory")

TIMEOUT_S = 300
MODELS_FOLDER = Path(__file__).parents[1]


class HasHeads(Protocol):
    @property
    def heads(self) -> HeadShare: ...


A = TypeVar("A", bound=HasHeads)


class MeasuredModel(Model[Job], Generic[Job, A]):
    """`A` is the checkpoint's parsed configs. Its `repr` must show all that the nodes' sizes depend on."""

    probes: ClassVar[str]
    """The function that measures it, as "package.module:name", since that imports torch."""
    transformer_node: ClassVar[str]
    """The node that is sharded by attention heads."""

    architecture: A
    profile: Profile | None = None
    is_stored_in_fp8 = False
    _folder: Path | None = None

    @abstractmethod
    def read_architecture(self, folder: Path) -> A:
        """Parse the checkpoint's configs, or raise `ConfigError` for what is not served."""

    def published_architecture(self) -> A | None:
        """Return the architecture of a well-known checkpoint, so that it can be planned with no files."""
        return None

    def shipped_profile(self) -> Profile | None:
        """Return a profile of `architecture` that comes with the package, so that nobody waits for it."""
        return None

    def measured_kwargs(self) -> dict[str, Any]:
        """Return the `model_kwargs` under which the nodes are measured."""
        return {}

    def read_configs(self, folder: Path) -> None:
        self.architecture, self._folder = self.read_architecture(folder), folder

    def open(self, folder: Path | None) -> None:
        assert folder
        self.read_configs(folder)
        for instance in Layout.of(self.config).replicas(self.transformer_node):
            self.check_mesh(instance.tp_size, instance.sp_size)

    def check_mesh(self, tp_size: int, sp_size: int) -> None:
        check_heads(self.transformer_node, tp_size, sp_size, len(self.architecture.heads.queries))

    def measure(self) -> None:
        if not self._folder:
            with contextlib.suppress(ConfigError):
                source = self.config.checkpoint or self.default_checkpoint or ""
                self.read_configs(Path(locate(source, self.small_files, offline=True).folder))
        if self._folder:
            self.profile = self.shipped_profile() or self._cached_profile()
        elif architecture := self.published_architecture():
            self.architecture = architecture
            self.profile = self.shipped_profile()

    def weight_bytes(self, node: str, tp_size: int, place: int) -> int | None:
        if not self.profile or tp_size > len(self.architecture.heads.queries):
            return None
        wide, blocks = (self._estimate(f"{node} {each}", tp_size, place) for each in ("weights", "blocks"))
        return wide - blocks + self.block_bytes(node, tp_size, place).total

    def block_bytes(self, node: str, tp_size: int, place: int) -> BlockBytes:
        """They are measured wide. Nearly all of a block is matrices, and its largest is under 0.6 of it."""
        total, largest = (self._estimate(f"{node} {each}", tp_size, place) for each in ("blocks", "block"))
        if node == self.transformer_node and (self.is_stored_in_fp8 or self.config.quantization == "fp8"):
            return BlockBytes(
                total // self.bytes_per_weight, largest // self.bytes_per_weight, largest * 6 // 10
            )
        return BlockBytes(total, largest)

    def _estimate(self, quantity: str, tp_size: int, position: int) -> int:
        assert self.profile
        # A position past the node's SP x TP ranks is in its second half.
        replicas = Layout.of(self.config).replicas(quantity.rpartition(" ")[0])
        place = Place(tp_size, max((each.sp_size for each in replicas), default=1), position)
        return self.profile.estimate(quantity, weight_factors(place, self.architecture.heads))

    def _cached_profile(self) -> Profile | None:
        fields: dict[str, Any] = {"model": self.config.model, "model_kwargs": self.measured_kwargs()}
        fields["dtype"] = "float32" if self.bytes_per_weight == 4 else "bfloat16"
        key = hashlib.sha256(repr([fields, self.architecture, self._code_version()]).encode()).hexdigest()
        with contextlib.suppress(OSError, ValueError, ConfigError):
            return Profile(json.loads(_file_of(key).read_bytes()))
        alone = [{"node_names": list(self.nodes), "ranks": [0]}]
        fields |= {"checkpoint": str(self._folder), "node_groups": alone}
        if not (text := _run_probes(DeploymentConfig.model_validate(fields))):
            return None
        with contextlib.suppress(OSError, ConfigError):  # it is then measured at each start
            _file_of(key).parent.mkdir(parents=True, exist_ok=True)
            _file_of(key).write_text(text)
        return Profile(json.loads(text))

    def _code_version(self) -> tuple[str, float]:
        """Return what changes with the nodes' code, for whoever is editing a family."""
        folders = MODELS_FOLDER, MODELS_FOLDER.with_name("layers")
        files = [file for each in folders for file in each.rglob("*.py")]
        files += Path(inspect.getfile(type(self))).parent.glob("*.py")
        return __version__, max(file.stat().st_mtime for file in files)


def _file_of(key: str) -> Path:
    return cache_folder() / "profiles" / f"{key[:16]}.json"


def _run_probes(config: DeploymentConfig) -> str | None:
    log.info("measuring the model on the meta device, which is done once for its config")
    try:
        return subprocess.run(
            [sys.executable, "-P", "-m", __package__],
            input=config.model_dump_json(),
            env=os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},  # or diffusers initialises the driver
            capture_output=True,
            text=True,
            check=True,
            timeout=TIMEOUT_S,
        ).stdout
    except subprocess.TimeoutExpired:
        cause = f"it took more than {TIMEOUT_S} s"
    except subprocess.CalledProcessError as error:
        cause = error.stderr[-2000:].strip() or f"its process exited with {error.returncode}"
    log.warning("the model could not be measured, so its memory is not planned: %s", cause)
    return None
