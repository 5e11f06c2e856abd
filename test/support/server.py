"""Real `mstar serve` processes for tests."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
MSTAR = [sys.executable, "-m", "mstar"]


def wait_until(condition, what, timeout_s=60):
    """Poll until `condition()` is true, and return it."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what() if callable(what) else what}"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(extra=None):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("LWS_", "OTEL_"))}
    for name in ("MSTAR_API_KEY", "MSTAR_CLUSTER_TOKEN", "MSTAR_DIST_TIMEOUT_S", "MSTAR_RESULTS_FOLDER"):
        clean.pop(name, None)
    clean.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes compiles mstar anew
    # The dependencies may be on the inherited path, as where they cannot be installed.
    path = os.pathsep.join(filter(None, [str(ROOT), clean.get("PYTHONPATH")]))
    return {**clean, "PYTHONPATH": path, **(extra or {})}


def config_path(config, folder):
    """A dict is written to a file in `folder`. A name or a path is passed on."""
    if not isinstance(config, dict):
        return str(config)
    path = Path(folder) / f"deployment-{uuid.uuid4().hex[:8]}.json"
    path.write_text(json.dumps(config))
    return str(path)


def run_mstar(*arguments, env=None, timeout_s=120):
    command = [*MSTAR, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment(env), timeout=timeout_s)


class Server:
    """`with Server(config, tmp_path) as server:` waits until it is healthy, unless `healthy=False`.

    `config` is a dict, a path or a bundled name. `server.http` is an httpx client for it. Under pytest it is
    forked from a warm process, unless it has a `command` or a variable that is read at import.
    """

    forked = None  # the module that does that, which benchmarks leave out

    def __init__(self, config, folder, *flags, env=None, healthy=True, api_key=None, command=None, cwd=None):
        self.log_path = Path(folder) / f"server-{uuid.uuid4().hex[:8]}.log"
        arguments = ["serve", config_path(config, folder), "--port", "0", *map(str, flags)]
        state = {"XDG_STATE_HOME": str(Path(folder) / "state")}  # where its jobs are kept by default
        env = state | (env or {}) | ({"MSTAR_API_KEY": api_key} if api_key else {})
        with self.log_path.open("wb") as log:
            if self.forked and not command and not any(x.startswith(self.forked.READ_AT_IMPORT) for x in env):
                self.process = self.forked.ForkedMstar(arguments, self.log_path, environment(env), cwd)
            else:
                self.process = subprocess.Popen(
                    [*(command or MSTAR), *arguments],
                    stdout=log,
                    stderr=log,
                    env=environment(env),
                    cwd=cwd,
                    start_new_session=True,
                )
        self._wants_healthy = healthy
        self._headers = {"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
        self.http = None

    def __enter__(self):
        try:
            self.url = self.wait_for_log(r'listening at ([^\s"]+)')[1]
            self.http = httpx.Client(base_url=self.url, headers=self._headers, timeout=120, trust_env=False)
            if self._wants_healthy:
                self.wait_healthy()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def log(self):
        return self.log_path.read_text()

    def health(self):
        return self.http.get("/health").json()

    def status(self):
        return self.http.get("/status").json()

    def metric(self, name, **labels):
        """The sum of the samples that have `labels`, or None if there is none."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples if each.name == name]
        values = [each.value for each in samples if labels.items() <= each.labels.items()]
        return sum(values) if values else None

    def pids(self):
        return [rank["pid"] for rank in self.status()["ranks"]]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def rank(self, number):
        """Its process. A rank that is down has no pid, which psutil would take for the caller's own."""
        pid = self.pids()[number]
        (process,) = (each for each in self.descendants() if each.pid == pid)
        return process

    def template(self):
        """Found among the server's children, since an orphaned rank's parent is some other process."""
        parent = self.rank(0).ppid()
        (process,) = (each for each in psutil.Process(self.process.pid).children() if each.pid == parent)
        return process

    def wait_for(self, condition, what, timeout_s=120):
        """As `wait_until`, but it fails at once, with the log, if the server exits."""

        def check():
            has_exited = self.process.poll() is not None
            with contextlib.suppress(httpx.TransportError):
                if result := condition():
                    return result
            assert not has_exited, f"the server exited while we waited for {what}:\n{self.log}"
            return None

        return wait_until(check, lambda: f"{what}:\n{self.log}", timeout_s)

    def wait_for_log(self, pattern):
        return self.wait_for(lambda: re.search(pattern, self.log), f"the log to match {pattern!r}")

    def wait_healthy(self, generation=0):
        """Until `generation`, or a later one, is healthy."""

        def is_healthy():
            health = self.health()
            return health["status"] == "healthy" and health["generation"] >= generation

        self.wait_for(is_healthy, f"generation {generation} to be healthy", 200)

    def wait_for_health(self, status, reason=""):
        """The first reply of `/health` that has `status`, and `reason` within its reason."""

        def matching():
            reply = self.http.get("/health")
            return reply.json()["status"] == status and reason in reply.json()["reason"] and reply

        return self.wait_for(matching, f"the status {status} with {reason!r}")

    def wait_exit(self, timeout_s=60):
        wait_until(
            lambda: self.process.poll() is not None, lambda: f"the server to exit:\n{self.log}", timeout_s
        )
        return self.process.returncode

    def close(self):
        if self.http:
            self.http.close()
        if self.process.poll() is None:
            descendants = self.descendants()
            self.process.kill()
            self.process.wait(30)
            wait_until(lambda: all(map(is_gone, descendants)), "the server's descendants to end", 30)
