"""`launch`: a private server for the length of a `with` block.

Run as a program, this is `mstar`, which stops when its standard input closes. So a server ends with the
process that launched it, even one that is killed.
"""

import contextlib
import os
import pkgutil
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from mstar.client import MStarClient, MStarError, TimedOut

STOP_S = 30
POLL_S = 0.1
LOG_LINES_SHOWN = 10


@contextlib.contextmanager
def launch(
    source: str | os.PathLike[str],
    *flags: str,
    folder: str | os.PathLike[str] | None = None,
    start_timeout: float = 7200,
    timeout: float | None = 3600,
) -> Iterator[MStarClient]:
    """Start `mstar serve SOURCE FLAGS...` on loopback with its own key, and give a client once it serves.

    `folder` keeps its log and its jobs, which a later launch then finishes. By default they are temporary.
    `start_timeout` must cover any download, and `timeout` is the client's.
    """
    with contextlib.ExitStack() as stack:
        home = Path(
            folder or stack.enter_context(tempfile.TemporaryDirectory(prefix="mstar-launch-"))
        ).absolute()
        home.mkdir(0o700, parents=True, exist_ok=True)
        log, key = home / "server.log", secrets.token_urlsafe()
        with contextlib.suppress(FileNotFoundError):  # it may say why this launch was needed
            log.replace(home / "server.previous.log")
        command = [sys.executable, "-P", "-m", __name__, "serve", os.fspath(source), "--port", "0", *flags]
        environment = {"MSTAR_RESULTS_FOLDER": str(home), **os.environ, "MSTAR_API_KEY": key}
        with log.open("wb") as file:
            # In a session of its own, since Ctrl-C in a notebook is meant for a call and not for the server.
            server = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=environment,
                start_new_session=True,
            )
        stack.callback(_stop, server)

        def check_running(_: object = None) -> None:
            if server.poll() is not None:
                raise MStarError(f"the server exited with {server.returncode}. Its log ends:\n{_end_of(log)}")

        client, deadline = None, time.monotonic() + start_timeout
        while not (client and client.health()):
            check_running()
            if time.monotonic() > deadline:
                raise TimedOut(
                    f"waited {start_timeout:g} s for the server to start. Its log ends:\n{_end_of(log)}"
                )
            if not client and (
                found := re.search(r'listening at ([^\s"]+)["\n]', log.read_text(errors="replace"))
            ):
                client = stack.enter_context(MStarClient(found[1], timeout, key, on_retry=check_running))
            time.sleep(POLL_S)
        yield client


def _end_of(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:])


def _stop(server: "subprocess.Popen[bytes]") -> None:
    try:
        server.communicate(timeout=STOP_S)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait(STOP_S)


def _stop_with_launcher(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_launcher, args=(os.dup(0),), daemon=True).start()
    pkgutil.resolve_name("mstar.cli:main")()  # by name, since the CLI imports this module
