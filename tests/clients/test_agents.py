"""Agent libraries finish a task that needs a tool, with nothing changed but the base URL.

The server has the checkpoint as it is published, whose makers set no temperature. So with a library's defaults the
model samples at 1, and is now and then wrong. Even then no request may be refused, and no call or output be malformed.
"""

import asyncio
import re
from collections import Counter
from contextlib import suppress
from functools import partial

import agents
import anthropic
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langgraph.errors import GraphRecursionError
from pydantic import BaseModel

from tests.clients.conftest import served

MODEL = "ibm-granite/granite-4.0-350m"
MAX_TURNS = 6
OUT_OF_TURNS = (agents.MaxTurnsExceeded, pydantic_ai.UsageLimitExceeded, GraphRecursionError)
LOOP = asyncio.Runner()  # one for all the tests, since openai-agents keeps its connections from one run to the next


class Weather(BaseModel):
    """A report of the weather in a city."""

    city: str
    celsius: int


@pytest.fixture(scope="module", autouse=True)
def base_urls():
    with served(MODEL) as url, LOOP, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        patch.setenv("ANTHROPIC_BASE_URL", url)
        patch.setenv("OPENAI_API_KEY", "none")
        patch.setenv("ANTHROPIC_API_KEY", "none")
        yield


def by_openai_agents(task, tool, output, settings, streamed=False):
    options = {"output_type": output, "model_settings": agents.ModelSettings(**settings)}
    agent = agents.Agent("Assistant", model=f"openai/{MODEL}", tools=[agents.function_tool(tool)], **options)

    async def run():
        if not streamed:
            return await agents.Runner.run(agent, task, max_turns=MAX_TURNS)
        result = agents.Runner.run_streamed(agent, task, max_turns=MAX_TURNS)
        assert [event async for event in result.stream_events()]
        return result

    return LOOP.run(run()).final_output


def by_pydantic_ai(task, tool, output, settings):
    options = {"output_type": output or str, "model_settings": settings, "retries": 0}
    agent = pydantic_ai.Agent(f"openai:{MODEL}", tools=[tool], **options)
    return LOOP.run(agent.run(task, usage_limits=pydantic_ai.UsageLimits(request_limit=MAX_TURNS))).output


def by_langchain(task, tool, output, settings):
    agent = create_agent(init_chat_model(f"openai:{MODEL}", **settings), tools=[tool], response_format=output)
    state = agent.invoke({"messages": [{"role": "user", "content": task}]}, {"recursion_limit": 2 * MAX_TURNS})
    return state["structured_response"] if output else state["messages"][-1].text


def by_anthropic(task, tool, output, settings, streamed=False):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=1024,
        tools=[anthropic.beta_tool(tool)],
        messages=[{"role": "user", "content": task}],
        stream=streamed,
        max_iterations=MAX_TURNS,
        extra_body=settings,
        **({"output_format": output} if output else {}),
    )
    message = runner.until_done()
    if message.stop_reason != "end_turn":
        return None
    return message.parsed_output if output else "".join(block.text for block in message.content)


LIBRARIES = {
    "openai-agents": by_openai_agents,
    "openai-agents streamed": partial(by_openai_agents, streamed=True),
    "pydantic-ai": by_pydantic_ai,
    "langchain": by_langchain,
    "anthropic": by_anthropic,
    "anthropic streamed": partial(by_anthropic, streamed=True),
}
# These ask for a typed output as one more tool. The model calls both at once and guesses, as it does in transformers.
ONE_CALL_A_TURN = {
    "pydantic-ai": {"parallel_tool_calls": False},
    "langchain": {"model_kwargs": {"parallel_tool_calls": False}},
}
each_library = pytest.mark.parametrize("library", LIBRARIES)
typed_or_not = pytest.mark.parametrize("output", [None, Weather], ids=["text", "typed"])


def mostly(attempt):
    """Whether most of 9 attempts succeed. For what succeeds 9 times in 10, that is false once in a thousand."""
    outcomes = Counter()
    while max(outcomes.values(), default=0) < 5:
        outcomes[bool(attempt())] += 1
    return outcomes[True] == 5


def is_right(library, output, task, **settings):
    asked, answer = [], None

    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        asked.append(city)
        return f"It is {23 if 'paris' in city.lower() else 5} degrees Celsius in {city}."

    with suppress(*OUT_OF_TURNS):
        answer = LIBRARIES[library](task, get_temperature, output, settings)
    print(asked, repr(answer))
    if not (asked and answer):
        return False
    return "Paris" in answer.city and answer.celsius == 23 if output else "23" in answer


@each_library
@typed_or_not
def test_the_task_in_the_docs_is_done_as_they_show(library, output):
    task = "Look up the temperature in Paris, then report the weather."
    settings = ONE_CALL_A_TURN.get(library, {}) if output else {}
    assert mostly(lambda: is_right(library, output, task, **settings))


@each_library
@typed_or_not
def test_a_plain_question_is_answered_at_a_temperature_of_0(library, output):
    assert is_right(library, output, "What is the temperature in Paris right now?", temperature=0)


def test_a_call_that_failed_with_no_word_is_reported_as_a_failure():
    tool = {"name": "delete_file", "description": "Delete a file."}
    tool["input_schema"] = {"type": "object", "properties": {"path": {"type": "string"}}}
    call = {"type": "tool_use", "id": "t", "name": "delete_file", "input": {"path": "report.txt"}}
    messages = [{"role": "user", "content": "Delete report.txt."}, {"role": "assistant", "content": [call]}]
    messages += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "is_error": True}]}]
    message = anthropic.Anthropic().messages.create(
        model=MODEL, max_tokens=24, tools=[tool], messages=messages, extra_body={"temperature": 0}
    )
    assert re.search("couldn't|could not|failed", message.content[0].text)
