"""From a conversation to the engine's request, and a reader for each of its answers."""

import math
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from tokenloom.chat.conversation import Conversation
from tokenloom.chat.detection import Detected, detect
from tokenloom.chat.formats import BARE_ARGUMENTS, BARE_LIST, named_format
from tokenloom.chat.markup import CallFormat
from tokenloom.chat.output.calls import CallReader
from tokenloom.chat.output.events import Event
from tokenloom.chat.output.guide import TurnConstraint
from tokenloom.chat.output.marker_tokens import SPECIAL, MarkerTokens
from tokenloom.chat.output.markers import begins_with_brace, markers_of
from tokenloom.chat.output.reader import AnswerReader, TurnReader
from tokenloom.chat.output.rules import Progress, Rules
from tokenloom.chat.prompt.writer import PromptWriter, Rendered
from tokenloom.chat.template import Template
from tokenloom.chat.tools import NO_TOOLS, Tool, ToolUse
from tokenloom.engine.output import Output
from tokenloom.engine.request import Request
from tokenloom.errors import ContextLengthError, FieldName, RequestError
from tokenloom.models.vision.picture import Vision
from tokenloom.tokenizer.vocabulary import Vocabulary
from tokenloom.weak import weakly

if TYPE_CHECKING:
    from tokenloom.constraints import Compiler, Grammar

_CACHED_TOOL_SETS = 32


@dataclass(frozen=True)
class Turn:
    """The assistant's next turn: what to ask of the engine, and how to read what it writes.

    The request holds the prompt and the constraint. For several answers, give copies of it other seeds.
    """

    request: Request
    rules: Rules | None = None  # without them, the answer can only be text
    calls: CallFormat | None = None
    use: ToolUse = NO_TOOLS
    rendered: Rendered | None = None  # while its pictures are not yet in the request

    @property
    def pixels(self) -> int:
        """How many `Chat.add_pictures` may have to decode."""
        return self.rendered.pixels if self.rendered else 0

    @property
    def may_call(self) -> bool:
        return self.use.mode != "none"

    def reader(self) -> AnswerReader:
        """A fresh one, for one answer as it streams."""
        if self.rules is None:
            return AnswerReader()
        calls = CallReader(self.calls, self.use.tools) if self.calls else None
        return TurnReader(self.request, self.rules, calls)

    def read(self, answer: Output) -> list[Event]:
        """The events of a whole answer."""
        return self.reader().read(answer)


