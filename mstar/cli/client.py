"""How `mstar generate` uses the client. A `make_` function writes a file, and returns its metadata."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from mstar.logs import printable

if TYPE_CHECKING:
    from mstar.client import MStarClient, MStarError

Show = Callable[[str, float | None], None]  # what is happening, and the percentage done
DOING = {"queued": "queued", "in_progress": "generating", "completed": "downloading"}


class Progress:
    """Shows what the client reports."""

    def __init__(self, show: Show) -> None:
        self.show = show
        self.has_answered = False

    def on_job(self, job: dict[str, Any]) -> None:
        self.has_answered = True
        waits_for = f": {printable(job['notice'])}" if job["status"] == "queued" and job.get("notice") else ""
        self.show(DOING[job["status"]] + waits_for, job["progress"])

    def on_retry(self, error: "MStarError") -> None:
        self.has_answered |= not isinstance(error, ConnectionError)  # a lost reply may hide a job
        if not self.has_answered:  # at a terminal, that is more often a wrong address than a restart
            raise error
        self.show(f"waiting: {printable(error.message)}", None)


def make_image(
    client: "MStarClient", prompt: str, fields: dict[str, Any], file: Path, progress: Progress
) -> dict[str, Any]:
    progress.show("generating", None)
    picture, *_ = client.generate_images(prompt, **fields)
    picture.save(file)
    return picture.metadata


def make_sound(
    client: "MStarClient", prompt: str, fields: dict[str, Any], file: Path, progress: Progress
) -> dict[str, Any]:
    progress.show("generating", None)
    result = client.generate(prompt, output_modalities="audio", model_kwargs=fields)
    result.save_audio(file)
    return result.chunks[0].metadata


def make_actions(
    client: "MStarClient", prompt: str, fields: dict[str, Any], file: Path, progress: Progress
) -> dict[str, Any]:
    progress.show("generating", None)
    result = client.generate(prompt, output_modalities="action", model_kwargs=fields)
    file.write_text(json.dumps(result.actions))
    return result.chunks[0].metadata


def make_video(
    client: "MStarClient", prompt: str, fields: dict[str, Any], file: Path, progress: Progress
) -> dict[str, Any]:
    progress.show("sending", None)
    return client.save_video(prompt, file, on_progress=progress.on_job, **fields)


def explain(error: Exception, output: Path) -> tuple[str, int]:
    """The message and the exit code."""
    from mstar.client import JobFailed, MStarError, Unreachable
    from mstar.client.videos import where_it_stays

    match error:
        case Unreachable(job_id=None):
            return f"{error.message}; start one with `mstar serve`, or name it with --url", 1
        case MStarError(status=401):
            return f"{error}; give the key with --api-key or MSTAR_API_KEY", 1
        case MStarError(job_id=str(job_id)) if error.status != 404 and not isinstance(error, JobFailed):
            return f"{error}. {where_it_stays(job_id)}", 1
        case MStarError(param="output_format"):
            return f"{error}; the name after -o chooses the format", 2
        case MStarError():
            return str(error), 2 if error.status in (400, 413, 422) else 1
        case OSError() if error.filename and Path(error.filename).suffix != ".partial":
            return f"cannot use {error.filename}: {error.strerror}", 1
        case OSError():
            return f"cannot write {output}: {error.strerror}", 1
    return str(error), 2


def is_at_terminal() -> bool:
    return sys.stderr.isatty()


@contextlib.contextmanager
def showing_progress(*, by_lines: bool = True) -> Iterator[Show]:
    """Show a bar on a terminal, and otherwise with `by_lines` a line for each change."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, lines = bar.add_task("", total=None), set()

        def show(doing: str, percent: float | None) -> None:
            bar.update(task, description=doing, completed=percent, total=None if percent is None else 100)
            line = doing if percent is None else f"{doing} {percent:.0f}%"
            if by_lines and not console.is_terminal and line not in lines:
                lines.add(line)
                typer.echo(line, err=True)

        yield show
