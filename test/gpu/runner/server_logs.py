"""`ServerLogs`: copies what a stage's servers write into the stage's log, while they run."""

import collections
import contextlib
import re


def is_copied(line):
    return bool(re.match(r"\[\S+\.log\] ", line))


class ServerLogs:
    def __init__(self, folder, log):
        self._folder, self._log = folder, log
        self._copied = collections.Counter()  # bytes, by file

    def copy(self):
        for file in sorted(self._folder.glob("*/*.log")):
            if file.parent.is_symlink():  # pytest links to each test's latest folder
                continue
            with contextlib.suppress(FileNotFoundError), file.open("rb") as source:
                source.seek(self._copied[file])
                if news := source.read():
                    self._copied[file] += len(news)
                    label = f"\n[{file.relative_to(self._folder)}] ".encode()
                    with self._log.open("ab") as log:
                        log.write(b"".join(label + line for line in news.splitlines()) + b"\n")
