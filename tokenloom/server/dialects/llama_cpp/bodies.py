"""The body of /infill."""

from typing import Any

from pydantic import ConfigDict, Field

from tokenloom.chat.infill import File
from tokenloom.chat.messages import LIMITS
from tokenloom.sampling.lines import LineLimits
from tokenloom.server.dialects import peers
from tokenloom.server.dialects.body import DialectBody
from tokenloom.server.events import Json
from tokenloom.server.schemas import Body

_EXAMPLE: Json = {"input_prefix": "def add(a, b):\n    ", "input_suffix": "\n\nprint(add(1, 2))\n", "n_predict": 16}


class Chunk(Body):
    text: str
    filename: str | None = None
    time: Any = Field(None, description="When the editor read it. Has no effect.")


class InfillBody(DialectBody):
    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [_EXAMPLE]})

    input_prefix: str = Field(description="The text before the gap.")
    input_suffix: str = Field(description="The text after the gap.")
    prompt: str | None = Field(None, description="The end of the text before the gap, such as the current line.")
    input_extra: list[Chunk] | None = Field(None, description="Parts of other files, the oldest first.")
    n_predict: int | None = Field(None, description="Most new tokens. Left out or -1: what the context holds.")
    max_tokens: int | None = Field(None, description="OpenAI's name for n_predict.")
    n_cmpl: int | None = Field(None, ge=1, le=LIMITS["n"], description="Answers. More than one come as a list.")
    n: int | None = Field(None, ge=1, le=LIMITS["n"], description="OpenAI's name for n_cmpl.")
    n_indent: int | None = Field(None, ge=0, description="End at the first later line that is indented less.")
    t_max_predict_ms: float | None = Field(None, description="After so long, end with the current line.")
    ignore_eos: bool | None = Field(None, description="Go on past the end of the gap.")
    return_tokens: bool | None = Field(None, description="Add the new tokens' ids. A stream always has them.")
    response_fields: list[str] | None = Field(
        None, max_length=64, description="Answer with only these, such as timings/prompt_n."
    )

    @property
    def limit(self) -> tuple[int | None, str]:
        tokens, name = self.either("n_predict", "max_tokens")
        return None if tokens in peers.NO_LIMIT else tokens, name

    @property
    def files(self) -> list[File]:
        return [File(chunk.filename or "file", chunk.text) for chunk in self.input_extra or ()]

    @property
    def line_limits(self) -> LineLimits | None:
        limits = LineLimits(self.n_indent or 0, max(0, self.t_max_predict_ms or 0) / 1000)
        return limits if limits != LineLimits() else None
