"""`Stage`: one test file, run by a pytest of its own."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from test.gpu.runner import journal

ROOT = Path(__file__).parents[3]
SCRATCH_VARIABLE = "MSTAR_TEST_SCRATCH"  # a folder that all stages share
ALONE_VARIABLE = "MSTAR_TEST_ALONE"  # a file that appears once the other stages have ended
TIMED = "speed"
STOP_S = 15  # longer than the keeper takes to give up
LOG_LINES = 60


def stage_files(folder):
    return {file.stem.removeprefix("test_"): file for file in sorted(folder.glob("test_*.py"))}


class Stage:
    """Its result is "not run", "running", "passed", "skipped", "failed", "crashed" or why it was stopped."""

    def __init__(self, name, file, device, scratch, out):
        self.name, self.is_timed = name, name == TIMED
        self.result, self.seconds, self.tests, self.problems = "not run", 0, [], []
        self.log = out / f"{name}.log"
        self._file, self._device, self._scratch = file, device, scratch
        self._journal, self._temporary = scratch / f"{name}.jsonl", scratch / name
        self._alone = scratch / f"{name}.alone"
        self._stopped_as = self._stopped_at = None

    def start(self, now):
        self._temporary.mkdir()
        environment = os.environ | {
            "MSTAR_TEST_DEVICE": self._device,
            "HF_HUB_OFFLINE": "1",
            SCRATCH_VARIABLE: str(self._scratch),
            journal.VARIABLE: str(self._journal),
        }
        if self.is_timed:
            environment[ALONE_VARIABLE] = str(self._alone)
        else:  # side by side, threads that spin for each other crawl
            environment.setdefault("OMP_NUM_THREADS", "1")
        keeper = [sys.executable, "-m", "test.gpu.runner.keeper", str(os.getpid())]
        pytest = [sys.executable, "-m", "pytest", str(self._file), f"--basetemp={self._temporary}"]
        options = ["-v", "--tb=short", "-p", journal.__name__, "-p", "no:cacheprovider"]
        with self.log.open("wb") as log:
            self._keeper = subprocess.Popen(
                [*keeper, *pytest, *options],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the runner
            )
        self.result, self.began = "running", now

    def tell_it_is_alone(self):
        self._alone.touch()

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
        self._judge(self._keeper.returncode)
        if self.result != "passed":
            self._keep_server_logs()
        return True

    def _judge(self, code):
        self.tests = journal.read(self._journal)
        results = {test.result for test in self.tests}
        self.problems = [(f"{test.name}: {test.cause}", test.detail) for test in self.tests if test.cause]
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
        # In a dump of the stacks, the frames of pytest itself would crowd out the test's.
        own = [line for line in lines if not any(part in line for part in ("/_pytest/", "/pluggy/"))]
        self.problems.append((cause, "\n".join(own[-LOG_LINES:])))

    def _keep_server_logs(self):
        with self.log.open("ab") as log:
            for file in sorted(self._temporary.glob("*/*.log")):
                if not file.parent.is_symlink():  # pytest links to each test's latest folder
                    log.write(f"\n===== {file.relative_to(self._temporary)} =====\n".encode())
                    with contextlib.suppress(OSError), file.open("rb") as source:
                        shutil.copyfileobj(source, log)
