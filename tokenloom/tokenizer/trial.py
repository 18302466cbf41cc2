"""Trying a chat template at the start, so that a broken one is not blamed on each caller."""

import re

from jinja2 import TemplateSyntaxError

from tokenloom.errors import StartupError
from tokenloom.tokenizer import Tokenizer

_TEXT = "probe_text"


def is_a_name(template: str) -> bool:
    """Some files only name a format that another server knows, such as "chatml". They have no template."""
    return bool(re.fullmatch(r"[\w.-]+", template))


def try_template(tokenizer: Tokenizer, template: str, place: str, way_out: str = "") -> str:
    """What it writes for a user's message, as plain text and in parts. `place` is where the template was found."""
    written, refused = "", False
    for content in (_TEXT, [{"type": "text", "text": _TEXT}]):
        try:
            message = {"role": "user", "content": content}
            written += tokenizer.render([message], chat_template=template, add_generation_prompt=True)
        except TemplateSyntaxError as error:
            raise StartupError(f"Cannot use {place} (line {error.lineno}): {error.message} {way_out}".strip()) from None
        except Exception:  # a template is a program, and may want another kind of conversation
            refused = True
    if _TEXT not in written and not refused:
        raise StartupError(f"{place} never writes a message's content. {way_out}".strip())
    return written
