"""Errors whose message is meant for a user, and is shown without a traceback."""


class StartupError(Exception):
    """The server cannot start as configured. The message is one line that names the cause."""


class RequestError(Exception):
    """A request is refused. Each HTTP dialect renders this in its own error shape."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = retry_after
