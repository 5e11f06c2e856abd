"""The Hugging Face hub and its cache. The hub's client sets no deadline on its API calls, so this does."""

import contextlib
import errno
import glob
import io
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mstar.checkpoint.hashing import WEIGHT_SUFFIXES, matches
from mstar.config import ConfigError
from mstar.config.errors import without_password
from mstar.threads import start_daemon_thread

log = logging.getLogger("mstar.checkpoint")

CACHED_TIMEOUT_S = 4  # for the hub's answer, where the cache can take its place
ANSWER_TIMEOUT_S = 20
SMALL_FILES_TIMEOUT_S = 600


class HubError(ConnectionError):
    """The hub could not be asked, or did not give what was asked for."""


def find_snapshot(repo: str, revision: str | None, small_files: Sequence[str], *, offline: bool) -> Path:
    """The hub's present commit with its `small_files`, or else what the cache has of `revision`."""
    cached = _cached_snapshot(repo, revision)
    if cached and not offline and _is_only_begun(cached, small_files):
        cached = None
    try:
        if offline:
            raise HubError("the hub was not asked")
        return fetch(repo, revision, small_files, CACHED_TIMEOUT_S if cached else ANSWER_TIMEOUT_S)
    except HubError as error:
        if not cached:
            from huggingface_hub import constants

            source = f"{repo}@{revision}" if revision else repo
            raise ConfigError(
                f"checkpoint: {source!r} is no folder here and is not whole in {constants.HF_HUB_CACHE}, "
                f"and {error}"
            ) from None
        if not offline:
            lacking = ", ".join(_lacking(cached, small_files))
            gap = f", which lacks {lacking}" if lacking else ""
            log.warning("%s: %s. Using commit %s from the cache%s.", repo, error, cached.name, gap)
        return cached


def fetch(repo: str, revision: str | None, small_files: Sequence[str], timeout_s: float) -> Path:
    """Download `small_files`, and with them the list of the commit's files."""
    from huggingface_hub import snapshot_download

    commit, names = _ask(repo, revision, timeout_s)
    cached = _cached_snapshot(repo, commit)
    is_whole = cached and all((cached / name).exists() for name in names if matches(name, small_files))
    snapshot = _call(
        lambda: snapshot_download(
            repo, revision=revision, allow_patterns=list(small_files), tqdm_class=_silent_bar(None)
        ),
        timeout_s if is_whole else SMALL_FILES_TIMEOUT_S,
    )
    return Path(snapshot)


def download(repo: str, snapshot: Path, files: Sequence[str], report: Callable[[int, int], None]) -> None:
    """The hub is asked only for what the cache lacks, so that no recovery waits for it."""
    from huggingface_hub import snapshot_download

    if blob_ids(snapshot) is None and not any(matches(name, files) for name in cached_files(snapshot)):
        wanted = list(files)
    elif not (wanted := list(map(glob.escape, _lacking(snapshot, files)))):
        return
    _ask(repo, snapshot.name, ANSWER_TIMEOUT_S)
    snapshot_download(repo, revision=snapshot.name, allow_patterns=wanted, tqdm_class=_silent_bar(report))


def cached_files(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if not path.is_dir()]


def known_files(snapshot: Path) -> list[str]:
    """All the files of the commit, downloaded or not, if the cache has their list."""
    return list(blob_ids(snapshot) or cached_files(snapshot))


def repo_of(cache_entry: Path) -> str:
    """From the cache's folder models--owner--name."""
    return cache_entry.name.removeprefix("models--").replace("--", "/")


def blob_ids(snapshot: Path) -> dict[str, str] | None:
    """Git's hash of each file of the commit, downloaded or not, if the cache has their list."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    entry = snapshot.parent.parent
    with contextlib.suppress(CachedRepoTreeNotFoundError):
        tree = get_cached_repo_tree(repo_of(entry), revision=snapshot.name, cache_dir=entry.parent)
        return {file.path: file.blob_id for file in tree}
    return None


def _lacking(snapshot: Path, files: Sequence[str]) -> list[str]:
    return [name for name in known_files(snapshot) if matches(name, files) and not (snapshot / name).exists()]


def _is_only_begun(snapshot: Path, small_files: Sequence[str]) -> bool:
    """Whether a snapshot lacks files, as after a refused download or one of the tokenizer alone."""
    names = cached_files(snapshot)
    has_weights = any(name.endswith(WEIGHT_SUFFIXES) for name in names)
    return not has_weights and (not names or bool(_lacking(snapshot, small_files)))


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    """However little it holds: another library fetches other files than we do."""
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        return Path(snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
    return None


def _ask(repo: str, revision: str | None, timeout_s: float) -> tuple[str | None, list[str]]:
    """The commit that `revision` stands for, and its files."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.errors import RevisionNotFoundError

    if constants.HF_HUB_OFFLINE:
        raise HubError("HF_HUB_OFFLINE is set")
    try:
        # The client's own timeout covers neither a name lookup nor a trickle. It only ends the thread.
        info = _call(lambda: HfApi().model_info(repo, revision=revision, timeout=2 * timeout_s), timeout_s)
    except HubError as error:
        if isinstance(error.__cause__, RevisionNotFoundError):
            message = f"checkpoint: {repo} has no branch, tag or commit {revision or 'main'!r}"
            raise ConfigError(message) from None
        raise
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _call(request: Callable[[], Any], timeout_s: float) -> Any:
    from huggingface_hub import constants

    hub, done = f"the hub at {without_password(constants.ENDPOINT)}", start_daemon_thread(request)
    try:
        error = done.exception(timeout_s)
    except TimeoutError:
        raise HubError(f"{hub} did not answer within {timeout_s:g} s") from None
    if error:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            raise HubError(
                f"that cache cannot be written ({cause}). Set HF_HOME to a folder that can"
            ) from error
        raise HubError(f"{hub} did not give it: {cause}") from error
    return done.result()


def _silent_bar(report: Callable[[int, int], None] | None) -> Any:
    from tqdm import tqdm

    done = 0

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            nonlocal done
            if report and self.unit == "B" and self.total:
                # The hub keeps one bar for bytes received and one for bytes written, and either may lag.
                done = max(done, int(self.n))
                report(done, max(done, int(self.total)))

    return Bar