class Chat:
    """Thread-safe. `compiler` gives the engine's, which is made on first use."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        compiler: Callable[[], "Compiler"],
        context: float = math.inf,
        template_file: str | None = None,
        format_name: str | None = None,
        vision: Vision | None = None,
        media_hosts: Collection[str] = (),
    ) -> None:
        self._vision, self._media_hosts = vision, media_hosts
        self._vocabulary, self._compiler, self._context = vocabulary, compiler, context
        self._template = Template(vocabulary.tokenizer, template_file)
        self._override = named_format(format_name)
        self._call_grammar = lru_cache(_CACHED_TOOL_SETS)(weakly(self._compile_calls))
        self._lock = threading.Lock()

    @property
    def template(self) -> str | None:
        return self._template.source

    @property
    def sees(self) -> bool:
        return self._vision is not None

    @property
    def calls_tools(self) -> bool:
        """Whether the model can choose to. Any model can be made to."""
        return self._detected.shows_tools and self._detected.format.calls is not None

    @property
    def reasons(self) -> bool:
        return self._detected.format.reasoning is not None

    @property
    def format_name(self) -> str | None:
        """None if the model has no known way to write calls or reasoning."""
        name = self._detected.format.name
        return None if name == "plain" and not self._override else name

    def encode(
        self, conversation: Conversation, json_schema: Any = None, cache_scope: str = "", limit: float = math.inf
    ) -> list[int]:
        """The tokens that `prepare` would write, without decoding a picture. Far over `limit`, they are refused."""
        return self._render(conversation, json_schema, cache_scope, limit).prompt.tokens

    def prepare(self, conversation: Conversation, **fields: Any) -> Turn:
        """`fields` are those of a Request. A constraint among them is the format of the answer's content."""
        return self.add_pictures(self.plan(conversation, **fields))

    def plan(self, conversation: Conversation, *, as_text: bool = False, **fields: Any) -> Turn:
        """The first half of `prepare`, which decodes no picture. `as_text` leaves calls and reasoning in the text."""
        request = Request(prompt="", **fields)
        use = ToolUse.of(conversation, request.cache_scope)
        rendered = self._render(conversation, request.json_schema, request.cache_scope, self._context)
        request = replace(request, prompt=rendered.prompt)
        turn = (
            Turn(request) if as_text else self._choose(conversation, rendered, request, use, "finish_match" in fields)
        )
        if not rendered.pictures:
            return turn
        if (length := len(rendered.prompt)) > self._context:
            problem = f"has {length:,} tokens with its pictures, and the context holds {self._context:,}."
            raise ContextLengthError("messages", problem, context=int(self._context), prompt_tokens=length)
        return replace(turn, rendered=rendered)

    def add_pictures(self, turn: Turn) -> Turn:
        """The second half. Its cost goes by the pixels, where that of the first goes by the text."""
        if not (rendered := turn.rendered) or not self._vision:
            return turn
        request = turn.request
        spans = self._vision.spans(rendered.prompt.tokens, rendered.pictures, request.cache_scope, request.adapter)
        prompt = replace(rendered.prompt, spans=spans)
        return replace(turn, request=replace(request, prompt=prompt), rendered=None)

    def _choose(
        self, conversation: Conversation, rendered: Rendered, request: Request, use: ToolUse, finish_calls: bool
    ) -> Turn:
        """The turn, with the format in which it may call."""
        if use.forced and request.constraint:
            if request.constraint.kind != "json_schema":
                raise RequestError(
                    request.constraint.kind, "cannot be combined with ", FieldName("tools"), " in a forced call."
                )
            request = replace(request, json_schema=None)  # it describes content, and a forced call has none
        own = self._detected.format.calls if self.calls_tools else None
        if use.mode == "auto" and own is None:
            self._refuse_auto()
        if not use.forced:
            # Nobody asked for a call, so one is steered to its end only for a caller who sets finish_match.
            return self._turn(conversation, rendered, request, use, own if use.tools else None, finish_calls)
        # Markup takes tokens, so a budget that only the arguments fit in gets them without it.
        if own is None or not self._fits(conversation, rendered, request, use, own):
            own = BARE_ARGUMENTS if use.mode == "named" else BARE_LIST
        return self._turn(conversation, rendered, request, use, own)

    def _refuse_auto(self) -> None:
        reason, flag = "cannot show tools", "another --chat-template"
        if self._detected.shows_tools:
            reason, flag = "writes calls in a format that this server cannot read", "a --chat-format"
        raise RequestError(
            "tool_choice",
            f"auto, the default with tools, cannot be served because this model's chat template {reason}. "
            f"Use required or name a tool, or start the server with {flag}.",
        )

    def _render(self, conversation: Conversation, json_schema: Any, cache_scope: str, limit: float) -> Rendered:
        if self.template is None:
            raise RequestError(
                "messages", "this model has no chat template. Give one with --chat-template FILE, or send a prompt."
            )
        return self._writer.write(conversation, json_schema, limit, cache_scope)

    def _fits(
        self, conversation: Conversation, rendered: Rendered, request: Request, use: ToolUse, calls: CallFormat
    ) -> bool:
        rules = self._rules(conversation, rendered, request, use, calls)
        room = self._context - len(rendered.prompt)
        budget = min(room, request.max_length or request.default_max_length or room)
        return Progress.start(rules).fits(int(min(budget, 2**31)))

    def _turn(
        self,
        conversation: Conversation,
        rendered: Rendered,
        request: Request,
        use: ToolUse,
        calls: CallFormat | None,
        finish_calls: bool = True,
    ) -> Turn:
        chat_format, drop_space = self._detected.format, self._drops_first_space(conversation)
        guided = bool(calls or chat_format.reasoning or chat_format.text_starts or (drop_space and request.constraint))
        if guided and request.token_healing:
            raise RequestError("token_healing", "cannot be combined with tools, reasoning or a format in this chat.")
        if request.constraint and not guided:
            return Turn(request)
        rules = replace(self._rules(conversation, rendered, request, use, calls), finish_calls=finish_calls)
        # Few models reason without a template that says so, and the rest should not pay for a guide. It takes one to
        # limit such reasoning, to keep a stop string out of it, and to give text to a marker that is a special token.
        hidden = any(SPECIAL in marker for marker in rules.markers.opening)
        needed = hidden or conversation.reasoning_budget is not None or request.stop
        if guided or (chat_format.unnamed_reasoning and needed and not request.token_healing):
            return Turn(replace(request, compiled=TurnConstraint(rules)), rules, calls, use)
        return Turn(replace(request, stands_alone=self._stands_alone(conversation, request)), rules)

    def _rules(
        self, conversation: Conversation, rendered: Rendered, request: Request, use: ToolUse, calls: CallFormat | None
    ) -> Rules:
        detected, tokens = self._detected, self._marker_tokens
        content = self._compiler().grammar(request.constraint) if request.constraint else None
        compact = request.json_whitespace == "compact"
        markers = markers_of(
            replace(detected.format, calls=calls),
            tokens.marker,
            use,
            content,
            rendered.tail,
            opens_a_turn=conversation.opens_a_turn,
            drop_first_space=self._drops_first_space(conversation),
        )
        grammar = None
        if calls and use.mode != "none":
            grammar = self._call_grammar(calls, use.tools, use.parallel, compact)
        return Rules(
            markers=markers,
            tokens=tokens,
            token_bytes=tokens.token_bytes(request.skip_special_tokens is not False),
            tokenize=lambda text: self._compiler().spelling.tokenize(text),
            content=content,
            calls=grammar,
            must_call=use.forced,
            content_is_object=use.mode == "auto" and content is not None and begins_with_brace(content),
            headers=detected.format.headers and conversation.opens_a_turn,
            reasoning_budget=conversation.reasoning_budget,
            space_before_reasoning_end=detected.space_before_reasoning_end.encode(),
            finish_match=request.finish_match,
        )

    def _stands_alone(self, conversation: Conversation, request: Request) -> bool:
        if self._vocabulary.byte_level or not conversation.opens_a_turn:
            return False
        # The tokens' own bytes stand where the text has been cut, changed or matched against a constraint.
        as_it_is = request.stop or request.eos or request.echo or request.token_healing
        return not as_it_is and request.skip_special_tokens is not False

    def _drops_first_space(self, conversation: Conversation) -> bool:
        vocabulary = self._vocabulary
        return not vocabulary.byte_level and vocabulary.decoding.drops_first_space and conversation.opens_a_turn

    def _compile_calls(self, calls: CallFormat, tools: tuple[Tool, ...], parallel: bool, compact: bool) -> "Grammar":
        from tokenloom.chat.output.grammars import call_grammar

        with self._lock:
            compiler = self._call_compiler if calls.starts else self._compiler()
        return call_grammar(compiler, calls, tools, parallel, compact)

    @cached_property
    def _call_compiler(self) -> "Compiler":
        """Calls have special tokens in them, to which the engine's own compiler gives no text."""
        from tokenloom.constraints import Compiler

        special = self._marker_tokens.special.values()
        return Compiler(self._vocabulary.showing(special)) if special else self._compiler()

    @cached_property
    def _detected(self) -> Detected:
        return detect(self._template, self._override)

    @cached_property
    def _writer(self) -> PromptWriter:
        return PromptWriter(self._vocabulary, self._template, self._detected, self._vision, self._media_hosts)

    @cached_property
    def _marker_tokens(self) -> MarkerTokens:
        return MarkerTokens(self._vocabulary, self._detected.format)
