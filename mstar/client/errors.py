"""What a call raises."""


class MStarError(Exception):
    """`status`, `code` and `param` are the server's, and None where it gave none.

    `request_id` finds the call in the server's log. `job_id` is set once a video's job exists.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
        self.request_id = request_id
        self.job_id: str | None = None

    def __str__(self) -> str:
        known = {"code": self.code, "job": self.job_id, "request": self.request_id}
        details = ", ".join(f"{name} {value}" for name, value in known.items() if value)
        text = f"the server answered {self.status}: {self.message}" if self.status else self.message
        return f"{text} ({details})" if details else text


class Unreachable(MStarError, ConnectionError):
    """No connection could be made, so nothing was sent."""


class TimedOut(MStarError, TimeoutError):
    """A reply, a stream's next chunk or a job's next step did not come within the client's timeout."""


class JobFailed(MStarError):
    """A video's job ended without a video."""
