"""The tools of one request. Its history may load, add and remove them, and the model sees those left at the end."""

from dataclasses import replace
from typing import Any

from tokenloom.engine.output import Finish
from tokenloom.errors import RequestError
from tokenloom.server.events import Json


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Json:
    """A tool in the shape of OpenAI's chat completions, which templates are written for."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def qualified(group: str | None, name: str) -> str:
    """The name by which the model knows a tool of a namespace, a toolset or an MCP server."""
    return f"{group}.{name}" if group else name


def cannot_force(hosted: str) -> RequestError:
    return RequestError("tool_choice", f"forces {hosted!r:.80}, a built-in tool that this server does not have.")


class Toolbox:
    def __init__(self) -> None:
        self.hosted: dict[str, None] = {}  # the names of those that the protocol's maker would run, in order
        self._declared: dict[str, Json] = {}
        self._offered: dict[str, None] = {}
        self._deferred: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._declared

    def declare(self, name: str, tool: Json, *, deferred: bool, replaces: bool) -> None:
        if name in self and not replaces:
            raise RequestError("tools", f"two tools are named {name:.128}.")
        self._declared[name] = tool
        if deferred and name not in self._offered:
            self._deferred.add(name)
        else:
            self.load(name)

    def load(self, name: str) -> None:
        """It goes after those that are offered already, so that the prompt's start stays in the cache."""
        self._deferred.discard(name)
        self._offered[name] = None

    def load_deferred(self) -> None:
        for name in self._declared:
            if name in self._deferred:
                self.load(name)

    def remove(self, name: str) -> None:
        self._deferred.discard(name)
        self._offered.pop(name, None)

    def choose(self, name: str) -> None:
        """`tool_choice` names this one."""
        if name in self._deferred:
            self.load(name)
        elif name in self.hosted and name not in self:
            raise cannot_force(name)

    def offered(self, *, must_call: bool) -> list[Json]:
        if must_call and self.hosted and not self._offered:
            raise cannot_force(next(iter(self.hosted)))
        return [self._declared[name] for name in self._offered]

    def warned(self, finish: Finish) -> Finish:
        """An answer says which tools the model could not use."""
        if not self.hosted:
            return finish
        warning = f"This server runs no hosted tools, so the model was not shown: {', '.join(self.hosted):.400}."
        return replace(finish, warnings=(*finish.warnings, warning))
