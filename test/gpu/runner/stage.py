"""`Stage`: one test file, run by a pytest of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from test.gpu.runner import journal, quick, server_logs, turn

ROOT = Path(__file__).parents[3]
SCRATCH_VARIABLE = "MSTAR_TEST_SCRATCH"  # a folder that all stages share
STOP_S = 15  # longer than the keeper takes to give up
LOG_LINES = 60
PYTEST_OPTIONS = [
    *("-v", "--tb=short", "--capture=no"),  # what is captured is lost in a hang
    *("-p", journal.__name__, "-p", quick.__name__, "-p", "no:cacheprovider"),
    *("-W", "ignore:Unknown config option"),  # pytest-timeout's: the runner holds the deadlines
]


def stage_files(folder):
    return {file.stem.removeprefix("test_"): file for file in sorted(folder.glob("test_*.py"))}


class Stage:
    """Its result is "not run", "running", "passed", "skipped", "failed", "crashed" or why it was stopped."""

    def __init__(self, name, file, device, scratch, out):
        self.name, self.turn = name, turn.Turn(scratch / name)
        self.result, self.seconds, self.tests, self.problems = "not run", 0, [], []
        self.log = out / f"{name}.log"
        self._file, self._device, self._scratch = file, device, scratch
        self._journal, self._temporary = scratch / f"{name}.jsonl", scratch / name
        self._server_logs = server_logs.ServerLogs(self._temporary, self.log)
        self._stopped_as = self._stopped_at = None

    def start(self, now):
        self._temporary.mkdir()
        environment = os.environ | {
            "MSTAR_TEST_DEVICE": self._device,
            "HF_HUB_OFFLINE": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(self._scratch),  # so that a killed stage leaves no files
            SCRATCH_VARIABLE: str(self._scratch),
            journal.VARIABLE: str(self._journal),
            turn.VARIABLE: str(self.turn.stem),
        }
        if self._device == "cpu":  # side by side, threads that spin for each other crawl
            environment.setdefault("OMP_NUM_THREADS", "1")
        keeper = [sys.executable, "-m", "test.gpu.runner.keeper", str(os.getpid())]
        pytest = [sys.executable, "-m", "pytest", str(self._file), f"--basetemp={self._temporary}"]
        self.log.write_bytes(b"")
        with self.log.open("ab") as log:  # the servers' lines are appended too
            self._keeper = subprocess.Popen(
                [*keeper, *pytest, *PYTEST_OPTIONS],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the runner
            )
        self.result, self.began = "running", now

    def catch_up(self):
        """Take in what it has found so far."""
        self.tests = journal.read(self._journal)
        self.problems = [(f"{test.name}: {test.cause}", test.detail) for test in self.tests if test.cause]
        self._server_logs.copy()

    def stop(self, now, result):
        if self._stopped_as is None:
            self._stopped_as, self._stopped_at = result, now
            self._keeper.terminate()

    def has_ended(self, now):
        """True once it and all its processes have. It then has its result."""
        self.seconds = now - self.began
        if self._stopped_as and now > self._stopped_at + STOP_S:
            self._keeper.kill()
        if self._keeper.poll() is None:
            return False
        self.catch_up()
        self._judge(self._keeper.returncode)
        return True

    def _judge(self, code):
        results = {test.result for test in self.tests}
        where = "".join(f" in {test.name}" for test in self.tests if test.result == "unfinished")
        if self._stopped_as:
            self.result = self._stopped_as
            self._blame(f"{self.result} after {self.seconds:.0f} s{where}")
        elif code > 128 or where:
            self.result = "crashed"
            how = f"died of {signal.strsignal(code - 128)!r}" if 128 < code < 160 else f"exited with {code}"
            self._blame(f"pytest {how}{where}")
        elif results & {"failed", "skipped"}:
            self.result = "failed" if "failed" in results else "skipped"
        elif code or not results:
            self.result = "failed"
            self._blame(f"pytest exited with {code} after {len(self.tests)} tests")
        else:
            self.result = "passed"

    def _blame(self, cause):
        lines = self.log.read_text(errors="replace").splitlines()
        lines = [line for line in lines if line and not server_logs.is_copied(line)]
        # In a dump of the stacks, the frames of pytest itself would crowd out the test's.
        own = [line for line in lines if not any(part in line for part in ("/_pytest/", "/pluggy/"))]
        self.problems.append((cause, "\n".join(own[-LOG_LINES:])))
