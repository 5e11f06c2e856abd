"""`mstar batch`."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mstar.cli import client as showing
from mstar.cli import options
from mstar.config import ConfigError
from mstar.logs import printable

if TYPE_CHECKING:
    from mstar.batch.rows import Row
    from mstar.batch.run import Run
    from mstar.client import MStarClient

PRIORITY = 10
GO_ON = "What is finished is kept, and the same command goes on from there."


def batch(
    file: Annotated[Path, typer.Argument(help="CSV or JSONL: a request in each row, with an optional id.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The data set's folder.")],
    url: Annotated[str | None, typer.Option(help="The server. By default MSTAR_URL, or port 8000.")] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Start a server for this run, as `mstar serve` would."),
    ] = None,
    overrides: options.Overrides = None,
    api_key: Annotated[str | None, typer.Option(envvar="MSTAR_API_KEY", help="The server's key.")] = None,
    priority: Annotated[
        int, typer.Option(help="The lower goes first, and other requests have 0.")
    ] = PRIORITY,
    ahead: Annotated[
        int | None, typer.Option(min=1, help="Jobs to keep on the server. By default two for each replica.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Only check the rows.")] = False,
    wait: Annotated[float, typer.Option(help="Seconds to wait for a server that is starting or away.")] = 600,
) -> None:
    """Make a data set: a file for each row, and a manifest. Run it again to go on, or after editing rows."""
    from mstar.batch.data_set import DataSet
    from mstar.batch.rows import open_rows
    from mstar.batch.run import Run
    from mstar.client import MStarError

    if (config and url) or (overrides and not config):
        raise ConfigError("give --url for a running server, or --config with any --set to start one")
    try:
        with open_rows(file) as rows, DataSet.open(output, file) as data_set:
            if config and not data_set.pending(rows):  # then no server need load for minutes
                with data_set.filling(rows):
                    return typer.echo(f"all {len(rows)} rows are in {output}")
            if config and _list_faults(rows, file):
                typer.echo(
                    "the server will check the other rows; Ctrl-C if you will mend these first", err=True
                )
            with _server(config, overrides or [], data_set.own_folder, url, api_key, wait) as server:
                left = (run := Run(server, data_set, priority, ahead)).jobs_left()
                pending = data_set.pending(rows, [(each.digest, each.id) for each in left])
                _check(run, rows, pending, file, afresh=check)
                edited = sum(map(data_set.replaces, pending))
                to_do = (
                    f"{len(pending)} to make"
                    + f", of which {edited} edited, to replace their files" * bool(edited)
                )
                typer.echo(f"all {len(rows)} rows are good: {to_do}", err=not check)
                if check:
                    return None
                with data_set.filling(rows):
                    run.drop_stale(left, rows, pending, is_only_server=bool(config))
                    _make(run, pending, len(rows))
    except (MStarError, OSError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        message, code = showing.explain(error, output)
        typer.echo(f"error: {printable(message)}\n{GO_ON}", err=True)
        raise typer.Exit(code) from None
    except KeyboardInterrupt:
        typer.echo(f"Stopped. {GO_ON}", err=True)
        raise typer.Exit(130) from None
    failed = _list_faults(pending, file)
    said = f"{len(rows) - failed} of {len(rows)} rows are in {output}, {len(pending) - failed} of them new"
    typer.echo(said + f"; the same command tries the {failed} that failed again" * bool(failed))
    raise typer.Exit(int(failed > 0))


@contextlib.contextmanager
def _server(
    config: str | None, overrides: list[str], folder: Path, url: str | None, api_key: str | None, wait: float
) -> Iterator["MStarClient"]:
    from mstar.client import MStarClient
    from mstar.launching import launch

    if config:
        typer.echo(f"starting a server, whose log is {folder / 'server.log'}", err=True)
        with launch(config, *(f"--set={each}" for each in overrides), folder=folder) as client:
            yield client
        return
    progress = showing.Progress(lambda doing, _: typer.echo(doing, err=True))
    with MStarClient(url or None, max(wait, 1), api_key, on_retry=progress.on_retry) as client:
        progress.has_answered = bool(client.status())
        client.wait_until_healthy()
        yield client


def _check(run: "Run", rows: Sequence["Row"], pending: Sequence["Row"], file: Path, *, afresh: bool) -> None:
    inputs = {os.path.realpath(each) for row in rows for each in row.inputs.values()}
    with showing.showing_progress() as show:
        for done, _ in enumerate(run.check(pending, inputs, afresh=afresh), 1):
            show("checking the rows", 10 * (10 * done // len(pending)))
    if bad := _list_faults(pending, file):
        raise ConfigError(
            f"{bad} of the {len(rows)} rows {'is' if bad == 1 else 'are'} bad, so none was begun"
        )


def _make(run: "Run", pending: Sequence["Row"], total: int) -> None:
    ended, began, work_before, told = 0, time.monotonic(), None, ""
    with showing.showing_progress(by_lines=False) as show:
        for row in run.make(pending):
            ended += row is not None
            work = ended + sum(job["progress"] for _, job in run.jobs.values()) / 100
            work_before = work if work_before is None else work_before  # of an earlier run's jobs
            said = f"{total - len(pending) + ended} of {total} rows"
            if work > work_before and ended < len(pending):
                left_s = (len(pending) - work) * (time.monotonic() - began) / (work - work_before)
                said += f", {timedelta(seconds=round(left_s))} left"
            if run.waiting_for and run.waiting_for != told:
                typer.echo(f"waiting: {printable(told := run.waiting_for)}", err=True)
            show(said, 100 * (total - len(pending) + work) / total)
            if row and (row.fault or not showing.is_at_terminal()):
                typer.echo(
                    printable(f"{row.id}: {f'failed: {row.fault}' if row.fault else 'done'} ({said})"),
                    err=True,
                )


def _list_faults(rows: Sequence["Row"], file: Path) -> int:
    """Print each cause once, with the lines that have it. Returns the number of rows."""
    lines = defaultdict(list)
    for row in rows:
        if row.fault:
            lines[row.fault].append(row.line)
    for fault, numbers in lines.items():
        where = f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
        typer.echo(printable(f"{file}, {where}: {fault}"), err=True)
    return sum(map(len, lines.values()))
