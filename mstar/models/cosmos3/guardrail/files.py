"""The files of NVIDIA's checker: from the hub's cache where they are whole there, or else from the hub."""

import contextlib
import logging
import pkgutil
from pathlib import Path
from typing import NamedTuple

from mstar.config import ConfigError
from mstar.models.diffusion.options import OPT_OUT, check_installed, not_loaded

log = logging.getLogger("mstar.guardrail")

NVIDIA_CHECKER = "cosmos_guardrail:CosmosSafetyChecker"
NVIDIA_CHECKER_IN_FULL = "cosmos_guardrail.cosmos_guardrail:CosmosSafetyChecker"
HUB_TIMEOUT_S = 10
WORD_LISTS = ("custom", "exact_match", "whitelist")
DETECTOR = "face_blur_filter/Resnet50_Final.pth"


class Repo(NamedTuple):
    name: str
    probe: str  # a file that shows whether we have access
    wanted: tuple[str, ...]
    needed: tuple[str, ...]  # globs that each find something in a whole copy


GATED = Repo(
    "nvidia/Cosmos-1.0-Guardrail",
    DETECTOR,
    ("blocklist/*", DETECTOR),
    (*(f"blocklist/{name}/*" for name in (*WORD_LISTS, "nltk_data")), DETECTOR),
)
TEXT_MODEL = Repo(
    "Qwen/Qwen3Guard-Gen-0.6B",
    "config.json",
    ("*.json", "*.jinja", "*.txt", "*.safetensors"),
    ("config.json", "tokenizer_config.json", "*.safetensors"),
)


def check_package(checker: str) -> None:
    check_installed(checker, "'mstar[guardrail]'" if checker == NVIDIA_CHECKER else None)


def prepare_checker(checker: str | None) -> None:
    """Find what would keep it from loading, before any weights are downloaded. This imports torch."""
    if checker:
        check_package(checker)
    if checker != NVIDIA_CHECKER:
        return
    fetch(GATED)
    try:
        pkgutil.resolve_name(checker)
    except Exception as error:
        error.add_note(
            "- it needs a torchvision from the same index as torch, and OpenCV's libgl1 and libglib2.0-0"
        )
        raise not_loaded(checker, error) from error
    fetch(TEXT_MODEL)  # last, since it is large


def fetch(*repos: Repo) -> None:
    """Raises `ConfigError` with the cause and the cure. The hub is not asked about what is cached."""
    for repo in repos:
        if not _is_cached(repo):
            try:
                _download(repo)
            except Exception as error:
                raise ConfigError(
                    f"model_kwargs.enable_guardrail: the guardrail needs the files of {repo.name}, "
                    f"{_explain(error)}, or {OPT_OUT}."
                ) from None


def _is_cached(repo: Repo) -> bool:
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError):  # also for a download that was cut short
        folder = Path(snapshot_download(repo.name, allow_patterns=list(repo.wanted), local_files_only=True))
        return all(any(file.exists() for file in folder.glob(pattern)) for pattern in repo.needed)
    return False


def _download(repo: Repo) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # A download retries for long, and may pass a refusal off as a lost connection.
    get_hf_file_metadata(hf_hub_url(repo.name, repo.probe), timeout=HUB_TIMEOUT_S)
    log.info("downloading %s for the guardrail", repo.name)
    with disable_progress_bars():
        snapshot_download(repo.name, allow_patterns=list(repo.wanted))


def _explain(error: Exception) -> str:
    from huggingface_hub import constants, get_token

    status = getattr(getattr(error, "response", None), "status_code", None)
    accept = "accept its licence on its Hugging Face page"
    if status in (401, 403) and not get_token():
        return f"which are gated, and this host has no token. Either {accept} and set HF_TOKEN"
    if status == 401:
        return "and the hub does not accept this host's token. Either set HF_TOKEN to a valid one"
    if status == 403:
        return (
            f"which are gated, and this host's token has no access. Either {accept} with that token's "
            "account and let the token read gated repositories"
        )
    cause = " ".join(str(error).split())
    return (
        f"which are not in {constants.HF_HUB_CACHE}, and the download failed ({type(error).__name__}: "
        f"{cause}). Either mend that, or copy them there from a host that has them"
    )
