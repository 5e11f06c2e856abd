"""One log format for the server and its ranks."""

import logging
import re
import sys

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from users can then neither drive the terminal nor pass for a log line of its own."""
    escaped = CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return escaped.rstrip().replace("\n", "\n    ")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time: the live display swaps it.
            sys.stderr.write(printable(self.format(record)) + "\n")
        except Exception:
            self.handleError(record)


def configure_logging(level: int, source: str = "") -> None:
    handler = _Handler()
    prefix = f"[{source}] " if source else ""
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)-7s {prefix}%(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger("mstar").setLevel(level)
