"""`--log-format json` for what never passes Python's logging: prints, C++ warnings and a crash's last words.

Standard output and error become a pipe, which the ranks inherit. A thread passes our own records on, and
wraps each other line in one.
"""

import atexit
import contextlib
import fcntl
import json
import os
import sys
import threading
import time

from mstar.cli.background_stderr import LAST_WRITES_S, BackgroundWriter
from mstar.logs import RECORD_MARK, json_line

STDOUT, STDERR = 1, 2
PIPE_BYTES = 2**20  # C code may write while it holds the GIL, which the relay needs
LONGEST_LINE = 2**20
MARK = RECORD_MARK.encode()
END = MARK + b"end\n"  # the pipe's own end would wait for every child that has it


def relay_output_as_json() -> None:
    """Until the process exits."""
    destination = os.dup(STDERR)
    writer = BackgroundWriter(
        destination, "ascii", lambda text: json_line(time.time(), "warning", "mstar", text)
    )
    source, sink = os.pipe()
    with contextlib.suppress(AttributeError, OSError):  # only Linux can, and only up to a limit
        fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    for descriptor in (STDOUT, STDERR):
        os.dup2(sink, descriptor)

    def relay() -> None:
        with os.fdopen(source, "rb", closefd=False) as pipe:
            while not (line := pipe.readline(LONGEST_LINE)).endswith(END):
                writer.write(as_json_lines(line))
            writer.write(as_json_lines(line.removesuffix(END)))

    def finish() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os.write(sink, END)
        thread.join(LAST_WRITES_S)
        writer.finish()

    thread = threading.Thread(target=relay, name="json relay", daemon=True)
    thread.start()
    atexit.register(finish)


def as_json_lines(line: bytes) -> str:
    """A record may follow another process's unfinished line, such as a progress bar."""
    raw, *marked = line.decode(errors="replace").split(RECORD_MARK)
    return _wrapped(raw) + "".join(
        each.rstrip() + "\n" if _is_record(each) else _wrapped(each) for each in marked
    )


def _wrapped(text: str) -> str:
    return json_line(time.time(), "warning", "output", text.rstrip()) if text.strip() else ""


def _is_record(text: str) -> bool:
    try:
        return text.isascii() and text.startswith('{"time": ') and bool(json.loads(text))
    except (ValueError, RecursionError):
        return False
