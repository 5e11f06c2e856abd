"""`Refused`, the error that a client gets, and the status for an error of the disk."""

import errno
from typing import NoReturn

CLIENT_CLOSED = 499


class Refused(Exception):
    """A request that will not be served. It is no fault: the client gets `status` and nothing restarts.

    A node raises it before its first collective, and on every rank alike. Where the server turns a request
    down, and not the model, `retry` tells the client whether another try can help.
    """

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        retry: bool | None = None,
    ):
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code
        self.retry = retry


def refuse(field: str, why: str, code: str | None = None) -> NoReturn:
    """Refuse a request for one of its fields, which the message then begins with."""
    raise Refused(f"{field}: {why}", field, code=code)


def refuse_unserved(field: str, why: str) -> NoReturn:
    refuse(field, why, "unsupported_parameter")


def is_out_of_room(error: Exception) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def status_of_failure(error: Exception) -> int:
    """The HTTP status for an error in making or storing a result: 507 for a full disk, else 500."""
    return 507 if is_out_of_room(error) else 500
