"""Every error that tokenloom raises on purpose."""


class TokenloomError(Exception):
    """An error whose message is fit to show to a user."""

    status = 500
    code = "internal_error"
    param: str | None = None


class StartupError(TokenloomError):
    """The model cannot be loaded or served as configured."""


class RequestError(TokenloomError, ValueError):
    """A request that no server in any state would accept. `param` is the field at fault."""

    status = 400
    code = "invalid_request"

    def __init__(self, param: str | None, problem: str) -> None:
        super().__init__(f"{param}: {problem}" if param else problem)
        self.param = param
        self.problem = problem


class OverloadedError(TokenloomError):
    """The queue is full; the same request may succeed later."""

    status = 429
    code = "overloaded"


class DeadlineError(TokenloomError):
    """The request ran out of time."""

    status = 408
    code = "timeout"


class UnavailableError(TokenloomError):
    """The worker is loading, draining or dead."""

    status = 503
    code = "unavailable"


class GenerationError(TokenloomError):
    """An admitted request failed on its way to an answer."""

    code = "generation_failed"
