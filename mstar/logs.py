"""One log format for the server and its ranks: text, or a JSON object on each line."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
RECORD_MARK = "\x1e"  # before a JSON record, so that the relay can tell it from a library's raw output


def printable(text: str) -> str:
    """Text from users can then neither drive the terminal nor pass for a log line of its own."""
    escaped = CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return escaped.rstrip().replace("\n", "\n    ")


def json_line(at: float, level: str, logger: str, message: str, /, **fields: object) -> str:
    time = datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    record = {"time": time, "level": level, "logger": logger, "message": message, **fields}
    return json.dumps(record, default=str) + "\n"


class _TextFormatter(logging.Formatter):
    def __init__(self, rank: int | None) -> None:
        prefix = "" if rank is None else f"[rank {rank}] "
        super().__init__(f"%(asctime)s %(levelname)-7s {prefix}%(message)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record)) + "\n"


class _JsonFormatter(logging.Formatter):
    """A record's `extra={"fields": {...}}` become keys of their own."""

    def __init__(self, rank: int | None) -> None:
        super().__init__()
        self._rank = rank

    def format(self, record: logging.LogRecord) -> str:
        given = getattr(record, "fields", None)
        fields = dict(given) if isinstance(given, dict) else {}
        if self._rank is not None:
            fields["rank"] = self._rank
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        level, message = record.levelname.lower(), record.getMessage().rstrip()
        return RECORD_MARK + json_line(record.created, level, record.name, message, **fields)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record))  # looked up each time: the live display swaps it
        except Exception:
            self.handleError(record)


def configure_logging(level: int, rank: int | None = None, *, as_json: bool = False) -> None:
    """`as_json` is for a process whose output goes through `mstar.cli.json_relay`."""
    handler = _Handler()
    handler.setFormatter(_JsonFormatter(rank) if as_json else _TextFormatter(rank))
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger("mstar").setLevel(level)
    if as_json:
        logging.captureWarnings(True)
        _take_over_libraries()


def logs_json() -> bool:
    return any(isinstance(each.formatter, _JsonFormatter) for each in logging.getLogger().handlers)


def _take_over_libraries() -> None:
    """torch and transformers write to stderr themselves, which would lose the level and the rank."""
    for logger in list(logging.getLogger().manager.loggerDict.values()):
        for handler in list(getattr(logger, "handlers", ())):
            if type(handler) is logging.StreamHandler and isinstance(logger, logging.Logger):
                logger.removeHandler(handler)
                logger.propagate = True
