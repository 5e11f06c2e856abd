"""Running `mstar` in a fork of a process that has done its imports, which take most of a server's start.

The server, its template and its ranks are the real ones, each the child of the one before. Only the two
`exec`s are left out, so a test of what happens at import or at start-up asks for `command=MSTAR`.
"""

import os
import signal
import socket
import subprocess
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from test.support.ranks import CONTEXT, preload

# Variables that an interpreter or a library reads as it starts.
READ_AT_IMPORT = ("HF_", "OMP_", "OTEL_", "PYTHON", "TORCH", "CUDA")

preload("mstar.cli", "mstar.server.run", "mstar.worker.template", "mstar.worker.prepare", "mstar.worker.rank")
preload(__name__)


class ForkedMstar:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, log_path, env, cwd):
        args = arguments, log_path, env, cwd or Path.cwd()
        self._process = CONTEXT.Process(target=_run_mstar, args=args, daemon=True)
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.returncode is not None, f"the server has not exited after {timeout} s"
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)


def _run_mstar(arguments, log_path, env, cwd):
    from mstar.cli import main

    _enter(env, cwd)
    with log_path.open("ab") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    popen = subprocess.Popen

    def fork_template(args, **options):
        if "mstar.worker.template" not in args:
            return popen(args, **options)
        patch.stop()  # by the time of another template, the server has threads
        return _fork_template(args, **options)

    (patch := mock.patch("subprocess.Popen", fork_template)).start()
    main(arguments)


def _fork_template(args, *, env, cwd, pass_fds, **_):
    from mstar.worker.template import Template

    if pid := os.fork():
        return _Child(pid)
    try:
        _enter(env, cwd)
        os.dup2(2, 1)
        nothing = os.open(os.devnull, os.O_RDONLY)
        for descriptor in (int(each.name) for each in list(Path("/proc/self/fd").iterdir())):
            if descriptor > 2 and descriptor not in pass_fds:
                os.dup2(nothing, descriptor)  # and not closed, since the server's objects still own it
        Template(socket.socket(fileno=int(args[-2]))).run(parent=int(args[-1]))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


class _Child(subprocess.Popen):
    """A `Popen` for a child that is already there."""

    def _execute_child(self, pid, *_):
        self.pid, self._child_created = pid, True


def _enter(env, cwd):
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd or ".")
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
