"""Every error that tokenloom raises on purpose."""

import copy
from collections.abc import Mapping
from typing import Self


class TokenloomError(Exception):
    """An error whose message is fit to show to a user."""

    status = 500
    code = "internal_error"
    param: str | None = None


class StartupError(TokenloomError):
    """The model cannot be loaded or served as configured."""


class PredictionHeadError(StartupError):
    """A head for multi-token prediction cannot be loaded. Its model can do without it."""


class FieldName(str):
    """A request's field, mentioned in an error's message."""


class RequestError(TokenloomError, ValueError):
    """The caller's own fault, whether it is found on arrival or in mid-answer. `param` is the field at fault.

    The problem is given in parts. Those that are a `FieldName` change with `param` when a front end renames fields.
    """

    status = 400
    code = "invalid_request"

    def __init__(self, param: str | None, problem: str, *more: str) -> None:
        super().__init__(param, problem, *more)
        self.param = param
        self.parts = (problem, *more)

    @property
    def problem(self) -> str:
        return "".join(self.parts)

    def __str__(self) -> str:
        return f"{self.param}: {self.problem}" if self.param else self.problem

    def renamed(self, names: Mapping[str, str]) -> Self:
        """The same error, for a caller who knows some fields by other names."""
        error = copy.copy(self)
        error.param = self.param and names.get(self.param, self.param)
        error.parts = tuple(FieldName(names.get(p, p)) if isinstance(p, FieldName) else p for p in self.parts)
        return error


class ContextLengthError(RequestError):
    """A prompt, or a prompt and the answer that it asks for, does not fit the context.

    Agents shorten their history on this error, and know it by each protocol's wording, so the numbers are data.
    `prompt_tokens` is a lower bound if the prompt was refused before it was tokenized.
    """

    code = "context_length_exceeded"

    def __init__(
        self, param: str, *parts: str, context: int = 0, prompt_tokens: int = 0, max_tokens: int | None = None
    ) -> None:
        super().__init__(param, *parts)
        self.context, self.prompt_tokens, self.max_tokens = context, prompt_tokens, max_tokens


class OverloadedError(TokenloomError):
    """The queue is full, or a key is past its limit; the same request may succeed in `retry_after` seconds."""

    status = 429
    code = "overloaded"
    retry_after = 1


class DeadlineError(TokenloomError):
    """The request ran out of time."""

    status = 408
    code = "timeout"


class UnavailableError(TokenloomError):
    """The worker is loading, draining or dead."""

    status = 503
    code = "unavailable"


class LoadError(UnavailableError):
    """The model that a request wants could not be loaded. Other models go on."""

    code = "model_load_failed"

    def __init__(self, model: str, fault: str) -> None:
        super().__init__(f"The model {model!r} could not be loaded. {fault}")


class GenerationError(TokenloomError):
    """An admitted request failed on its way to an answer."""

    code = "generation_failed"
