"""A real PostgreSQL and a real nginx, each private to the test that starts it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from test.support.ranks import free_port
from test.support.server import ROOT, wait_until

PASSWORD = "s3cret-of-the-tests"


def find_program(name, package, *folders):
    """Without it the test skips, or fails if CI is set, where a skip would go unseen."""
    if found := shutil.which(
        name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin"])
    ):
        return Path(found).resolve()
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up(f"{name} is not installed; on Debian: apt-get install {package}")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Postgres(contextlib.AbstractContextManager):
    def __init__(self):
        debians = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._bin = find_program("initdb", "postgresql", *debians).parent
        self._as_user = {"user": "nobody"} if os.getuid() == 0 else {}  # it refuses to run as root
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-test-"))
        self._process = None
        self.port = free_port()

    def __enter__(self):
        (self._folder / "password").write_text(PASSWORD)
        if self._as_user:
            shutil.chown(self._folder, **self._as_user)
        flags = (
            "--username=mstar",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--no-sync",
        )
        command = [self._bin / "initdb", "data", "--locale=C", *flags]
        subprocess.run(
            command, cwd=self._folder, check=True, capture_output=True, timeout=120, **self._as_user
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self):
        """Its URL."""
        with self._connect() as connection:
            connection.execute(f"CREATE DATABASE {(name := 'd' + uuid.uuid4().hex)}")
        return self._url(name)

    def start(self):
        import psycopg

        def answers():
            assert self._process.poll() is None, (self._folder / "log").read_text()
            with contextlib.suppress(psycopg.OperationalError), self._connect():
                return True
            return False

        command = [self._bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stderr=log, **self._as_user)
        wait_until(answers, "PostgreSQL to start")

    def stop(self):
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait(60)

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        """It takes connections and queries, and answers none."""
        (parent := psutil.Process(self._process.pid)).suspend()
        family = [parent, *parent.children()]
        try:
            _signal_all(family, signal.SIGSTOP)
            yield
        finally:
            _signal_all(family, signal.SIGCONT)

    def _url(self, name):
        return f"postgresql://mstar:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def _connect(self):
        import psycopg

        return psycopg.connect(self._url("postgres"), autocommit=True, connect_timeout=10)


@contextlib.contextmanager
def nginx(folder, ports):
    """docker/nginx.conf before the two servers on `ports`. Yields its URL."""
    program, port = find_program("nginx", "nginx"), free_port()
    site = (ROOT / "docker/nginx.conf").read_text()
    for name, each in zip(("first:8000", "second:8000", "8000;"), (*ports, f"{port};"), strict=True):
        site = site.replace(f" {name}", f" 127.0.0.1:{each}")
    paths = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}\n{site} }}"
    )
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            wait_until(lambda: is_listening(port), "nginx to listen", 30)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
