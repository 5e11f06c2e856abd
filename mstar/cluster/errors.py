"""The error that ends a host's process."""

from mstar.protocol.hosts import HostFailed


class Fatal(Exception):
    """The server cannot go on. `reason` is for the open routes, and the message for the log."""

    def __init__(self, reason: str, message: str | None = None, exit_code: int = 1) -> None:
        super().__init__(message or reason)
        self.reason = reason
        self.exit_code = exit_code

    @classmethod
    def bad_config(cls, message: str) -> "Fatal":
        return cls("the deployment cannot run as configured; the log says why", message, exit_code=2)

    @classmethod
    def of_host(cls, failure: HostFailed, host: int = 0) -> "Fatal":
        message = f"host {host}: {failure.message}" if host else failure.message
        if failure.is_bad_config:
            return cls.bad_config(message)
        return cls("a host could not start its ranks; the log says why", message)
