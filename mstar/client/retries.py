"""Which failures are worth another try, and when."""

import enum
import math
import random
import time
from email.utils import parsedate_to_datetime

import httpx

NOT_NOW = (429, 503)
NO_ROOM = 507  # lasts until somebody makes room, and its message says how
FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 4.0
NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class Effect(enum.Enum):
    """What a request does on the server, which decides how sure we must be that it did not."""

    READS = enum.auto()
    GENERATES = enum.auto()
    CREATES_JOB = enum.auto()  # once, however often it is sent, since it has an Idempotency-Key


def may_retry_fault(effect: Effect, fault: httpx.HTTPError) -> bool:
    return effect is not Effect.GENERATES or isinstance(fault, NOT_SENT)


def may_retry_reply(effect: Effect, reply: httpx.Response) -> bool:
    if (mark := reply.headers.get("x-should-retry")) in ("true", "false"):
        return bool(mark == "true")
    if reply.status_code in NOT_NOW or "retry-after" in reply.headers:
        return True
    return effect is not Effect.GENERATES and reply.is_server_error and reply.status_code != NO_ROOM


def may_retry_stream(status: int | None, code: str | None) -> bool:
    """For an error that is a stream's first line, and so has no headers to say."""
    return status in NOT_NOW or code in ("interrupted", "background_stalled")


def pause_s(failures: int, retry_after: str | None) -> float:
    """With jitter, so that clients that were refused together do not come back together."""
    backoff = min(FIRST_PAUSE_S * 2.0 ** min(failures - 1, 16), LONGEST_PAUSE_S)
    return max(_seconds_in(retry_after) or backoff, FIRST_PAUSE_S) * random.uniform(1, 1.25)


def _seconds_in(retry_after: str | None) -> float | None:
    if not retry_after:
        return None
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return seconds if 0 < seconds < math.inf else None
