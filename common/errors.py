"""Errors whose messages are written for users."""


class StartupError(Exception):
    """A server cannot start as configured. It is shown without a traceback."""


class RequestError(Exception):
    """One call cannot be served. `status` is the name of a gRPC status code."""

    def __init__(self, message: str, status: str = "INVALID_ARGUMENT") -> None:
        super().__init__(message)
        self.status = status


class Overloaded(RequestError):
    """The server is full. Unlike a message that is too large, which has the same status, this is worth a retry."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "RESOURCE_EXHAUSTED")


def quoted(text: str) -> str:
    """Someone else's text, fit for a status message or a log line: short, and with control characters escaped."""
    return repr(text if len(text) <= 80 else f"{text[:80]}...")
