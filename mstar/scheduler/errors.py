"""How the server, and not the model, turns a request down."""

from mstar.models import Refused

CLIENT_CLOSED = 499


class Unserved(Refused):
    """`retry` tells the client whether another try can help."""

    def __init__(self, message: str, status: int, code: str, *, retry: bool) -> None:
        super().__init__(message, status=status, code=code)
        self.retry = retry
