"""The objects inside a protocol's body: items, blocks, tools and options."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, ConfigDict, model_validator

from tokenloom.server.schemas import Body


class Part(Body):
    """A field that is neither declared nor in `IGNORED` is refused by name. null means left out."""

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # they never change an answer

    @model_validator(mode="before")
    @classmethod
    def _without_ignored(cls, given: Any) -> Any:
        """SDKs write null for each field that an object of an answer lacks, when it is sent back."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and name not in cls.IGNORED}


class OpenPart(Part):
    """One that is passed on whole, or left out whole, so that its fields need no declaring."""

    model_config = ConfigDict(extra="allow")


def _refuse(value: object) -> object:
    if value:
        raise ValueError("is not supported by this server; leave it out")
    return value


Unsupported = Annotated[Any, AfterValidator(_refuse)]  # accepted only where it asks for nothing


def _direct(callers: list[str]) -> list[str]:
    if callers and "direct" not in callers:
        raise ValueError("must include direct, since this server runs no code that could call a tool")
    return callers


Callers = Annotated[list[str], AfterValidator(_direct)]  # who may call a tool
