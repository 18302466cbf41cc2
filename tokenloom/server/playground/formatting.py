"""A model's Markdown as HTML that can run nothing and load nothing."""

import time
from collections.abc import MutableMapping, Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.utils import OptionsDict

from tokenloom.errors import RequestError

_MOST_SECONDS = 0.1  # of processor time, which is enough for about 150,000 characters of prose


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


def to_html(text: str) -> str:
    html: str = _MARKDOWN.render(text, {"deadline": time.thread_time() + _MOST_SECONDS})
    return html


def _check_time(state: StateBlock | StateInline, *_: Any) -> bool:
    """A rule that matches nothing. A long run of brackets, which a model that loops does write, would take seconds."""
    if time.thread_time() > state.env["deadline"]:
        raise RequestError("text", "takes too long to format.")
    return False


def _cell(
    renderer: RendererHTML, tokens: Sequence[Token], at: int, options: OptionsDict, env: MutableMapping[str, Any]
) -> str:
    """The page's policy allows no style in an attribute."""
    if style := tokens[at].attrs.pop("style", None):
        tokens[at].attrs["align"] = str(style).removeprefix("text-align:")
    return renderer.renderToken(tokens, at, options, env)


# HTML in the text stays text, and a picture becomes a link.
_MARKDOWN = _Markdown("js-default", {"html": False, "breaks": True}).disable("image")
_MARKDOWN.block.ruler.before("table", "time", _check_time, {"alt": ["paragraph", "blockquote", "list", "reference"]})
_MARKDOWN.inline.ruler.before("text", "time", _check_time)
_MARKDOWN.add_render_rule("th_open", _cell)
_MARKDOWN.add_render_rule("td_open", _cell)
