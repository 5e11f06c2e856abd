"""One call of the client: its requests and their tries, under one request id."""

import contextlib
import math
import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_before_delay

from mstar.client import retries
from mstar.client.errors import MStarError, TimedOut, Unreachable
from mstar.client.retries import Effect

CONNECT_S = 10.0
READ_S = 30.0  # for a request that only reads, and can be sent again
LEAST_TRY_S = 1.0  # or the last try would time out, and hide why the others failed
LEAST_JOB_PATIENCE_S = 10.0  # a gateway's 502 should not end minutes of work

T = TypeVar("T")


class Patience(NamedTuple):
    timeout_s: float  # may be infinite
    retry_s: float
    on_retry: Callable[[MStarError], object] | None
    waits_for_room: bool = True  # in a full queue


class TryAgain(Exception):
    def __init__(self, error: MStarError, retry_after: str | None = None) -> None:
        self.error, self.retry_after = error, retry_after


class Exchange:
    def __init__(self, http: httpx.Client, patience: Patience, request_id: str | None = None) -> None:
        self._http = http
        self.patience = patience
        fits_header = request_id and re.fullmatch(r"[!-~]{1,1000}", request_id)
        self._sent_id = request_id if request_id and fits_header else uuid.uuid4().hex
        self.request_id = self._sent_id  # as the server knows it, which may have put its own in place

    def request(
        self, effect: Effect, method: str, route: str, read: Callable[[httpx.Response], T], **body: Any
    ) -> T:
        """`read` takes a successful reply, and is part of the try."""

        def attempt(wait_s: float) -> T:
            with self.reply(effect, method, route, wait_s, **body) as reply:
                return read(reply)

        return self.retrying(effect, attempt)

    def retrying(self, effect: Effect, attempt: Callable[[float], T]) -> T:
        """`attempt` gets the seconds that it may wait, and raises `TryAgain` where that is safe."""
        began, timeout_s, retry_s = time.monotonic(), self.patience.timeout_s, self.patience.retry_s
        longest_try_s = timeout_s
        if effect is Effect.READS:
            retry_s, longest_try_s = max(retry_s, LEAST_JOB_PATIENCE_S), min(timeout_s, READ_S)

        def failure_of(state: RetryCallState) -> TryAgain:
            return cast(TryAgain, state.outcome and state.outcome.exception())

        def give_up(state: RetryCallState) -> NoReturn:
            error, tries = failure_of(state).error, state.attempt_number
            if tries > 1:
                error.message += f"; gave up after {tries} tries in {state.seconds_since_start:.0f} s"
            raise error

        on_retry = self.patience.on_retry or (lambda _: None)
        return Retrying(
            retry=retry_if_exception_type(TryAgain),
            wait=lambda state: retries.pause_s(state.attempt_number, failure_of(state).retry_after),
            stop=stop_before_delay(min(timeout_s, retry_s)),
            before_sleep=lambda state: cast(None, on_retry(failure_of(state).error)),
            retry_error_callback=give_up,
        )(lambda: attempt(min(max(began + timeout_s - time.monotonic(), LEAST_TRY_S), longest_try_s)))

    @contextlib.contextmanager
    def reply(
        self, effect: Effect, method: str, route: str, wait_s: float, **body: Any
    ) -> Iterator[httpx.Response]:
        """One try. It also explains what goes wrong while the block reads the reply."""
        headers = body.pop("headers", {}) | {"X-Request-Id": self._sent_id}
        timeout = httpx.Timeout(wait_s if wait_s < math.inf else None, connect=min(wait_s, CONNECT_S))
        try:
            with self._http.stream(method, route, headers=headers, timeout=timeout, **body) as reply:
                self.request_id = reply.headers.get("x-request-id", self._sent_id)
                if not reply.is_success:
                    raise self._refusal(effect, reply)
                try:
                    yield reply
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    message = f"the reply to {method} {route} is not an mstar server's: {error!r}"
                    raise MStarError(message, request_id=self.request_id) from error
        except httpx.HTTPError as fault:
            explained = self._explain(fault, f"{method} {route}", wait_s)
            explained.__cause__ = fault
            if retries.may_retry_fault(effect, fault):
                raise TryAgain(explained) from fault
            raise explained from fault

    def _refusal(self, effect: Effect, reply: httpx.Response) -> Exception:
        reply.read()
        try:
            said = dict(reply.json()["error"])
        except (ValueError, KeyError, TypeError):  # such as a gateway's page
            said = {}
        error = MStarError(
            str(said.get("message") or reply.reason_phrase),
            status=reply.status_code,
            code=said.get("code"),
            param=said.get("param"),
            request_id=self.request_id,
        )
        if retries.may_retry_reply(effect, reply) and (
            error.code != "queue_full" or self.patience.waits_for_room
        ):
            return TryAgain(error, reply.headers.get("retry-after"))
        return error

    def _explain(self, fault: httpx.HTTPError, request: str, wait_s: float) -> MStarError:
        server = str(self._http.base_url.copy_with(userinfo=b"")).rstrip("/")
        if isinstance(fault, retries.NOT_SENT):
            return Unreachable(f"no server answers at {server}: {fault}", request_id=self.request_id)
        if isinstance(fault, httpx.TimeoutException):
            message = f"waited {wait_s:.3g} s for {server} to answer {request}"
            return TimedOut(message, request_id=self.request_id)
        return MStarError(f"{request} to {server} broke off: {fault}", request_id=self.request_id)


def read_json(reply: httpx.Response) -> dict[str, Any]:
    reply.read()
    return dict(reply.json())
